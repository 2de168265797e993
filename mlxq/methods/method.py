"""Quantizing layers that do not depend on each other, a run of rows at a time on every core."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import call

import mlx.core as mx

from mlxq.runtime.streams import bulk_elements, chunk_elements, parallel_map
from mlxq.solvers.nearest import round_to_nearest
from mlxq.solvers.search import weighted_search
from mlxq.tensor.lazy import LazyTensor, RowReader
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

METHODS = ("imatrix", "rtn", "gptq")


@dataclass(frozen=True)
class Piece:
    """Solved rows of a layer, from row `start` on. A layer's pieces come in order."""

    path: str
    start: int
    rows: QuantizedTensor


def round_layers(
    weights: Mapping[str, LazyTensor],
    schemes: Mapping[str, Scheme],
    importance: Mapping[str, mx.array] | None,
) -> Iterator[Piece]:
    """By the weighted search, or without `importance`, as stock MLX rounds.

    A layer with no entry in `importance`, such as an untied embedding, weighs its columns alike.
    """

    def solve(path: str, read: RowReader, start: int, stop: int) -> Piece:
        rows, scheme = read(start, stop), schemes[path]
        if importance is None or not scheme.is_integer:
            return Piece(path, start, round_to_nearest(rows, scheme)._evaluated())
        columns = importance[path][start // weights[path].shape[-2]] if path in importance else None
        return Piece(path, start, weighted_search(rows, scheme, columns)._evaluated())

    def jobs() -> Iterator[Callable[[], Piece]]:
        elements = bulk_elements() if importance is None else chunk_elements()
        for path in schemes:
            read = weights[path].open()
            for span in weights[path].spans(elements):
                yield partial(solve, path, read, *span)

    return parallel_map(call, jobs())
