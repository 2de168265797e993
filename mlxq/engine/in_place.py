"""Models that change an array in place, as by `x += y`. Python's object stays, with a new value."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlxq.runtime.patching import replaced

Identity = tuple[int, int]

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_CHANGING = ("__setitem__", *(f"__i{name}__" for name in _OPERATORS.split()))


def snapshot(tree: Any) -> Any:
    """Later changes of these arrays do not reach it, nor the other way round. Nothing is copied."""
    return tree_map(lambda x: mx.array(x) if isinstance(x, mx.array) else x, tree)


def sparing_batches(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A batch is run many times, and must be the same each time."""
    return lambda module, batch: forward(module, snapshot(batch))


@contextmanager
def identities() -> Iterator[Callable[[Any], Identity]]:
    """Gives an `id` that differs once its array has been changed. MLX itself offers none."""
    changes: Counter[int] = Counter()

    def counted(usual: Callable[..., Any]) -> Callable[..., Any]:
        def change(array: mx.array, *arguments: Any) -> Any:
            changes[id(array)] += 1
            return usual(array, *arguments)

        return change

    with ExitStack() as stack:
        for name in _CHANGING:
            stack.enter_context(replaced(mx.array, name, counted(getattr(mx.array, name))))
        yield lambda array: (id(array), changes[id(array)])
