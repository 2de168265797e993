"""Quantization-aware training."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.engine.model import Forward, call_model, listed_batches
from mlxq.methods.modules import plan_module, resident_model, schemes_and_ranges
from mlxq.nn._maybe import bare, replace_in_place
from mlxq.nn._modules import leaves
from mlxq.nn._quantize import naming
from mlxq.nn._quantizing import FakeQuantizedLayer
from mlxq.observers.ranges import fresh_observer
from mlxq.plan.config import QuantizationConfig
from mlxq.runtime import OptionError
from mlxq.runtime.long_work import long_work


@long_work()
def prepare_qat(
    model: nn.Module,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    forward: Forward = call_model,
) -> nn.Module:
    """Make the model compute with quantized values while its float parameters stay trainable.

    Static input ranges start from `calibration` or else from the first batch, and follow a moving
    average in training mode. Changes the model in place, and returns it.
    """
    config = config or QuantizationConfig()
    lazy, static = resident_model(model, forward, convolutions=True), config.activations == "static"
    batches = [] if calibration is None else listed_batches(calibration)
    plan = plan_module(lazy, config, config._rules(), batches)
    schemes, ranges = schemes_and_ranges(lazy, plan, batches, config)
    for path, own in schemes.items():
        ends = ranges.get(path, mx.zeros(2)) if static and own.inputs else None
        layer = lazy.layers[path]
        observer = fresh_observer(config.observer)
        replace_in_place(layer, FakeQuantizedLayer(bare(layer), own, observer, ends))
    return model


@long_work()
def convert_qat(model: nn.Module) -> nn.Module:
    """Pack a prepared model's weights, in place. It gives the outputs that it gave in training."""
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
