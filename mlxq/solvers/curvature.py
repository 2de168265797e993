"""A Hessian in the forms that error feedback needs, and the walk over its columns."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxq.runtime.linalg import upper_cholesky, upper_inverse
from mlxq.runtime.streams import evaluated
from mlxq.tensor.checks import is_finite

# How much of the earlier layers' error a layer tries to undo. All of it would fit noise.
_AIM = 0.5


def _largest_first(sizes: mx.array, group: int) -> mx.array:
    """Whole groups by their sums, and the columns of each by their own sizes."""
    groups = sizes.reshape(-1, group)
    ranked = mx.argsort(-groups.sum(1))
    return (ranked[:, None] * group + mx.argsort(-groups[ranked], 1)).flatten()


@dataclass(frozen=True)
class Curvature:
    """One serves every layer that has the same input and group size.

    Attributes:
        order: The columns as they are settled. All the other arrays are in this order.
        feedback: How far a unit of error in column i moves the target of a later column j.
        pivots: The root of what a column's error costs once later columns have made up for it.
        descent: As `feedback`, where all the columns but j keep their values.
        drift: (float inputs - inputs)ᵀ @ inputs, with the `inverse` of the Hessian's factor.
        shortfall: inputsᵀ @ (whatever else the outputs should add), for one layer alone.
    """

    order: mx.array
    hessian: mx.array
    feedback: mx.array
    pivots: mx.array
    descent: mx.array
    drift: mx.array | None
    inverse: mx.array | None
    shortfall: mx.array | None

    @classmethod
    def of(
        cls,
        hessian: mx.array,
        drift: mx.array | None = None,
        shortfall: mx.array | None = None,
        group: int = 1,
    ) -> "Curvature":
        order = _largest_first(mx.diagonal(hessian), group)
        # Whole rows are gathered fastest, and the matrix is symmetric.
        ordered = evaluated(mx.contiguous(hessian[order].T)[order])
        factor = upper_cholesky(ordered)
        if not (is_finite(factor) and mx.diagonal(factor).min() > 0):
            # Rounding has eaten the damping. With a diagonal, this is the weighted search.
            return cls.of(mx.diag(mx.diagonal(hessian) + 1e-3), group=group)
        pivots, inverse = mx.contiguous(mx.diagonal(factor)), None
        if drift is not None:
            drift, inverse = mx.contiguous(drift[order].T)[order].T, upper_inverse(factor)
        shortfall = None if shortfall is None else shortfall[order]
        couplings = factor / pivots, pivots, ordered / mx.diagonal(ordered)
        return cls(*evaluated((order, ordered, *couplings, drift, inverse, shortfall)))

    @property
    def error_left(self) -> float:
        """Of what rounding without feedback would cost."""
        return float(mx.square(self.pivots).sum() / mx.trace(self.hessian))

    def aimed(self, columns: mx.array, first_row: int) -> mx.array:
        """Weights [columns, rows] that make up for some of the earlier layers' error."""
        if self.drift is None or self.inverse is None:
            return columns
        pull = self.drift.T @ columns
        if self.shortfall is not None:
            pull = pull + self.shortfall[:, first_row : first_row + columns.shape[1]]
        return mx.addmm(columns, self.inverse.T, self.inverse @ pull, alpha=_AIM)


def in_turn(
    targets: mx.array,
    coupling: mx.array,
    settle: Callable[[slice, mx.array], mx.array],
    block: int,
    start: int = 0,
) -> mx.array:
    """The changes that `settle` makes to each block of columns, given all the changes before it.

    Halving, and not walking block by block, leaves nearly all the work to large matmuls.
    """
    count = len(targets)
    if count <= block:
        return settle(slice(start, start + count), targets)
    half = block * -(-count // (2 * block))
    first = in_turn(targets[:half], coupling, settle, block, start)
    links = coupling[start : start + half, start + half : start + count]
    rest = mx.addmm(targets[half:], links.T, first, alpha=-1.0)
    changes = mx.concatenate([first, in_turn(rest, coupling, settle, block, start + half)])
    return evaluated(changes) if count >= 256 else changes
