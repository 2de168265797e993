"""Quantization-aware training."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from mlxq.methods.modules import plan_module, resident_model, schemes_and_ranges
from mlxq.model.engine.model import Forward, call_model, listed_batches
from mlxq.nn.maybe_quantized import bare, replace_in_place
from mlxq.nn.module_tree import Model, leaves
from mlxq.nn.quantize_layers import naming
from mlxq.nn.quantized_forms import FakeQuantizedLayer
from mlxq.plan.config import QuantizationConfig
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.long_work import long_work
from mlxq.tensor.observers.ranges import fresh_observer


@long_work()
def prepare_qat(
    model: Model,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    forward: Forward = call_model,
) -> Model:
    """Make the model compute with quantized values while its float parameters stay trainable.

    This is quantization-aware training with the straight-through estimator, as in Jacob et al.,
    2017 (arXiv:1712.05877).

    Args:
        model: Any module. It is changed in place.
        config: The schemes of weights, biases and activations. By default `QuantizationConfig()`.
        calibration: Batches that initialise the static input ranges. Without them, the first
            training batch does. In training mode, the ranges follow a moving average.
        forward: Takes the model and a batch. Use it if a plain call does not work.

    Returns:
        The same module.

    Raises:
        OptionError: The model has no layer that can be quantized.
    """
    config = config or QuantizationConfig()
    progress = Progress()
    lazy = resident_model(model, forward, convolutions=True, progress=progress)
    batches = [] if calibration is None else listed_batches(calibration)
    plan = plan_module(lazy, config, config._rules(), batches, progress)
    schemes, ranges = schemes_and_ranges(lazy, plan, batches, config, progress)
    for path, layer_schemes in schemes.items():
        input_range = None
        if config.activations == "static" and layer_schemes.inputs:
            input_range = ranges.get(path, mx.zeros(2))
        layer = lazy.layers[path]
        observer = fresh_observer(config.observer)
        replace_in_place(
            layer, FakeQuantizedLayer(bare(layer), layer_schemes, observer, input_range)
        )
    return model


@long_work()
def convert_qat(model: Model) -> Model:
    """Pack a prepared model's weights in place. Its outputs stay the same as in training.

    Args:
        model: A module from `prepare_qat`.

    Returns:
        The same module.

    Raises:
        OptionError: The model has no prepared layer.
    """
    prepared = {p: x for p, x in leaves(model).items() if isinstance(x, FakeQuantizedLayer)}
    if not prepared:
        raise OptionError("the model has no layer from prepare_qat")
    forms = {}
    for path, layer in prepared.items():
        with naming(path, layer, "convert"):
            forms[path] = layer.converted()
    for path, form in forms.items():
        replace_in_place(prepared[path], form)
    return model
