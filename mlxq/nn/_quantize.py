"""Quantizing and dequantizing layers, trees and containers: all of it, or nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn

from mlxq.nn._maybe import MaybeQuantized, bare, replace_in_place
from mlxq.nn._modules import (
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


@contextmanager
def naming(path: str, layer: nn.Module, action: str) -> Iterator[None]:
    """Whatever goes wrong inside is reported as a failure of this layer."""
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
    found = [leaf for own, child in children for leaf in _leaves(child, own)]
    return [(path, node)] if not found and isinstance(node, nn.Module) else found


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
    forms, layers = {}, _leaves(model)
    for path, layer in layers:
        with naming(path, layer, action):
            if id(layer) not in forms and (form := form_of(path, layer)) is not None:
                forms[id(layer)] = form
    return _swapped(model, forms, action == "quantize")


def quantize(
    model: Any,
    group_size: int | None = None,
    bits: int | None = None,
    *,
    mode: str = "affine",
    quantize_input: bool = False,
    class_predicate: Predicate | None = None,
) -> Any:
    """`mlx.nn.quantize`, for a layer, a module tree, a list, tuple or dict of them, or None.

    Trees, lists, dicts and `MaybeQuantized` layers change in place. A bare layer or a tuple cannot,
    so always use the result. Layers that are quantized already stay as they are. One whose class
    overrides `__call__` and inherits `to_quantized` stays float, with a warning. If a layer fails,
    the `QuantizationError` names it and nothing has changed.

    Args:
        group_size, bits: 64 and 4 by default, or what `mode` fixes.
        class_predicate: Given a path and a layer, returns whether to quantize it, or a dict of
            arguments for its `to_quantized`.
    """
    if mode not in MODES:
        raise QuantizationError(f"MLX has no mode {mode!r}; choose from {choices(MODES)}")
    usual = Scheme.for_mlx(mode=mode)
    defaults: dict[str, Any] = usual.mlx_arguments() | {"quantize_input": quantize_input}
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


def dequantize(model: Any) -> Any:
    """The way back to float layers, for whatever `quantize` takes. The rounding stays."""

    def form_of(_: str, layer: nn.Module) -> nn.Module | None:
        if hasattr(layer, "to_float"):
            return layer.to_float()
        return float_form(bare(layer)) if is_packed(layer) else None

    return _change(model, "dequantize", form_of)
