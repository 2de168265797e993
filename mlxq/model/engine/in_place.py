"""Models that change an array in place, as by `x += y`. Python's object stays, with a new value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

# An array's `id`, and how often it has been changed in place.
Identity = tuple[int, int]

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_CHANGING = ("__setitem__", *(f"__i{name}__" for name in _OPERATORS.split()))
# For each array that is being watched, by its `id`: how often it has been changed.
_changes: dict[int, int] = {}


def snapshot(tree: Any) -> Any:
    """Return new handles of the arrays, which later changes do not reach. No data is copied."""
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
    """Give an `id` that differs once its array has been changed. MLX itself offers none.

    Each array that is asked about has a counting subclass until the block ends. No other does.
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
