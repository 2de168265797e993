"""Searching each group's grid for the least error, with each column weighted by its input."""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx

from mlxq.methods.method import Piece, Problem, by_rows
from mlxq.runtime.streams import chunk_elements
from mlxq.solvers.search import Groups, weighted_search
from mlxq.tensor.quantized import QuantizedTensor

# A search is some 400 operations, and each costs a CPU as much as 8,000 values do.
_LEAST_ELEMENTS = 1 << 20


def solve(problem: Problem) -> Iterator[Piece]:
    """A layer that has no importance, such as an untied embedding, weighs its columns alike."""
    importance, directions = problem.statistics.importance, problem.statistics.directions

    def search(path: str, start: int, rows: mx.array) -> QuantizedTensor:
        def grouped(weight: mx.array, size: int, sizes: mx.array) -> Groups:
            key = path, start, size, weight.dtype
            return problem.place.once(key, partial(Groups.of, weight, size, sizes))

        matrix = start // problem.weights[path].shape[-2]
        sizes = importance[path][matrix] if path in importance else None
        return weighted_search(rows, problem.schemes[path], sizes, directions.get(path), grouped)

    return by_rows(problem, search, max(chunk_elements(), _LEAST_ELEMENTS))
