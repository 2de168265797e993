"""Rounding to nearest, as stock MLX does."""

from collections.abc import Iterator

from mlxq.methods.method import Piece, Problem, by_rows
from mlxq.runtime.streams import bulk_elements
from mlxq.solvers.nearest import round_to_nearest


def solve(problem: Problem) -> Iterator[Piece]:
    schemes, elements = problem.schemes, bulk_elements()
    return by_rows(problem, lambda path, _, rows: round_to_nearest(rows, schemes[path]), elements)
