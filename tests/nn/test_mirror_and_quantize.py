import mlx.core as mx
import mlx.nn as stock
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.lora import LoRAEmbedding, LoRALinear

import mlxq.nn as nn
from mlxq import QuantizationError
from tests.support.commands import python
from tests.support.models import assert_same_tensors, relative_error


def parameters(module):
    return dict(tree_flatten(module.parameters()))


def mlp():
    return nn.Sequential(nn.Embedding(40, 128), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 8))


def test_every_name_of_mlx_nn_is_there():
    from mlxq.nn.losses import cross_entropy

    differing = [n for n in dir(stock) if n[0] != "_" and getattr(nn, n) is not getattr(stock, n)]
    assert differing == ["quantize"] and cross_entropy is stock.losses.cross_entropy


def test_imports_stay_light():
    script = """
import sys, mlxq
assert "mlx.core" not in sys.modules
import mlxq.nn
print({"mlx_lm", "transformers", "huggingface_hub", "rich", "gguf"} & sys.modules.keys())
print(all(getattr(mlxq, name) for name in mlxq.__all__), hasattr(mlxq, "convert"))
"""
    assert python("-c", script).stdout.split() == ["set()", "True", "False"]


@pytest.mark.parametrize(
    "arguments", [{}, {"bits": 3, "group_size": 32}, {"mode": "mxfp4"}], ids=str
)
def test_it_gives_what_stock_gives(arguments):
    ours, theirs = mlp(), mlp()
    theirs.update(ours.parameters())
    assert nn.quantize(ours, **arguments) is ours
    stock.quantize(theirs, **arguments)
    assert_same_tensors(parameters(ours), parameters(theirs))


def test_a_layer_a_container_or_none():
    layer = nn.Linear(64, 8)
    assert isinstance(layer, nn.Quantizable) and not isinstance(nn.ReLU(), nn.Quantizable)
    assert (nn.quantize(layer).bits, nn.quantize(layer).group_size) == (4, 64)
    assert nn.quantize(None) is None
    result = nn.quantize(([layer, None], {"a": layer, "b": nn.ReLU()}))
    assert isinstance(result, tuple) and result[0][0] is result[1]["a"]
    assert isinstance(result[0][0], nn.QuantizedLinear) and isinstance(result[1]["b"], nn.ReLU)


def test_quantizing_twice_changes_nothing():
    before = parameters(model := nn.quantize(mlp()))
    assert_same_tensors(before, parameters(nn.quantize(model, bits=8)))


def test_a_failure_names_the_layer_and_changes_nothing():
    model = nn.Sequential(nn.MaybeQuantized(nn.Linear(64, 10)), nn.Linear(10, 4))
    before = parameters(model)
    with pytest.raises(QuantizationError, match=r"layers\.1 \(Linear\)"):
        nn.quantize(model)
    assert_same_tensors(before, parameters(model))


def test_a_predicate_chooses_layers_and_settings():
    model = nn.quantize(mlp(), class_predicate=lambda path, _: path == "layers.1" and {"bits": 8})
    assert [getattr(layer, "bits", None) for layer in model.layers] == [None, 8, None, None]


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_way_back_to_float(bits):
    model, x = mlp(), mx.arange(40)
    wanted, count = model(x), nn.parameter_count(model)
    quantized = nn.quantize(model, bits=bits)(x)
    assert nn.parameter_count(model) == count
    assert relative_error(wanted, quantized) < 3.5 / 2**bits
    nn.dequantize(model)
    assert [type(layer) for layer in model.layers] == [type(layer) for layer in mlp().layers]
    assert mx.allclose(model(x), quantized, atol=1e-5)
    assert len(tree_flatten(model.trainable_parameters())) >= 3


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.MaybeQuantized])
def test_lora_accepts_the_layers(wrap):
    linear, table = nn.quantize([wrap(nn.Linear(64, 8)), wrap(nn.Embedding(9, 64))])
    x = mx.random.normal((2, 64))
    assert mx.allclose(LoRALinear.from_base(linear)(x), linear(x))
    assert mx.allclose(LoRAEmbedding.from_base(table)(mx.array([3])), table(mx.array([3])))
