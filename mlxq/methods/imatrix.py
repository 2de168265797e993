"""The default method: a search for each group's scale and bias, weighted by the layer's inputs.

It is named after llama.cpp's importance matrix, which weights each column's error by the mean
square of its input. The search is in `tensor/solvers/search.py`. Only the output head gets error
feedback, which is in `gptq/head.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlxq.calibration.statistics import Statistics
from mlxq.methods.gptq import head
from mlxq.methods.method import Problem, QuantizedRows, by_rows
from mlxq.runtime.streams import chunk_elements
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.solvers.search import Groups, weighted_search

# A search is about 400 operations, and on a CPU each has the overhead of 8,000 values.
_LEAST_ELEMENTS = 1 << 20


def solve(problem: Problem) -> Iterator[QuantizedRows]:
    """Solve the layers.

    Without statistics, as for an untied embedding, all columns weigh the same.
    """
    statistics = problem.statistics

    def search(path: str, start: int, rows: mx.array) -> QuantizedTensor:
        def make_groups(weight: mx.array, size: int, importance: mx.array) -> Groups:
            key = path, start, size, weight.dtype
            return problem.context.once(key, partial(Groups.of, weight, size, importance))

        importance = None
        if path in statistics.importance:
            matrix = start // problem.weights[path].shape[-2]
            importance = statistics.importance[path][matrix]
        directions = statistics.directions.get(path)
        return weighted_search(rows, problem.schemes[path], importance, directions, make_groups)

    heads = [path for path in problem.schemes if path in statistics.hessians]
    others = {path: scheme for path, scheme in problem.schemes.items() if path not in heads}
    elements = max(chunk_elements(), _LEAST_ELEMENTS)
    yield from by_rows(replace(problem, schemes=others), search, elements)
    for path in heads:
        yield from head.solve_head(problem, path)


def error_left(statistics: Statistics) -> dict[str, float]:
    """Estimate the share of the head's rounding error that remains after error feedback."""
    hessians = statistics.hessians.items()
    return {path: head.factored(x, math.gcd(x.width, 64)).error_left for path, x in hessians}
