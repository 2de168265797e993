"""Preparing a Hessian for error feedback, by ordering its columns and factoring it.

GPTQ's authors invert H and factor the inverse. The upper triangular R with R Rᵀ = H gives the same
feedback, if it passes on each column's distance from its original value. That needs one
factorisation and no inverse.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlxq.runtime import QuantizationError
from mlxq.runtime.linalg import upper_cholesky, upper_inverse
from mlxq.runtime.streams import evaluated, even_runs, paced, product, streams

# Inverting a whole factor wider than this would double the matrix products, and need memory for
# another matrix.
_WIDEST_INVERSE = 2048
# As shares of the mean of the Hessian's diagonal. A squared pivot is never below the damping, which
# starts at 0.01, unless rounding errors have cancelled it.
_LEAST_SQUARED_PIVOT = 0.002
_FURTHER_DAMPINGS = [0.01 * 2**step for step in range(20)]


def _activation_order(diagonal: mx.array, group_size: int) -> mx.array:
    """Order the groups by their sums, and the columns within each group, largest first."""
    groups = diagonal.reshape(-1, group_size)
    ranked = mx.argsort(-groups.sum(1))
    return (ranked[:, None] * group_size + mx.argsort(-groups[ranked], 1)).flatten()


def _substitute(
    parts: list[mx.array], triangle: mx.array, blocks: list[slice], inverses: list[mx.array]
) -> list[mx.array]:
    """Return x @ triangle⁻¹ by substitution, where `parts` are the blocks of columns of x.

    Each block depends only on those before it. `inverses` are those of the diagonal blocks.
    """
    solved: list[mx.array] = []
    for rest, block, inverse in zip(parts, blocks, inverses, strict=True):
        for known, earlier in zip(solved, blocks, strict=False):
            rest = paced(rest - product(known, triangle[earlier, block], shared=streams()))
        solved.append(product(rest, inverse, shared=streams()))
    return solved


def _cholesky_solve(factor: mx.array, sides: list[mx.array | None]) -> list[mx.array | None]:
    """Return H⁻¹ times each of the right-hand `sides`, where H = factor @ factorᵀ."""
    if all(side is None for side in sides):
        return sides
    blocks = even_runs(len(factor), math.ceil(len(factor) / _WIDEST_INVERSE))
    inverses = [upper_inverse(factor[block, block]) for block in blocks]

    def solve(side: mx.array) -> mx.array:
        last_first = [side[block].T for block in reversed(blocks)]
        transposed = [inverse.T for inverse in reversed(inverses)]
        halfway = _substitute(last_first, factor.T, blocks[::-1], transposed)
        return mx.concatenate(_substitute(halfway[::-1], factor, blocks, inverses), 1).T

    return paced([None if side is None else solve(side) for side in sides])


def _is_sound(factor: mx.array, mean_diagonal: mx.array) -> bool:
    pivots = mx.diagonal(factor)
    are_large = pivots > mx.sqrt(_LEAST_SQUARED_PIVOT * mean_diagonal)
    return bool((are_large & mx.isfinite(factor @ mx.ones_like(pivots))).all())


def _factor(hessian: mx.array) -> tuple[mx.array, mx.array]:
    """Return the Hessian, with any extra damping that it needs, and its upper Cholesky factor.

    Unless MLX_ENABLE_TF32=0, a GPU may multiply float32 with only 10 bits of mantissa. That setting
    is process-wide, so a program that calls mlxq may not have set it.
    """
    mean_diagonal = mx.diagonal(hessian).mean()
    columns = mx.arange(len(hessian))
    for damping in _FURTHER_DAMPINGS:
        factor = upper_cholesky(hessian)
        if _is_sound(factor, mean_diagonal):
            return hessian, factor
        del factor
        hessian = evaluated(hessian.at[columns, columns].add(damping * mean_diagonal))
    raise QuantizationError("a layer's Hessian cannot be factored; use --method imatrix")


class OrderedHessian(NamedTuple):
    """The arrays of a damped `Hessian`, with their columns in the `order` of rounding."""

    order: mx.array
    hessian: mx.array
    drift: mx.array | None = None
    shortfall: mx.array | None = None

    @classmethod
    def of(
        cls,
        hessian: mx.array,
        drift: mx.array | None = None,
        shortfall: mx.array | None = None,
        group_size: int = 1,
    ) -> "OrderedHessian":
        order = _activation_order(mx.diagonal(hessian), group_size)
        # Gathering whole rows is fastest, and the matrix is symmetric.
        hessian = paced(mx.contiguous(paced(hessian[order]).T))[order]
        if drift is not None:
            drift = mx.contiguous(drift.T[order].T)[order]
        if shortfall is not None:
            shortfall = shortfall[order]
        return cls(*evaluated((order, hessian, drift, shortfall)))


@dataclass(frozen=True)
class FactoredHessian:
    """Everything that error feedback needs. Layers with the same input and group size share it.

    Attributes:
        order: [columns], the order of rounding. All the other arrays are in this order.
        hessian: [columns, columns].
        feedback: [columns, columns]: how far a unit of error in column i moves the target of a
            later column j.
        pivots: [columns]: the square root of the cost of a column's error, after the later columns
            have compensated for it.
        drift_correction: H⁻¹ drift, [columns, columns]. Multiplied by the weights, it gives the
            change that compensates for the drift of the inputs.
        shortfall_correction: H⁻¹ shortfall, [columns, rows]: the change that corrects the remaining
            error of the outputs. It applies to one layer only.
    """

    order: mx.array
    hessian: mx.array
    feedback: mx.array
    pivots: mx.array
    drift_correction: mx.array | None
    shortfall_correction: mx.array | None

    @classmethod
    def of(cls, ordered: OrderedHessian) -> "FactoredHessian":
        hessian, factor = _factor(ordered.hessian)
        pivots = mx.contiguous(mx.diagonal(factor))
        corrections = _cholesky_solve(factor, [ordered.drift, ordered.shortfall])
        factor = factor / pivots  # Reuse the name, so that MLX can reuse the memory.
        arrays: list[Any] = evaluated([ordered.order, hessian, factor, pivots, *corrections])
        return cls(*arrays)

    @property
    def error_left(self) -> float:
        """The loss with error feedback, as a share of the loss without it."""
        return float(mx.square(self.pivots).sum() / mx.trace(self.hessian))

    def corrected(self, columns: mx.array, first_row: int) -> mx.array:
        """Return weights [columns, rows] that compensate for part of the earlier layers' error."""
        targets = columns
        if self.drift_correction is not None:
            targets = targets + product(self.drift_correction, columns)
        if self.shortfall_correction is not None:
            rows = slice(first_row, first_row + columns.shape[1])
            targets = targets + self.shortfall_correction[:, rows]
        return targets
