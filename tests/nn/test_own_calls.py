"""A program's layers that override a call, and inherit `to_quantized`."""

import mlx.core as mx
import mlx.nn
import pytest
from mlx.utils import tree_flatten

import mlxq
import mlxq.nn as nn
from tests.support.models import relative_error

TOKENS = mx.arange(96)[None]


class Positions(nn.Embedding):
    def __call__(self, tokens):
        return 8 * super().__call__(tokens + 2)


class Gated(nn.Linear):
    def __call__(self, x):
        return mx.tanh(super().__call__(3 * x))


class Named(nn.Linear):
    """It computes what its base does."""


def build(wrap=lambda layer: layer):
    mx.random.seed(0)
    return nn.Sequential(*map(wrap, (Positions(100, 64), Gated(64, 64), Named(64, 64))))


WAYS = {
    "quantize": lambda model: nn.quantize(model, bits=8),
    "rtn": lambda model: mlxq.quantize_model(model, bits=8),
    "imatrix": lambda model: mlxq.quantize_model(model, bits=8, calibration=TOKENS[:, 5::2]),
    "gptq": lambda model: mlxq.quantize_model(model, bits=8, calibration=TOKENS, method="gptq"),
    "config": lambda model: mlxq.quantize_model(model, mlxq.QuantizationConfig(output_layer=True)),
    "qat": lambda model: mlxq.convert_qat(
        mlxq.prepare_qat(model, mlxq.QuantizationConfig(output_layer=True))
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.MaybeQuantized], ids=["bare", "held"])
def test_they_stay_float_and_the_others_are_quantized(way, wrap):
    with pytest.warns(mlxq.MlxqWarning, match=r"layers\.[01].*overrides __call__"):
        model = WAYS[way](build(wrap))
    assert 0 < relative_error(build()(TOKENS), model(TOKENS)) < 0.02
    assert list(mlxq.quantized_tensors(model)) == ["layers.2.weight"]


def test_quantized_weights_are_loaded_into_them_as_floats():
    mlx.nn.quantize(stock := build(), bits=8)
    model = nn.load_weights(build(), tree_flatten(stock.parameters()))
    assert 0 < relative_error(build()(TOKENS), model(TOKENS)) < 0.03


def test_what_would_lose_their_arithmetic_is_refused():
    class Doubled(nn.QuantizedLinear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(mlxq.QuantizationError, match=r"Doubled.*overrides"):
        nn.dequantize(Doubled(64, 8))
    with pytest.raises(mlxq.QuantizationError, match=r"Gated.*overrides"):
        mlx.nn.quantize(nn.Sequential(nn.MaybeQuantized(Gated(64, 8))))


def test_one_with_a_quantized_form_of_its_own_gets_that():
    class Own(Gated):
        def to_quantized(self, group_size=64, bits=4):
            inner = nn.QuantizedLinear.from_linear(self, group_size, bits)
            return nn.Sequential(lambda x: 3 * x, inner, mx.tanh)

    layer, x = Own(64, 8), mx.random.normal((4, 64))
    assert 0 < relative_error(layer(x), nn.quantize(layer, bits=8)(x)) < 0.02


def test_a_batch_norm_is_not_folded_into_one_and_it_can_be_pruned():
    model, x = nn.Sequential(Gated(64, 8), nn.BatchNorm(8)), mx.random.normal((32, 64))
    model(x + 3)
    before = model.eval()(x)
    with pytest.warns(mlxq.MlxqWarning, match="cannot be folded"):
        assert mx.array_equal(mlxq.fuse_batch_norms(model, x)(x), before)
    assert (mlxq.prune(build(), 0.5, calibration=TOKENS).layers[1].weight == 0).mean() == 0.5


def test_load_gives_a_model_in_evaluation_mode(llama, tmp_path):
    def with_dropout():
        return nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), nn.Linear(64, 4))

    saved = mlxq.save(mlxq.quantize_model(with_dropout()), tmp_path / "saved")
    own = mlxq.load(llama)[0].train()
    for model, _ in (
        mlxq.load(saved, with_dropout()),
        mlxq.load(llama, own),
        mlxq.load(llama, bits=4),
    ):
        assert not any(module.training for module in model.modules())
