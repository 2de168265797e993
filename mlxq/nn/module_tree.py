"""Helpers for inspecting, copying and changing modules."""

import copy
import inspect
import sys
from functools import lru_cache
from typing import Any, Protocol, TypeVar, runtime_checkable

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.runtime import QuantizationError

# The caller's own model class, for functions that return the model that they were given.
Model = TypeVar("Model", bound=nn.Module)

CONVOLUTIONS: tuple[type, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
OVERRIDES_CALL = "its class overrides __call__ or as_linear, and has no to_quantized to match"
_NATIVE_MODULES = ("mlx.core", "nanobind")
_STOCK_LIBRARIES = ("mlx", "mlx_lm", "mlx_vlm", "mlx_audio")


@runtime_checkable
class Quantizable(Protocol):
    """A layer with a quantized form.

    `to_quantized` returns that form without changing the layer.
    """

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> nn.Module: ...


def is_packed(layer: nn.Module) -> bool:
    """Whether this is one of MLX's or mlx-lm's quantized layers."""
    return hasattr(layer, "bits") and hasattr(layer, "group_size") and "scales" in layer


def _differs_in_calls(cls: type, base: type) -> bool:
    """Whether a class computes something different. Stock subclasses only pick a faster kernel."""
    for name in ("__call__", "as_linear"):
        method = getattr(cls, name, None)
        is_stock = getattr(method, "__module__", "").partition(".")[0] in _STOCK_LIBRARIES
        if method is not getattr(base, name, None) and not is_stock:
            return True
    return False


@lru_cache(maxsize=256)
def _overrides_call(cls: type) -> bool:
    owner = next((base for base in cls.__mro__ if "to_quantized" in vars(base)), cls)
    return _differs_in_calls(cls, owner)


def overrides_call(layer: nn.Module) -> bool:
    """Whether the layer has custom computation that its inherited `to_quantized` would discard."""
    cls: Any = type(layer)
    return _overrides_call(getattr(cls, "_held_class", cls))  # Look through MaybeQuantized.


def norms(model: nn.Module) -> dict[str, nn.Module]:
    return {path: layer for path, layer in leaves(model).items() if is_norm(layer)}


def is_norm(layer: nn.Module) -> bool:
    return "norm" in type(layer).__name__.lower()


def for_gradients(model: nn.Module) -> nn.Module:
    """Enable training mode, which avoids kernels that have no gradient, but keep dropout off."""
    for layer in model.train().modules():
        if isinstance(layer, nn.BatchNorm | nn.Dropout | nn.Dropout2d | nn.Dropout3d):
            layer.eval()
    return model


def _size(module: nn.Module) -> int:
    return sum(array.size for _, array in tree_flatten(module.parameters()))


def parameter_count(module: nn.Module) -> int:
    """Count a module's weights. The count is the same after quantizing, as scales are excluded.

    Args:
        module: A layer or a tree of them, float or quantized.

    Returns:
        The number of parameters of its float form.
    """
    total = _size(module)
    for layer in filter(is_packed, module.modules()):
        total -= sum(layer[part].size for part in ("weight", "scales", "biases") if part in layer)
        total += layer["weight"].size * 32 // layer.bits
    for layer in module.modules():
        if hasattr(layer, "to_float"):
            total += parameter_count(layer.to_float()) - _size(layer)
    return total


def parameter_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tree_flatten(module.parameters())}


def leaves(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have no children, by path. A single layer has the path ''."""
    return dict(tree_flatten(model.leaf_modules(), is_leaf=nn.Module.is_module)) or {"": model}


def is_hidden(path: str) -> bool:
    """Whether a segment of the path starts with `_`. MLX ignores the parameters below it."""
    return "._" in f".{path}"


def _has_float_matrix(layer: nn.Module) -> bool:
    weight = layer.get("weight")
    if not isinstance(weight, mx.array):
        return False
    return weight.ndim in (2, 3) and mx.issubdtype(weight.dtype, mx.floating)


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the quantizable leaves whose `weight` is a float matrix or a stack of matrices."""
    return {
        path: layer
        for path, layer in leaves(model).items()
        if hasattr(layer, "to_quantized") and not is_hidden(path) and _has_float_matrix(layer)
    }


def become(target: nn.Module, source: nn.Module, cls: type | None = None) -> nn.Module:
    """Turn `target` into a shallow copy of `source`, keeping its place in the module tree."""
    items = dict(source.items())
    attributes = {**vars(source), "_no_grad": set(source._no_grad)}
    object.__setattr__(target, "__class__", cls or type(source))
    dict.clear(target)
    dict.update(target, items)
    vars(target).clear()
    vars(target).update(attributes)
    return target


def clone(layer: nn.Module, cls: type | None = None, **arrays: mx.array) -> nn.Module:
    """Make a shallow copy, optionally with another class or other arrays."""
    twin = become(nn.Module(), layer, cls)
    dict.update(twin, arrays)
    return twin


def deep_copy(model: nn.Module) -> nn.Module:
    """Copy a model. Compiled functions and Metal kernels cannot be copied, so they are shared."""
    attributes = [[dict(module), vars(module)] for module in model.modules()]
    held = tree_flatten(attributes, is_leaf=nn.Module.is_module)
    shared = {id(x): x for _, x in held if callable(x) and type(x).__module__ in _NATIVE_MODULES}
    return copy.deepcopy(model, shared)


def takes_mode(layer: nn.Module) -> bool:
    """Whether the layer's `to_quantized`, if it has one, accepts a `mode` argument."""
    accepted = inspect.signature(getattr(layer, "to_quantized", lambda mode: None)).parameters
    return "mode" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())


def quantized_form(layer: nn.Module, **arguments: Any) -> nn.Module:
    """Call `layer.to_quantized`. The default mode is omitted if the method does not accept it."""
    if arguments.get("mode") == "affine" and not takes_mode(layer):
        del arguments["mode"]
    return layer.to_quantized(**arguments)


def float_form(layer: nn.Module) -> nn.Module:
    """Return the float form of a packed layer. QuantizedX becomes the X from the same module."""
    for cls in type(layer).__mro__:
        name = cls.__name__.replace("Quantized", "")
        home = nn if cls.__module__.startswith("mlx.nn") else sys.modules[cls.__module__]
        if name != cls.__name__ and hasattr(getattr(home, name, None), "to_quantized"):
            break
    else:
        raise QuantizationError(f"{type(layer).__name__} has no float form")
    if _differs_in_calls(type(layer), cls):
        raise QuantizationError("its class overrides __call__ or as_linear, which would be lost")
    if "global_scale" in layer:
        raise QuantizationError("a layer with an nvfp4 global_scale cannot be dequantized")
    parts = (layer["weight"], layer["scales"], layer.get("biases"))
    settings = {key: getattr(layer, key) for key in ("group_size", "bits", "mode")}
    result = clone(layer, getattr(home, name), weight=mx.dequantize(*parts, **settings))
    for key in ("scales", "biases", *settings):
        dict.pop(result, key, None)
        vars(result).pop(key, None)
    vars(result).pop("_record", None)
    result._no_grad -= {"weight", "scales", "biases"}
    return result
