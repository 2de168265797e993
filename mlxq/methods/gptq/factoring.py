"""Preparing Hessians for error feedback, by ordering their columns and factoring them.

GPTQ's authors invert H and factor the inverse. The factors H = U D Uᵀ give the same feedback, if it
passes on each column's distance from its original value. U is upper triangular with a unit
diagonal. Both are computed in blocks, so nearly all the work is in matrix products on the default
device, and the CPU only factors D's small blocks.

Every array has a first axis for the matrices of a stack of experts. For one matrix, its size is 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxq.runtime import QuantizationError
from mlxq.runtime.linalg import upper_cholesky, upper_inverse
from mlxq.runtime.streams import evaluated, launched, paced, product

# A step rounds one more group for every this many groups that come after it. Groups of one step do
# not compensate for each other's errors, which costs little while so many others still can.
_LATER_GROUPS = 8
# As shares of the mean of the Hessian's diagonal. A squared pivot is never below the damping, which
# starts at 0.01, unless rounding errors have cancelled it.
_LEAST_SQUARED_PIVOT = 0.002
_FURTHER_DAMPINGS = [0.01 * 2**step for step in range(20)]


def take_rows(matrices: mx.array, rows: mx.array) -> mx.array:
    """Reorder each matrix by its own `rows`. On a CPU, `take_along_axis` is far slower."""
    tops = mx.array(np.arange(len(rows), dtype=np.uint32)[:, None] * matrices.shape[1])
    return matrices.flatten(0, 1)[rows + tops]


def diagonal(matrices: mx.array) -> mx.array:
    return mx.diagonal(matrices, axis1=-2, axis2=-1)


def diagonal_blocks(matrices: mx.array, size: int) -> mx.array:
    """Return [matrices, blocks, size, size]."""
    count, width, _ = matrices.shape
    shape = count, width // size, size, size
    return mx.contiguous(mx.as_strided(matrices, shape, (width**2, size * (width + 1), width, 1)))


def _activation_order(diagonals: mx.array, group_size: int) -> mx.array:
    """Order the groups by their sums, and the columns within each group, largest first."""
    groups = mx.unflatten(diagonals, 1, (-1, group_size))
    ranked = mx.argsort(-groups.sum(-1))
    return (ranked[..., None] * group_size + mx.argsort(-take_rows(groups, ranked))).flatten(1)


class OrderedHessian(NamedTuple):
    """The arrays of a damped `Hessian`, with their columns in the `order` of rounding."""

    group_size: int
    order: mx.array
    hessian: mx.array
    drift: mx.array | None = None
    shortfall: mx.array | None = None

    @classmethod
    def of(
        cls, hessian: mx.array, drift: mx.array | None, shortfall: mx.array | None, group_size: int
    ) -> "OrderedHessian":
        hessian = hessian.reshape(-1, *hessian.shape[-2:])
        order = _activation_order(diagonal(hessian), group_size)

        def reordered(transposed: mx.array) -> mx.array:
            half_done = paced(take_rows(transposed, order))
            return take_rows(paced(mx.contiguous(half_done.swapaxes(1, 2))), order)

        hessian = reordered(hessian)
        if drift is not None:
            drift = reordered(drift.T[None])
        if shortfall is not None:
            shortfall = take_rows(shortfall[None], order)
        return cls(group_size, *paced((order, hessian, drift, shortfall)))


class Step(NamedTuple):
    """Some groups that are rounded at the same time. Their block of D is the cost of their errors.

    Attributes:
        feedback: [matrices, earlier columns, columns], their part of U: how far a unit of error in
            an earlier column moves the target of one of these.
        inverse: [matrices, columns, columns], the inverse of their block of D.
        roots: [matrices * groups, group size, group size]: the upper Cholesky factor of each
            group's own part of that block.
    """

    columns: slice
    feedback: mx.array
    inverse: mx.array
    roots: mx.array


class _NotPositive(Exception):
    """`matrices` marks those that need more damping."""

    def __init__(self, matrices: np.ndarray) -> None:
        self.matrices = matrices


def _steps(hessian: mx.array, group_size: int, least_pivots: np.ndarray) -> list[Step]:
    """Factor the matrices from their last columns to their first."""
    count, width, _ = hessian.shape
    steps: list[Step] = []
    # The columns from `end` on of the Cholesky factor, in its rows before `end`.
    later = mx.zeros((count, width, 0))
    end = width
    while end:
        groups = 1 + (width - end) // (_LATER_GROUPS * group_size)
        start = max(0, end - groups * group_size)
        strip = hessian[:, :end, start:end]
        if steps:
            strip = strip - product(later, later[:, start:].swapaxes(1, 2))
        above, block = strip[:, :start], evaluated(mx.contiguous(strip[:, start:]))
        root = upper_cholesky(block)
        values = np.asarray(root)
        is_sound = (values.diagonal(0, 1, 2) > least_pivots).all(1) & np.isfinite(values).all(
            (1, 2)
        )
        if not is_sound.all():
            raise _NotPositive(~is_sound)
        inverse = upper_inverse(root)
        if end - start > group_size:
            root = upper_cholesky(diagonal_blocks(block, group_size).flatten(0, 1))
        panel = above @ inverse.swapaxes(1, 2)
        later = mx.concatenate([panel, later[:, :start]], -1)
        arrays = launched((panel @ inverse, inverse.swapaxes(1, 2) @ inverse, root))
        steps.append(Step(slice(start, end), *arrays))
        end = start
    return steps[::-1]


@dataclass(frozen=True)
class FactoredHessian:
    """Everything that error feedback needs. Layers with the same input and group size share it.

    Attributes:
        order: [matrices, columns], the order of rounding. All the other arrays are in this order.
        hessian: [matrices, columns, columns].
        drift, shortfall: See `Hessian`. A shortfall applies to one layer only.
    """

    order: mx.array
    hessian: mx.array
    steps: list[Step]
    drift: mx.array | None
    shortfall: mx.array | None

    @classmethod
    def of(cls, ordered: OrderedHessian) -> "FactoredHessian":
        """Factor the Hessians, with any extra damping that they need.

        Unless MLX_ENABLE_TF32=0, a GPU may multiply float32 with only 10 bits of mantissa. That
        setting is process-wide, so a program that calls mlxq may not have set it.
        """
        group_size, order, hessian, drift, shortfall = ordered
        means = np.array(evaluated(diagonal(hessian).mean(1, keepdims=True)))
        columns = mx.arange(hessian.shape[-1])
        for damping in _FURTHER_DAMPINGS:
            try:
                steps = _steps(hessian, group_size, np.sqrt(_LEAST_SQUARED_PIVOT * means))
            except _NotPositive as failed:
                added = mx.array(damping * means * failed.matrices[:, None])
                hessian = evaluated(hessian.at[:, columns, columns].add(added))
            else:
                mx.eval(order, hessian, drift, shortfall, [step[1:] for step in steps])
                return cls(order, hessian, steps, drift, shortfall)
        raise QuantizationError("a layer's Hessian cannot be factored; use --method imatrix")

    @property
    def error_left(self) -> float:
        """The loss with error feedback, as a share of the loss without it."""
        pivots = mx.concatenate([diagonal(step.roots).flatten() for step in self.steps])
        return float(mx.square(pivots).sum() / diagonal(self.hessian).sum())

    def pull(self, weights: mx.array, first_row: int) -> mx.array | None:
        """Return H times the change that would make up for the earlier layers' error, if any.

        Args:
            weights: [matrices, columns, rows].
        """
        pull = None if self.drift is None else product(self.drift, weights)
        if self.shortfall is None:
            return pull
        own = self.shortfall[..., first_row : first_row + weights.shape[-1]]
        return own if pull is None else launched(pull + own)

    def targets(self, weights: mx.array, pull: mx.array | None) -> list[mx.array]:
        """Return each step's best values if no earlier column had changed: w + D⁻¹ U⁻¹ pull."""
        targets = []
        for step in reversed(self.steps):
            target = weights[:, step.columns]
            if pull is not None:
                pull, own = pull[:, : step.columns.start], pull[:, step.columns]
                target = mx.addmm(target, step.inverse, own)
                if pull.size:
                    pull = paced(mx.addmm(pull, step.feedback, own, alpha=-1.0))
            targets.append(target)
        return targets[::-1]
