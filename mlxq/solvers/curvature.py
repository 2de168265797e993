"""A Hessian in the forms that error feedback needs, and the walk over its columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxq.runtime import QuantizationError
from mlxq.runtime.linalg import upper_cholesky, upper_inverse
from mlxq.runtime.streams import evaluated, even_runs, launched, paced, product, streams

Settle = Callable[[slice, mx.array], list[mx.array]]

# How much of the earlier layers' error a layer tries to undo. All of it would fit noise.
_AIM = 0.5
_LARGE = 4096
# Inverting all of a wider factor would double the products, and take one more matrix of memory.
_WIDEST_INVERSE = 2048
# As shares of the mean of a Hessian's diagonal. No squared pivot is under the damping, which
# starts at 0.01, unless rounding has eaten it.
_LEAST_SQUARED_PIVOT = 0.002
_FURTHER_DAMPINGS = [0.01 * 2**step for step in range(20)]


def _largest_first(sizes: mx.array, group: int) -> mx.array:
    """Whole groups by their sums, and the columns of each by their own sizes."""
    groups = sizes.reshape(-1, group)
    ranked = mx.argsort(-groups.sum(1))
    return (ranked[:, None] * group + mx.argsort(-groups[ranked], 1)).flatten()


def _substituted(
    parts: list[mx.array], triangle: mx.array, blocks: list[slice], inverses: list[mx.array]
) -> list[mx.array]:
    """x @ triangle⁻¹, both in blocks of columns, of which each depends only on those before it."""
    solved: list[mx.array] = []
    for rest, block, inverse in zip(parts, blocks, inverses, strict=True):
        for known, earlier in zip(solved, blocks, strict=False):
            rest = paced(rest - product(known, triangle[earlier, block], shared=streams()))
        solved.append(product(rest, inverse, shared=streams()))
    return solved


def _solved(factor: mx.array, sides: list[mx.array | None]) -> list[mx.array | None]:
    """H⁻¹ times each, where H is factor @ factorᵀ."""
    if all(side is None for side in sides):
        return sides
    blocks = even_runs(len(factor), math.ceil(len(factor) / _WIDEST_INVERSE))
    inverses = [upper_inverse(factor[block, block]) for block in blocks]

    def solved(side: mx.array) -> mx.array:
        parts = [side[block].T for block in blocks]
        parts = _substituted(parts[::-1], factor.T, blocks[::-1], [x.T for x in inverses[::-1]])
        return mx.concatenate(_substituted(parts[::-1], factor, blocks, inverses), 1).T

    return paced([side if side is None else solved(side) for side in sides])


def _is_sound(factor: mx.array, mean_diagonal: mx.array) -> bool:
    pivots = mx.diagonal(factor)
    are_large = pivots > mx.sqrt(_LEAST_SQUARED_PIVOT * mean_diagonal)
    return bool((are_large & mx.isfinite(factor @ mx.ones_like(pivots))).all())


def _factored(hessian: mx.array) -> tuple[mx.array, mx.array]:
    """The Hessian, with as much more damping as it needs, and its upper Cholesky factor.

    Unless MLX_ENABLE_TF32=0, a GPU may multiply float32 with 10 bits of mantissa. That setting
    belongs to the whole process, so a program that calls mlxq may not have it.
    """
    mean_diagonal, places = mx.diagonal(hessian).mean(), mx.arange(len(hessian))
    for damping in _FURTHER_DAMPINGS:
        factor = upper_cholesky(hessian)
        if _is_sound(factor, mean_diagonal):
            return hessian, factor
        del factor
        hessian = evaluated(hessian.at[places, places].add(damping * mean_diagonal))
    raise QuantizationError("a layer's Hessian cannot be factored; use --method imatrix")


class Moments(NamedTuple):
    """With their columns in the `order` in which they are settled.

    `drift` is inputsᵀ @ (float inputs - inputs), and `shortfall` inputsᵀ @ (what outputs lack).
    """

    order: mx.array
    hessian: mx.array
    drift: mx.array | None = None
    shortfall: mx.array | None = None

    @classmethod
    def ordered(
        cls,
        hessian: mx.array,
        drift: mx.array | None = None,
        shortfall: mx.array | None = None,
        group: int = 1,
    ) -> "Moments":
        order = _largest_first(mx.diagonal(hessian), group)
        # Whole rows are gathered fastest, and the matrix is symmetric.
        hessian = paced(mx.contiguous(paced(hessian[order]).T))[order]
        drift = None if drift is None else mx.contiguous(drift.T[order].T)
        sides = [x if x is None else x[order] for x in (drift, shortfall)]
        return cls(*evaluated((order, hessian, *sides)))


@dataclass(frozen=True)
class Curvature:
    """One serves every layer that has the same input and group size.

    Attributes:
        order: The columns as they are settled. All the other arrays are in this order.
        feedback: How far a unit of error in column i moves the target of a later column j.
        pivots: The root of what a column's error costs once later columns have made up for it.
        lean: [columns, columns], which turns weights into the change that would make up for the
            drift of the inputs.
        offset: [columns, rows], the change that would add what else the outputs lack. It is for
            one layer alone.
    """

    order: mx.array
    hessian: mx.array
    feedback: mx.array
    pivots: mx.array
    lean: mx.array | None
    offset: mx.array | None

    @classmethod
    def of(cls, moments: Moments) -> "Curvature":
        order, hessian, drift, shortfall = moments
        hessian, factor = _factored(hessian)
        pivots = mx.contiguous(mx.diagonal(factor))
        lean, offset = _solved(factor, [drift, shortfall])
        factor = factor / pivots  # Under the same name, so that MLX may reuse its memory.
        return cls(*evaluated((order, hessian, factor, pivots, lean, offset)))

    @property
    def error_left(self) -> float:
        """Of what rounding without feedback would cost."""
        return float(mx.square(self.pivots).sum() / mx.trace(self.hessian))

    def aimed(self, columns: mx.array, first_row: int) -> mx.array:
        """Weights [columns, rows] that make up for some of the earlier layers' error."""
        aimed = columns if self.lean is None else columns + _AIM * product(self.lean, columns)
        if self.offset is None:
            return aimed
        return aimed + _AIM * self.offset[:, first_row : first_row + columns.shape[1]]


# No closure: one that calls itself is a cycle, which keeps its arrays until Python collects it.
def _changes(
    targets: mx.array, start: int, pushes: mx.array, settle: Settle, block: int
) -> list[mx.array]:
    count = len(targets)
    if count <= block:
        return settle(slice(start, start + count), targets)
    half = block * -(-count // (2 * block))
    early, late = mx.split(targets, [half])
    first = mx.concatenate(_changes(early, start, pushes, settle, block))
    links = pushes[start + half : start + count, start : start + half]
    if count < _LARGE:
        late = mx.addmm(late, links, first, alpha=-1.0)
    else:
        late = late - product(links, first)
    both = [first, *_changes(late, start + half, pushes, settle, block)]
    return launched(both) if count >= 256 else both


def in_turn(targets: mx.array, coupling: mx.array, settle: Settle, block: int) -> mx.array:
    """The changes that `settle` makes to each block of columns, given all the changes before it.

    It gives them in runs of columns. Halving, and not walking block by block, leaves nearly all
    the work to large matmuls.
    """
    return mx.concatenate(_changes(targets, 0, coupling.T, settle, block))
