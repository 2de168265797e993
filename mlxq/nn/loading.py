"""Loading a checkpoint without knowing whether it is quantized."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn.maybe_quantized import bare, replace_in_place
from mlxq.nn.module_tree import (
    Model,
    clone,
    float_form,
    is_packed,
    leaves,
    overrides_call,
    quantized_form,
)
from mlxq.nn.quantize_layers import naming, undone_on_failure
from mlxq.runtime import SourceError
from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import microscaled_mode

Weights = str | os.PathLike[str] | Mapping[str, mx.array] | Iterable[tuple[str, mx.array]]


def _read(path: Path) -> dict[str, mx.array]:
    files = [path]
    if path.is_dir():
        files = sorted(path.glob("model*.safetensors")) or sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise SourceError(f"{path} has no safetensors weights")
    weights: dict[str, mx.array] = {}
    for file in files:
        try:
            weights |= mx.load(str(file), format="npz" if file.suffix == ".npz" else "safetensors")
        except (RuntimeError, ValueError) as error:
            raise SourceError(f"cannot load {file}: {error}") from None
    return weights


def _layout(weight: mx.array, scales: mx.array) -> tuple[object, ...]:
    return weight.shape, scales.shape, scales.dtype == mx.uint8


def _form_for(layer: nn.Module, weight: mx.array, scales: mx.array | None) -> nn.Module | None:
    """Return the form of the layer that fits these arrays, or None if it already fits them."""
    if is_packed(layer):
        if scales is not None and _layout(weight, scales) == _layout(layer.weight, layer.scales):
            return None
        layer = float_form(layer)
        if scales is None:
            return layer
    if scales is None or not hasattr(layer, "to_quantized") or "weight" not in layer:
        return None
    width = layer["weight"].shape[-1]
    bits = weight.shape[-1] * 32 // width
    group_size = width // scales.shape[-1]
    mode = microscaled_mode(bits * group_size) if scales.dtype == mx.uint8 else "affine"
    return quantized_form(layer, group_size=group_size, bits=bits, mode=mode)


def _dequantized(form: nn.Module, path: str, arrays: dict[str, mx.array]) -> mx.array:
    """Take a layer's packed parts out of `arrays`, and return its float weight."""
    parts = [key for key in ("weight", "scales", "biases") if key in form]
    packed = clone(form, **{key: arrays.pop(parameter_name(path, key)) for key in parts})
    return float_form(packed)["weight"]


def load_weights(model: Model, weights: Weights, strict: bool = True) -> Model:
    """Load a float or a quantized checkpoint, changing each layer to the form that it has there.

    The bits, group size and mode of each layer are inferred from the shapes. If the weights do not
    fit, the model is left unchanged. A layer whose class overrides `__call__` gets its weight
    dequantized.

    Args:
        model: A module whose layers are float or quantized. It is changed in place.
        weights: A checkpoint folder, a weights file, or arrays by name.
        strict: As for `Module.load_weights`.

    Returns:
        The same module.

    Raises:
        SourceError: The files cannot be read.
        QuantizationError: A layer cannot be changed to the form that it has in the checkpoint.
        ValueError: With `strict`, the names or shapes differ.
    """
    if isinstance(weights, str | os.PathLike):
        weights = _read(Path(weights).expanduser())
    arrays = dict(weights)
    layers = leaves(model)
    with undone_on_failure(layers.values()):
        for path, layer in layers.items():
            weight = arrays.get(parameter_name(path))
            if weight is None:
                continue
            scales = arrays.get(parameter_name(path, "scales"))
            with naming(path, layer, "load"):
                form = _form_for(bare(layer), weight, scales)
            if form is not None and overrides_call(layer):
                arrays[parameter_name(path)] = _dequantized(form, path, arrays)
            elif form is not None:
                replace_in_place(layer, form, quantized=scales is not None)
        return model.load_weights(list(arrays.items()), strict=strict)
