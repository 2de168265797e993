import copy

import mlx.core as mx
import pytest

import mlxq
from mlxq import OptionError
from tests.support.models import (
    TOKENS,
    change_tensors,
    config_of,
    relative_error,
    stock_kl,
    stock_model,
    tensors_of,
)
from tests.support.nets import ConvNet, images, mlp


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
