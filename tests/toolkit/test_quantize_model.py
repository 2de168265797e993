import copy

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten

import mlxq
import mlxq.nn as nn
from mlxq import MlxqWarning, OptionError, QuantizationConfig, QuantizationError, quantize_model
from mlxq.methods.gptq import sequential as gptq
from mlxq.tensor.observers import hessian
from tests.support.models import TOKENS, assert_same_tensors, relative_error
from tests.support.nets import ConvNet, images, mlp, task, train


def parameters(model):
    return dict(tree_flatten(model.parameters()))


def error_after(model, x, *config, **options):
    return relative_error(model(x), quantize_model(copy.deepcopy(model), *config, **options)(x))


class Recurrent(nn.Module):
    """Uses one layer many times, has another that no input reaches, and takes two arguments."""

    def __init__(self):
        super().__init__()
        self.cell, self.unused, self.drop = nn.Linear(64, 64), nn.Linear(64, 64), nn.Dropout(0.5)

    def __call__(self, x, steps=3):
        for _ in range(steps):
            x = x + self.drop(mx.tanh(self.cell(x)))
        return x


class GatedBlock(nn.Module):
    """Its hidden units are nearly uncorrelated, as those of a large language model are."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(128)
        self.gate, self.up = (nn.Linear(128, 256, bias=False) for _ in range(2))
        self.down = nn.Linear(256, 128, bias=False)

    def __call__(self, x):
        normed = self.norm(x)
        return x + 4 * self.down(nn.silu(self.gate(normed)) * self.up(normed))


def test_gptq_does_not_learn_a_few_samples_for_each_column_by_heart():
    """There is next to nothing to gain here, and a lightly damped Hessian loses a sixth."""
    mx.random.seed(0)
    model = nn.Sequential(*(GatedBlock() for _ in range(12)))
    batches, x = [mx.random.normal((384, 128))], mx.random.normal((1000, 128))
    default = error_after(model, x, calibration=batches)
    assert error_after(model, x, calibration=batches, method="gptq") < 1.02 * default


def test_gptq_on_a_classifier_with_batches_of_any_size():
    model = train(mlp(64, 128, 128, 4), 100)
    batches, x = (task(count)[0] for count in (300, 200, 77)), task(500)[0]
    assert error_after(model, x, bits=3, method="gptq", calibration=batches) < 0.3 * error_after(
        model, x, bits=3
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_default_beats_rounding_on_a_classifier_with_correlated_inputs(seed):
    mx.random.seed(seed)
    model = train(mlp(64, 128, 128, 4), 100)
    batches, x = [task(count)[0] for count in (300, 200, 77)], task(500)[0]
    for bits in (2, 3):
        rounded = error_after(model, x, bits=bits)
        assert error_after(model, x, bits=bits, calibration=batches) < 0.9 * rounded


def test_with_calibration_the_default_weighs_columns_by_their_inputs():
    model, x = mlp(64, 64), mx.random.normal((200, 64)) * mx.exp(2 * mx.random.normal((64,)))
    assert error_after(model, x[:100], calibration=x[100:]) < 0.6 * error_after(model, x[:100])


def test_gptq_on_a_reused_layer_leaves_the_training_mode_alone():
    model = Recurrent()
    batches = [(task(200)[0], 2), {"x": task(100)[0], "steps": 4}]
    quantized = quantize_model(copy.deepcopy(model), calibration=batches, method="gptq")
    assert quantized.training and isinstance(quantized.unused, nn.QuantizedLinear)
    x = task(200)[0]
    assert relative_error(model.eval()(x), quantized.eval()(x)) < 0.5 * error_after(model, x)


@pytest.mark.parametrize("strip_rows", [64, 5])
@pytest.mark.parametrize("memory", [1 << 40, 1])
def test_every_batch_counts_even_when_the_activations_do_not_fit(memory, strip_rows, monkeypatch):
    monkeypatch.setattr(hessian, "_LEAST_STRIP_ROWS", strip_rows)
    monkeypatch.setattr(gptq, "usable_memory", lambda: memory)
    model, x = mlp(64, 64, 8), task(400)[0]
    assert error_after(
        model, x, calibration=[mx.zeros((3, 64)), x, x[:1]], method="gptq"
    ) < 0.5 * error_after(model, x)


def test_the_defaults_of_the_config():
    model = mlp(64, 96, 50, 4)
    wanted = model(x := task(20)[0])
    tensors = mlxq.quantized_tensors(quantize_model(model, QuantizationConfig()))
    assert list(tensors) == ["layers.0.weight", "layers.2.weight"]
    assert tensors["layers.2.weight"].scheme == mlxq.Scheme("int8", "channel")
    assert (
        tensors["layers.2.weight"].scales.shape
        == tensors["layers.2.weight"].minimum.shape
        == (50, 1)
    )
    assert [type(x) for x in model.layers[::2]] == [
        nn.QuantizedLinear,
        nn.QuantizedLinear,
        nn.Linear,
    ]
    assert mx.allclose(
        tensors["layers.0.weight"].dequantize(), nn.dequantize(model.layers[0]).weight, atol=1e-6
    )
    assert 0 < relative_error(wanted, model(x)) < 0.01


def test_per_layer_precision_biases_and_convolutions():
    model, x = ConvNet().eval(), images()
    wanted, count = model(x), nn.parameter_count(model)
    config = QuantizationConfig(
        biases=True, output_layer=True, layers={"hidden": "int4", "head": "float16"}
    )
    tensors = mlxq.quantized_tensors(quantize_model(model, config))
    assert {name: tensor.scheme.dtype for name, tensor in tensors.items()} == {
        "conv.weight": "int8",
        "hidden.weight": "int4",
        "hidden.bias": "int4",
        "head.weight": "float16",
        "head.bias": "float16",
    }
    assert (
        tensors["conv.weight"].scales.shape == (8, 1, 1, 1) and model.conv.weight.nbytes == 8 * 27
    )
    assert nn.parameter_count(model) == count and relative_error(wanted, found := model(x)) < 0.12
    assert mx.allclose(nn.dequantize(model)(x), found, atol=1e-5) and type(model.conv) is nn.Conv2d


def test_what_is_not_done_as_asked_is_said():
    with pytest.warns(MlxqWarning, match="layers.2: left in float, since width 50"):
        quantize_model(mlp(64, 50, 4))
    for options, message in [
        ({"method": "gptq"}, "needs calibration"),
        ({"config": QuantizationConfig(activations="static")}, "need calibration"),
        ({"config": QuantizationConfig(), "bits": 4}, "with a config"),
        ({"config": QuantizationConfig(), "method": "rtn"}, "cannot solve"),
        ({"layers": {"layer.0": 8}}, "matches no layer"),
        ({"calibration": []}, "no batches"),
    ]:
        with pytest.raises(OptionError, match=message):
            quantize_model(mlp(64, 64, 4), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"config": QuantizationConfig(output_layer=True)},
        {"method": "gptq", "calibration": mx.ones((2, 64))},
    ],
)
def test_a_failure_names_the_layer_and_changes_nothing(options):
    model = mlp(64, 64, 4)
    model.layers[2].weight[0, 0] = mx.inf
    before = parameters(model)
    with pytest.raises(QuantizationError, match=r"layers\.2"):
        quantize_model(model, **options)
    assert_same_tensors(before, parameters(model))


def activations_only(**settings):
    return QuantizationConfig(weights=False, output_layer=True, **settings)


def identity():
    return nn.Sequential(nn.Linear(64, 64, bias=False).update({"weight": mx.eye(64)}))


def test_static_ranges_clip_and_dynamic_ones_follow_the_input():
    x = mx.linspace(-1, 1, 6400).reshape(100, 64)
    static = quantize_model(
        identity(), activations_only(activations="static", activation_dtype="int4"), calibration=x
    )
    assert len(set(static(x).flatten().tolist())) <= 16 and static(10 * x).max() < 1.1
    dynamic = quantize_model(identity(), activations_only(activations="dynamic"))
    assert 0 < relative_error(10 * x, dynamic(10 * x)) < 0.01


def test_per_token_ranges_keep_quiet_tokens():
    x = mx.random.normal((1, 2, 64)) * mx.array([[1e-3], [1.0]])
    models = [
        quantize_model(identity(), activations_only(activations="dynamic", activation_block=b))
        for b in ("token", "tensor")
    ]
    errors = [relative_error(x[0, 0], model(x)[0, 0]) for model in models]
    assert errors[0] < 0.01 and errors[1] > 0.5


@pytest.mark.parametrize("observer", ["minmax", "percentile", "moving_average", "mse", "entropy"])
def test_every_observer_serves_weights_and_activations(observer):
    config = QuantizationConfig(
        observer=observer, activations="static", activation_observer=observer
    )
    batches = [task(300)[0] for _ in range(3)]
    assert 0 < error_after(mlp(64, 64, 64, 4), task(50)[0], config, calibration=batches) < 0.05


CONFIGS = [
    QuantizationConfig("int3", (2, 2, 2, 2), layers={"hidden": mlxq.Scheme("int4", 16)}),
    QuantizationConfig(symmetric=True, biases=True, output_layer=True, activations="static"),
    QuantizationConfig(
        activations="dynamic", activation_block="token", layers={"conv": "bfloat16"}
    ),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_saving_and_loading_restores_a_model_whole(config, out):
    model, x = mlxq.fuse_batch_norms(ConvNet().eval(), images()), images()
    mlxq.save(quantize_model(model, config, calibration=images()), out)
    loaded, _ = mlxq.load(out, ConvNet().eval())
    assert mx.array_equal(loaded(x), model(x))
    before, after = mlxq.quantized_tensors(model), mlxq.quantized_tensors(loaded)
    assert {k: t.scheme for k, t in before.items()} == {k: t.scheme for k, t in after.items()}
    assert mx.array_equal(before["hidden.weight"].maximum, after["hidden.weight"].maximum)
    with pytest.raises(mlxq.SourceError, match="does not fit"):
        mlxq.load(out, mlp(64, 4))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("activations", [None, "static"])
def test_a_saved_language_model_is_stock_unless_it_needs_mlxq(tiny, out, family, activations):
    model, _ = mlxq.load(tiny(family))
    model.set_dtype(mx.float32)  # MLX runs float experts on a CPU in no other type.
    config = QuantizationConfig(activations=activations, output_layer=True)
    mlxq.save(quantize_model(model, config, calibration=TOKENS), out)
    loaded, tokenizer = mlxq.load(out)
    assert mx.array_equal(loaded(TOKENS), model(TOKENS)) and tokenizer.encode("the")
    if activations:
        with pytest.raises(FileNotFoundError):
            mlx_lm.load(str(out))
    else:
        assert mx.array_equal(mlx_lm.load(str(out))[0](TOKENS), model(TOKENS))
