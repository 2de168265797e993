"""Handling models that change an array in place, as in `x += y`, which keeps the Python object."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

# An array's `id`, and how often it has been changed in place.
Identity = tuple[int, int]

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_CHANGING = ("__setitem__", *(f"__i{name}__" for name in _OPERATORS.split()))
# How often each watched array has been changed, by its `id`.
_changes: dict[int, int] = {}


def snapshot(tree: Any) -> Any:
    """Return new handles of the arrays, which later in-place changes do not affect.

    Nothing is copied.
    """
    return tree_map(lambda x: mx.array(x) if isinstance(x, mx.array) else x, tree)


def protecting_batches(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a forward pass so that it cannot change its batch, which is run many times."""
    return lambda module, batch: forward(module, snapshot(batch))


def _counting(name: str) -> Callable[..., Any]:
    def change(array: mx.array, *arguments: Any) -> Any:
        _changes[id(array)] = _changes.get(id(array), 0) + 1
        return getattr(mx.array, name)(array, *arguments)

    return change


_WatchedArray = type(
    "array", (mx.array,), {"__slots__": (), **{name: _counting(name) for name in _CHANGING}}
)


@contextmanager
def identities() -> Iterator[Callable[[mx.array], Identity]]:
    """Give an identity function whose value changes when an array is changed in place.

    MLX has no such function. Each array that is passed to it gets a subclass that counts changes,
    until the context ends. Other arrays are not affected.
    """
    watched: list[mx.array] = []

    def identity(array: mx.array) -> Identity:
        if type(array) is mx.array:
            array.__class__ = _WatchedArray
            watched.append(array)
        return id(array), _changes.get(id(array), 0)

    try:
        yield identity
    finally:
        for array in watched:
            array.__class__ = mx.array
            _changes.pop(id(array), None)
