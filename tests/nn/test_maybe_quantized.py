import copy
import pickle

import mlx.core as mx
import mlx.nn as stock
import pytest
from mlx.utils import tree_flatten

import mlxq.nn as nn
from tests.support.models import assert_same_tensors


def net():
    return nn.Sequential(
        nn.MaybeQuantized(nn.Embedding(20, 64)), nn.MaybeQuantized(nn.Linear(64, 4))
    )


def parameters(module):
    return dict(tree_flatten(module.parameters()))


def test_it_behaves_as_the_layer_that_it_holds():
    layer, x = nn.Embedding(20, 64), mx.random.normal((3, 64))
    held = nn.MaybeQuantized(layer)
    assert not held.is_quantized and mx.array_equal(held.as_linear(x), layer.as_linear(x))
    assert list(parameters(net())) == ["layers.0.weight", "layers.1.weight", "layers.1.bias"]
    assert held.quantize_with(lambda each: each.to_quantized(bits=8)) is held
    assert held.is_quantized and held.parameter_count == 20 * 64
    assert mx.array_equal(held.as_linear(x), layer.to_quantized(bits=8).as_linear(x))
    assert held.quantize_with(lambda _: pytest.fail("it is quantized already")).bits == 8
    assert type(held.unwrap()) is nn.QuantizedEmbedding and type(layer) is nn.Embedding


def test_freezing_and_training_mode():
    held = nn.MaybeQuantized(nn.Linear(64, 4))
    assert (held.any_frozen, held.all_frozen) == (False, False)
    held.freeze(keys="bias")
    assert (held.any_frozen, held.all_frozen) == (True, False)
    assert list(held.trainable_parameters()) == ["weight"]
    nn.quantize(held.freeze().eval())
    assert held.all_frozen and not held.training and held.train().training


@pytest.mark.parametrize("quantize", [stock.quantize, nn.quantize])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_the_wrapper_survives_quantizing_and_copying(quantize, duplicate):
    quantize(model := net())
    twin = duplicate(model)
    assert all(isinstance(x, nn.MaybeQuantized) and x.is_quantized for x in twin.layers)
    assert_same_tensors(parameters(model), parameters(twin))


def test_gradients_and_compiled_calls_see_the_current_weights():
    model, x = net(), mx.array([1, 2])
    _, gradients = nn.value_and_grad(model, lambda: model(x).sum())()
    assert mx.array_equal(gradients["layers"][1]["bias"], mx.full(4, 2.0))
    compiled = mx.compile(lambda x: model(x), inputs=model.state)
    before = compiled(x)
    model.layers[1].update({"bias": model.layers[1].bias + 1})
    assert mx.allclose(compiled(x), before + 1, atol=1e-6)


@pytest.mark.parametrize(
    "arguments", [None, {"bits": 3, "group_size": 32}, {"mode": "nvfp4"}], ids=str
)
def test_one_call_loads_any_checkpoint_into_any_state(tmp_path, arguments):
    saved = net() if arguments is None else nn.quantize(net(), **arguments)
    saved.save_weights(str(tmp_path / "model.safetensors"))
    for model in (net(), nn.quantize(net(), bits=8)):
        nn.load_weights(model, tmp_path)
        assert mx.array_equal(model(mx.arange(20)), saved(mx.arange(20)))
        assert model.layers[1].is_quantized == (arguments is not None)


def test_weights_that_do_not_fit_leave_the_model_as_it_was():
    before = parameters(model := net())
    with pytest.raises(ValueError, match="stray"):
        nn.load_weights(model, parameters(nn.quantize(net())) | {"stray": mx.ones(1)})
    assert_same_tensors(before, parameters(model))
