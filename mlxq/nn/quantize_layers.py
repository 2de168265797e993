"""Quantizing and dequantizing layers, trees and containers. A failure changes nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import mlx.nn as nn

from mlxq.nn.maybe_quantized import MaybeQuantized, bare, replace_in_place
from mlxq.nn.module_tree import (
    OVERRIDES_CALL,
    become,
    clone,
    float_form,
    is_packed,
    overrides_call,
    quantized_form,
)
from mlxq.runtime import Progress, QuantizationError, choices, is_machine_failure
from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import MODES, Scheme

Predicate = Callable[[str, nn.Module], bool | dict[str, Any]]
# A module, a list, tuple or dict of modules, or None.
Tree = TypeVar("Tree")


@contextmanager
def naming(path: str, layer: nn.Module, action: str) -> Iterator[None]:
    """Convert errors into a QuantizationError that names this layer."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        if is_machine_failure(error):
            raise
        kind = type(bare(layer)).__name__
        name = f"{path} ({kind})" if path else kind
        raise QuantizationError(f"cannot {action} {name}: {error}") from error


@contextmanager
def undone_on_failure(layers: Iterable[nn.Module]) -> Iterator[None]:
    before = [(layer, clone(layer)) for layer in layers]
    try:
        yield
    except Exception:
        for layer, copy in before:
            become(layer, copy)
        raise


def _members(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, nn.Module):
        return [(key, child) for key, child in node.items() if isinstance(child, dict | list)]
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _leaves(node: Any, path: str = "") -> list[tuple[str, nn.Module]]:
    children = [(parameter_name(path, str(key)), child) for key, child in _members(node)]
    below = [leaf for child_path, child in children for leaf in _leaves(child, child_path)]
    return [(path, node)] if not below and isinstance(node, nn.Module) else below


def _swapped(node: Any, forms: dict[int, nn.Module], quantized: bool) -> Any:
    if id(node) in forms:
        if not isinstance(node, MaybeQuantized):
            return forms[id(node)].train(node.training)
        replace_in_place(node, forms[id(node)], quantized)
        return node
    members = [(key, _swapped(child, forms, quantized)) for key, child in _members(node)]
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(child for _, child in members)
    for key, child in members:
        node[key] = child
    return node


def _change(model: Any, action: str, form_of: Callable[[str, nn.Module], nn.Module | None]) -> Any:
    if model is not None and not isinstance(model, dict | list | tuple):
        raise TypeError(
            f"cannot {action} a {type(model).__name__}; give a module, a list, tuple or dict of "
            "modules, or None"
        )
    forms = {}
    layers = _leaves(model)
    for path, layer in layers:
        with naming(path, layer, action):
            form = None if id(layer) in forms else form_of(path, layer)
            if form is not None:
                forms[id(layer)] = form
    return _swapped(model, forms, action == "quantize")


def quantize(
    model: Tree,
    group_size: int | None = None,
    bits: int | None = None,
    *,
    mode: str = "affine",
    quantize_input: bool = False,
    class_predicate: Predicate | None = None,
) -> Tree:
    """Like `mlx.nn.quantize`, for a layer, a tree, or a list, tuple or dict of modules.

    Layers that are already quantized are left unchanged. A layer whose class overrides `__call__`
    but inherits `to_quantized` stays float, with a warning.

    Args:
        model: What to quantize, or None. Trees, lists, dicts and `MaybeQuantized` layers change in
            place.
        group_size, bits: The defaults are 64 and 4, or the values that `mode` requires.
        mode: `affine`, `mxfp4`, `nvfp4` or `mxfp8`.
        quantize_input: Passed on to `to_quantized`, as by `mlx.nn.quantize`.
        class_predicate: Given a path and a layer, returns whether to quantize it, or a dict of
            arguments for its `to_quantized`.

    Returns:
        The quantized model. Always use the return value, because a bare layer or a tuple cannot be
        changed in place.

    Raises:
        QuantizationError: The named layer cannot be quantized. The model is unchanged.

    Example:
        >>> quantize(nn.Linear(64, 8), bits=8).bits
        8
    """
    if mode not in MODES:
        raise QuantizationError(f"MLX has no mode {mode!r}; choose from {choices(MODES)}")
    default = Scheme.for_mlx(mode=mode)
    defaults: dict[str, Any] = default.mlx_arguments() | {"quantize_input": quantize_input}
    defaults |= {k: v for k, v in {"group_size": group_size, "bits": bits}.items() if v is not None}

    def form_of(path: str, layer: nn.Module) -> nn.Module | None:
        if is_packed(layer) or (isinstance(layer, MaybeQuantized) and layer.is_quantized):
            return None
        wanted = class_predicate(path, layer) if class_predicate else hasattr(layer, "to_quantized")
        if not wanted:
            return None
        if not isinstance(wanted, bool | dict):
            raise TypeError("class_predicate must return a bool, or a dict of arguments")
        if not hasattr(layer, "to_quantized"):
            raise TypeError("it has no to_quantized method")
        if overrides_call(layer):
            Progress().warn(f"{path or type(layer).__name__} stays float, since {OVERRIDES_CALL}.")
            return None
        arguments = dict(wanted if isinstance(wanted, dict) else defaults)
        if not arguments.get("quantize_input"):
            arguments.pop("quantize_input", None)
        return quantized_form(bare(layer), **arguments)

    return _change(model, "quantize", form_of)


def dequantize(model: Tree) -> Tree:
    """Turn quantized layers back into float layers. The rounding error remains.

    Args:
        model: Anything that `quantize` accepts.

    Returns:
        The float model. As with `quantize`, always use the return value.

    Raises:
        QuantizationError: The named layer has no float form. The model is unchanged.
    """

    def form_of(_: str, layer: nn.Module) -> nn.Module | None:
        if hasattr(layer, "to_float"):
            return layer.to_float()
        return float_form(bare(layer)) if is_packed(layer) else None

    return _change(model, "dequantize", form_of)
