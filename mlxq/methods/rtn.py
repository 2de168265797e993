"""Rounding to nearest (RTN), exactly as `mx.quantize` does it."""

from collections.abc import Iterator

import mlx.core as mx

from mlxq.methods.method import Problem, QuantizedRows, by_rows
from mlxq.runtime.streams import bulk_elements
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.solvers.ranged import round_to_nearest


def solve(problem: Problem) -> Iterator[QuantizedRows]:
    def round_rows(path: str, start: int, rows: mx.array) -> QuantizedTensor:
        return round_to_nearest(rows, problem.schemes[path])

    return by_rows(problem, round_rows, bulk_elements())
