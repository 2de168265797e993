import copy

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlxq
import mlxq.nn as nn
from mlxq import MlxqWarning, OptionError
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    change_tensors,
    config_of,
    relative_error,
    stock_kl,
    stock_model,
    tensors_of,
)
from tests.support.nets import ConvNet, images, loss_of, mlp, task, train


def test_magnitude_pruning_drops_the_smallest_and_spares_the_output_layer():
    model = mlp(64, 32, 4)
    before = mx.abs(model.layers[0].weight)
    dropped = mlxq.prune(model, 0.25).layers[0].weight == 0
    assert dropped.sum() == 512 and (model.layers[2].weight != 0).all()
    assert mx.where(dropped, before, 0).max() <= mx.where(dropped, 9, before).min()


@pytest.mark.parametrize("sparsity", [0.5, "2:4", "4:8"])
def test_weighting_by_activations_loses_less(sparsity):
    model, x = mlp(64, 64, 64), mx.random.normal((200, 64)) * mx.exp(2 * mx.random.normal((64,)))
    pruned = [
        mlxq.prune(copy.deepcopy(model), sparsity, calibration=batches) for batches in ([x], None)
    ]
    assert relative_error(model(x), pruned[0](x)) < 0.5 * relative_error(model(x), pruned[1](x))
    run = int(sparsity[-1]) if isinstance(sparsity, str) else 64
    assert ((pruned[0].layers[0].weight == 0).reshape(-1, run).sum(-1) == run // 2).all()


def test_convolutions_are_pruned_too():
    model = mlxq.prune(ConvNet(), 1 / 3, calibration=images())
    assert ((model.conv.weight == 0).sum((1, 2, 3)) == 9).all()


@pytest.mark.parametrize("sparsity", [1.0, -0.1, "4:2", "half", "2:5"])
def test_bad_sparsity(sparsity):
    with pytest.raises(OptionError):
        mlxq.prune(mlp(64, 64, 4), sparsity)


@pytest.mark.parametrize("calibration", [None, [TOKENS]])
def test_idle_channels_go_first_and_stock_mlx_lm_loads_the_smaller_model(llama, out, calibration):
    idle = {
        k: v * (mx.arange(256) % 4 != 1) for k, v in tensors_of(llama).items() if "down_proj" in k
    }
    change_tensors(llama, idle)
    mlxq.save(mlxq.prune_channels(mlxq.load(llama)[0], 0.25, calibration=calibration), out)
    assert config_of(out)["intermediate_size"] == 192 and stock_kl(llama, out) < 1e-6
    assert (out / "model.safetensors").stat().st_size < 0.9 * (
        llama / "model.safetensors"
    ).stat().st_size
    assert mlxq.convert_model(out, out.with_name("quantized")).layers_quantized == 15


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_channels_of_fused_projections_and_of_experts(tiny, out, family):
    model = mlxq.prune_channels(mlxq.load(tiny(family))[0], 0.25, calibration=TOKENS)
    mlxq.save(model, out)
    assert config_of(out)["intermediate_size"] == 192 and stock_kl(tiny(family), out) < 0.25


def test_a_width_that_no_config_can_state_is_refused(tiny, out):
    model = mlxq.prune_channels(mlxq.load(tiny("gpt2"))[0], 0.25)
    with pytest.raises(OptionError, match="source=False"):
        mlxq.save(model, out)
    mlxq.save(model, out, source=False)
    assert mx.array_equal(mlxq.load(out, stock_model(tiny("gpt2")))[0](TOKENS), model(TOKENS))


def warmed(model, x):
    """With running statistics and affine parameters that are far from the identity."""
    for _ in range(20):
        model(3 * x + 1)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm)]
    for norm in norms:
        norm.update(
            {key: mx.random.normal(norm[key].shape) for key in ("weight", "bias") if key in norm}
        )
    return model.eval()


def test_batch_norms_fold_into_convolutions_and_linear_layers():
    model = warmed(ConvNet(), x := images())
    wanted = model(x)
    assert mx.allclose(mlxq.fuse_batch_norms(model, x)(x), wanted, atol=1e-5)
    assert not any("norm" in name for name, _ in tree_flatten(model.parameters()))
    model = nn.Sequential(
        nn.Conv1d(4, 6, 3),
        nn.BatchNorm(6, affine=False),
        nn.ConvTranspose1d(6, 5, 2),
        nn.BatchNorm(5),
    )
    wanted = warmed(model, x := mx.random.normal((3, 9, 4)))(x)
    assert mx.allclose(mlxq.fuse_batch_norms(model)(x), wanted, atol=1e-5)
    assert not any(isinstance(layer, nn.BatchNorm) for layer in model.layers)


def test_an_output_that_is_also_read_elsewhere_is_not_folded():
    class Skipping(ConvNet):
        def __call__(self, x):
            x = self.conv(x)
            return self.hidden_norm(self.hidden((self.norm(x) + x).flatten(1)))

    wanted = (model := warmed(Skipping(), x := images()))(x)
    with pytest.warns(MlxqWarning, match="^norm cannot be folded"):
        mlxq.fuse_batch_norms(model, x)
    assert mx.allclose(model(x), wanted, atol=1e-5) and isinstance(model.hidden_norm, nn.Identity)


def test_a_large_teacher_teaches_a_small_student():
    teacher, student, test = train(mlp(64, 256, 256, 4), 150), mlp(64, 32, 4), task(1000)
    result = mlxq.distill(
        teacher, student, [task(64)[0] for _ in range(200)], epochs=4, learning_rate=2e-2
    )
    assert result.improved and result.kl_after < 0.15 * result.kl_before
    assert loss_of(student, *test) < 0.3


@pytest.mark.parametrize("rate", [None, 1e4])
def test_a_quantized_student_improves_or_stays_as_it_was(rate):
    teacher = train(mlp(64, 64, 4), 100)
    student = nn.quantize(copy.deepcopy(teacher), bits=2)
    before = dict(tree_flatten(student.parameters()))
    result = mlxq.distill(teacher, student, [task(64)[0] for _ in range(100)], learning_rate=rate)
    if rate:
        assert result.kl_after == result.kl_before and not result.improved
        assert_same_tensors(before, dict(tree_flatten(student.parameters())))
    else:
        assert result.kl_after < 0.5 * result.kl_before
        assert mx.array_equal(before["layers.0.weight"], student.layers[0].weight)
