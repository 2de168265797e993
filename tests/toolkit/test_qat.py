import copy

import mlx.core as mx
import pytest

import mlxq
import mlxq.nn as nn
from mlxq import QuantizationConfig, quantize_model
from tests.support.models import relative_error
from tests.support.nets import loss_of, mlp, task, train


@pytest.mark.parametrize("activations", [None, "static", "dynamic"])
def test_training_beats_rounding_at_two_bits_and_converts_exactly(activations):
    trained, test = train(mlp(64, 64, 64, 4), 200), task(2000)
    config = QuantizationConfig("int2", output_layer=True, biases=True, activations=activations)
    rounded = quantize_model(copy.deepcopy(trained), config, calibration=task(500)[0])
    model = train(mlxq.prepare_qat(trained, config), 200, 1e-3).eval()
    in_training = model(test[0])
    mlxq.convert_qat(model)
    assert relative_error(in_training, model(test[0])) < 1e-3
    assert mlxq.quantized_tensors(model)["layers.0.weight"].codes.nbytes == 64 * 64 // 4
    assert loss_of(model, *test) < 0.5 * loss_of(rounded, *test)


def test_a_prepared_model_compiles():
    model, (x, labels) = mlxq.prepare_qat(mlp(64, 64, 4)), task(8)
    step = mx.compile(
        lambda: nn.value_and_grad(model, loss_of)(model, x, labels),
        inputs=model.state,
        outputs=model.state,
    )
    assert mx.abs(step()[1]["layers"][0]["weight"]).max() > 0
