"""`quantize_model` and `quantized_tensors`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mlx.nn as nn

from mlxq.model.engine.model import Forward, call_model
from mlxq.nn.module_tree import Model, leaves
from mlxq.nn.quantized_forms import held_tensor, record_of
from mlxq.plan.config import Precision, QuantizationConfig
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.arguments import PathLike, checked_arguments
from mlxq.runtime.long_work import long_work
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.toolkit.in_memory import choose_method, quantize_module


@checked_arguments
@long_work()
def quantize_model(
    model: Model,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | PathLike | None = None,
    method: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    layers: Mapping[str, Precision] | Sequence[str] = (),
    forward: Forward = call_model,
    mode: str | None = None,
    calibration_tokens: int | None = None,
    seed: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Quantize any module in place. If that fails, the module is left unchanged.

    Args:
        model: The module.
        config: Use this for other schemes, or to quantize biases and activations. Without it, the
            model gets MLX's group-wise format as in a conversion, from `bits`, `group_size`, `mode`
            and `layers`.
        calibration: Batches, each an array, a tuple of arguments or a dict of arguments. A model
            from `mlxq.load` also accepts a calibration file or a list of strings or chats, and uses
            built-in text if you only give a `method`. `calibration_tokens` and `seed` then work as
            in a conversion.
        method: One of the converter's methods. With a config, the default is the config's observer.
            Otherwise it is `imatrix` if there is calibration data, and `rtn` if there is not.
        forward: Takes the model and a batch. Use it if a plain call does not work.
        progress: Receives the stages, notes and warnings.

    Returns:
        The same module.

    Raises:
        OptionError: The options contradict each other, or the method needs `calibration`.
        QuantizationError: A weight or an activation is not finite, or a scheme does not fit.

    Example:
        >>> model = quantize_model(nn.Sequential(nn.Linear(64, 64)), bits=4)
        >>> model.layers[0].bits
        4
    """
    if config and (bits or group_size or mode or layers):
        raise OptionError("with a config, set the type, the block and the layers there")
    chosen = choose_method(method, config is not None, calibration is not None)
    if config is None:
        scheme = Scheme.for_mlx(bits, group_size, mode or "affine")
        config = QuantizationConfig(scheme.dtype, scheme.block, output_layer=True)
    quantize_module(
        model,
        config,
        chosen,
        layers=layers,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        seed=seed,
        forward=forward,
        progress=progress or Progress(),
    )
    return model


def quantized_tensors(model: nn.Module) -> dict[str, QuantizedTensor]:
    """Return the tensors that `quantize_model` has quantized.

    Args:
        model: A module in which any layers may be quantized.

    Returns:
        Each quantized weight and bias by its parameter's name, such as `layers.0.weight`.
    """
    tensors = {}
    for path, layer in leaves(model).items():
        for key in ("weight", "bias"):
            if getattr(record_of(layer), key, None):
                tensors[parameter_name(path, key)] = held_tensor(layer, key)
    return tensors
