"""Quantizing a trained model in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.engine.model import Forward, call_model
from mlxq.methods.method import METHODS
from mlxq.methods.modules import Setup
from mlxq.nn._maybe import bare
from mlxq.nn._modules import leaves, parameter_name
from mlxq.nn._quantize import naming
from mlxq.nn._quantizing import (
    held_tensor,
    observed_tensors,
    record_of,
    with_tensors,
)
from mlxq.observers.ranges import fresh_observer
from mlxq.plan.config import Precision, QuantizationConfig
from mlxq.runtime.errors import OptionError, QuantizationError
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.wording import choices
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme


def _stock_config(
    bits: int | None, group_size: int | None, layers: Mapping[str, Precision] | Sequence[str]
) -> QuantizationConfig:
    scheme = Scheme.for_mlx(bits, group_size)
    if not isinstance(layers, Mapping):
        rules, layers = [layers] if isinstance(layers, str) else layers, {}
        for pattern, _, value in (rule.rpartition("=") for rule in rules):
            layers.pop(pattern.strip(), None)  # A pattern that comes again takes its later place.
            layers[pattern.strip()] = value.strip()
    return QuantizationConfig(scheme.dtype, scheme.block, output_layer=True, layers=layers)


@bounded_cache()
def quantize_model(
    model: nn.Module,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    method: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    layers: Mapping[str, Precision] | Sequence[str] = (),
    forward: Forward = call_model,
) -> nn.Module:
    """Quantize any module in place, and return it. After a failure it is as it was.

    Args:
        config: For any scheme, and for biases and activations. Without it, the model gets MLX's
            own groups as the converter makes them, from `bits`, `group_size` and `layers`.
        calibration: Batches, each an array, a tuple of arguments or a dict of them.
        method: `imatrix`, `gptq` or `rtn`. The default is the config's observer; without a config,
            `imatrix` if there is calibration and `rtn` if not.
        forward: Takes the model and a batch, where a plain call will not do.
    """
    if config is None:
        config = _stock_config(bits, group_size, layers)
        method = method or ("rtn" if calibration is None else "imatrix")
    elif bits or group_size or layers:
        raise OptionError("with a config, set the type, the block and the layers there")
    if method not in (None, *METHODS):
        raise OptionError(f"unknown method {method!r}; choose from {choices(METHODS)}")
    static = config.activations == "static"
    if calibration is None and (static or method in ("imatrix", "gptq")):
        raise OptionError(
            f"{'static activations need' if static else f'{method} needs'} calibration="
        )
    setup = Setup(model, config, calibration, forward, convolutions=method is None)
    ranges = setup.input_ranges() if static else {}
    try:
        solved = setup.solved_weights(method) if method else {}
    except FloatingPointError as error:
        raise QuantizationError(f"cannot calibrate: {error}") from None
    forms = {}
    for path, schemes in setup.schemes.items():
        with naming(path, layer := bare(setup.model.layers[path]), "quantize"):
            rest = replace(schemes, weight=None) if path in solved else schemes
            tensors = observed_tensors(layer, rest, fresh_observer(config.observer))
            tensors |= {"weight": solved[path]} if path in solved else {}
            forms[path] = with_tensors(layer, tensors, schemes.inputs, ranges.get(path))
            mx.eval(forms[path].parameters())
    setup.install(forms)
    return model


def quantized_tensors(model: nn.Module) -> dict[str, QuantizedTensor]:
    """Each quantized weight and bias by its parameter's path, such as `layers.0.weight`."""
    return {
        parameter_name(path, key): held_tensor(layer, key)
        for path, layer in leaves(model).items()
        for key in ("weight", "bias")
        if getattr(record_of(layer), key, None)
    }
