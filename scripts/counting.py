"""What a GPU would be asked for, counted on any device."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

# They only change how an array's memory is read.
_VIEWS = {"Broadcast", "Slice", "Split", "Transpose", "Reshape", "Flatten", "Unflatten", "View"}
_VIEWS |= {"ExpandDims", "Squeeze", "StopGradient", "Depends", "AsStrided"}
_READS = ("item", "tolist", "__bool__", "__float__", "__int__")


@dataclass
class Counts:
    """`most_flops` are those of the matrix products of the largest single evaluation."""

    operations: int = 0
    launches: int = 0
    waits: int = 0
    most_flops: int = 0


class _Counter:
    def __init__(self) -> None:
        self.counts, self._flops, self._is_busy = Counts(), 0, False

    def evaluation(self, usual: Callable[..., Any], waits: bool) -> Callable[..., Any]:
        def counted(*trees: Any) -> Any:
            arrays = [x for _, x in tree_flatten(trees) if isinstance(x, mx.array)]
            mx.export_to_dot(dot := io.StringIO(), arrays)
            names = re.findall(r'\[label ="([^"]*)"', dot.getvalue())
            launches, counts = sum(name not in _VIEWS for name in names), self.counts
            counts.operations += len(names)
            counts.launches += launches
            counts.waits += waits and (bool(launches) or self._is_busy)
            self._is_busy = not waits and (bool(launches) or self._is_busy)
            counts.most_flops, self._flops = max(counts.most_flops, self._flops), 0
            return usual(*trees)

        return counted

    def product(self, usual: Callable[..., Any], first: int = 0) -> Callable[..., Any]:
        def counted(*arguments: Any, **settings: Any) -> Any:
            result = usual(*arguments, **settings)
            self._flops += 2 * result.size * arguments[first].shape[-1]
            return result

        return counted


@contextmanager
def counting() -> Iterator[Counts]:
    """A wait is a call that blocks while there is work to start, or under way."""
    counter = _Counter()
    changes = [
        (mx, "eval", counter.evaluation(mx.eval, waits=True)),
        (mx, "async_eval", counter.evaluation(mx.async_eval, waits=False)),
        *((mx.array, name, counter.evaluation(getattr(mx.array, name), True)) for name in _READS),
        (mx.array, "__matmul__", counter.product(mx.array.__matmul__)),
        (mx, "addmm", counter.product(mx.addmm, first=1)),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield counter.counts
