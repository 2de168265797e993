"""Choosing a group's scale and bias by running each candidate through the group's error feedback.

Standard GPTQ fixes a group's grid before rounding the group. But the feedback then moves the
weights, so a grid that fitted them by luck no longer does. Arrays here are [columns, candidates,
rows].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxq.methods.gptq.sweep import sweep
from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.microscaled import candidate_scales, nearest_elements, scale_values
from mlxq.tensor.solvers.search import Grid, half_step_codes, reciprocal

# For each grid: how many steps of the group's range it clips, and by how many steps it is shifted.
Candidates = Sequence[tuple[float, float]]
# Within a block of this many columns, the feedback is fused into each column's kernel.
_BLOCK = 4


def candidate_grids(least_clip: float, most_clip: float, count: int) -> Candidates:
    """Return `count` amounts of clipping, each at `count` shifts within one step."""
    clips = np.linspace(least_clip, most_clip, count)
    shifts = (np.arange(count) + 0.5) / count - 0.5
    return list(product(clips.tolist(), shifts.tolist()))


class GridFit(NamedTuple):
    """The normal equations for a group's scale and bias, with its codes c fixed.

    Changing the scale by s and the bias by b changes the values by d = s c + b, and the loss by
    dᵀHd - 2 dᵀg, where g is H times the values' current error. The fields are cᵀHc, cᵀH1, 1ᵀH1, cᵀg
    and 1ᵀg.
    """

    codes_codes: mx.array
    codes_ones: mx.array
    ones_ones: mx.array
    codes_gradient: mx.array
    ones_gradient: mx.array

    def refitted(self, scale: mx.array, bias: mx.array, dtype: mx.Dtype) -> tuple[Grid, mx.array]:
        """Return the best grid that `dtype` can store, and the change in the loss."""
        new_scale = rounded_to(_best_scale(scale, *self), dtype)
        scale_change = new_scale - scale
        shift = (self.ones_gradient - scale_change * self.codes_ones) / self.ones_ones
        new_bias = rounded_to(bias + shift, dtype)
        loss_change = _loss_change(scale_change, new_bias - bias, *self)
        better = loss_change < 0
        grid = mx.where(better, new_scale, scale), mx.where(better, new_bias, bias)
        return grid, mx.where(better, loss_change, 0.0)


@mx.compile
def _best_scale(scale: mx.array, *sums: mx.array) -> mx.array:
    fit = GridFit(*sums)
    variance = fit.codes_codes - fit.codes_ones * fit.codes_ones / fit.ones_ones
    covariance = fit.codes_gradient - fit.codes_ones * fit.ones_gradient / fit.ones_ones
    return scale + mx.where(variance > 1e-4 * fit.codes_codes, covariance / variance, 0.0)


@mx.compile
def _loss_change(s: mx.array, b: mx.array, *sums: mx.array) -> mx.array:
    fit = GridFit(*sums)
    of_scale = s * (s * fit.codes_codes + 2 * b * fit.codes_ones - 2 * fit.codes_gradient)
    return of_scale + b * (b * fit.ones_ones - 2 * fit.ones_gradient)


@mx.compile
def _less_feedback(targets: mx.array, *earlier: mx.array) -> mx.array:
    """Subtract the feedback from the block's `earlier` columns, each a coupling and its codes."""
    for coupling, codes in zip(earlier[::2], earlier[1::2], strict=True):
        targets = targets - coupling * codes
    return targets


@mx.compile
def _nearest_codes(targets: mx.array, half_top: mx.array, *earlier: mx.array) -> mx.array:
    return half_step_codes(0.5 * _less_feedback(targets, *earlier), half_top)


def _round_in_turn(
    targets: mx.array, coupling: mx.array, nearest: Callable[..., mx.array]
) -> mx.array:
    """Return codes[j] = round(targets[j] - coupling[:j, j] @ codes[:j]), one kernel per column.

    Args:
        nearest: Takes the arguments of `_less_feedback`, and rounds its result.
    """
    later, earlier = np.tril_indices(_BLOCK, -1)
    tops = np.arange(0, len(coupling), _BLOCK)[:, None]
    within_blocks = coupling[mx.array((tops + earlier).ravel()), mx.array((tops + later).ravel())]
    count = len(later)

    def round_block(columns: slice, moved: mx.array) -> list[mx.array]:
        # Work one block at a time, because MLX needs one operation for each part of a split.
        first = columns.start // _BLOCK * count
        couplings = iter(mx.split(within_blocks[first : first + count], count))
        codes: list[mx.array] = []
        for column in mx.split(moved, _BLOCK):
            feedback = []
            for earlier_codes in codes:
                feedback += [next(couplings), earlier_codes]
            codes.append(nearest(column, *feedback))
        return codes

    return sweep(targets.flatten(1), coupling, round_block, _BLOCK).reshape(targets.shape)


def _times(matrix: mx.array, x: mx.array) -> mx.array:
    """Multiply along the first axis of `x`."""
    return (matrix @ x.flatten(1)).reshape(*matrix.shape[:-1], *x.shape[1:])


def _best_of(losses: mx.array, *arrays: mx.array) -> list[mx.array]:
    """Select each row's lowest-loss candidate from arrays [..., candidates, rows]."""
    rows = losses.shape[1]
    winners = losses.argmin(0) * rows + mx.arange(rows)
    return [mx.take(array.flatten(-2), winners, -1) for array in arrays]


@dataclass(frozen=True)
class GroupSearch:
    """One group of columns, whose loss is |pivots * (sums - couplingᵀ @ values)|².

    Attributes:
        sums: [columns, rows].
        moved: [columns, rows], the weights after the feedback of the earlier groups.
        coupling, pivots: The group's part of the `feedback` and `pivots` of a `FactoredHessian`.
    """

    sums: mx.array
    moved: mx.array
    coupling: mx.array
    pivots: mx.array

    def affine(self, scheme: Scheme, dtype: mx.Dtype, candidates: Candidates) -> list[mx.array]:
        """Return the codes, scales and biases of the best candidates, refitted to their codes."""
        top = 2**scheme.bits - 1
        half_top = mx.array(top / 2)
        low = self.moved.min(0)
        high = self.moved.max(0)
        clips, shifts = mx.array(candidates).T[..., None]
        scales = rounded_to((high - low) / (top + clips), dtype)
        biases = rounded_to((low + high) / 2 + scales * (shifts - top / 2), dtype)

        def nearest(column: mx.array, *earlier: mx.array) -> mx.array:
            return _nearest_codes(column, half_top, *earlier)

        coupled_ones = self.coupling.sum(0)[:, None, None]
        targets = self.sums[:, None] - coupled_ones * biases
        codes = _round_in_turn(targets * reciprocal(scales), self.coupling, nearest)
        # The fast clip can overshoot for values very far outside the grid.
        codes = mx.minimum(codes, top)

        # Multiplied by the Cholesky factor, the loss is a plain sum of squares.
        pivots = self.pivots[:, None, None]
        white_codes = _times((self.coupling * self.pivots).T, codes)
        white_ones = (pivots * coupled_ones).flatten()
        white_errors = pivots * targets - scales * white_codes
        fit = GridFit(
            codes_codes=(white_codes * white_codes).sum(0),
            codes_ones=_times(white_ones, white_codes),
            ones_ones=white_ones @ white_ones,
            codes_gradient=(white_codes * white_errors).sum(0),
            ones_gradient=_times(white_ones, white_errors),
        )
        grid, loss_change = fit.refitted(scales, biases, dtype)
        return _best_of((white_errors * white_errors).sum(0) + loss_change, codes, *grid)

    def microscaled(self, scheme: Scheme) -> list[mx.array]:
        """Return the elements of the best candidates, and their scales as bytes."""
        candidates = candidate_scales(mx.abs(self.moved).max(0), scheme)
        scales = scale_values(candidates, scheme)

        def nearest(column: mx.array, *earlier: mx.array) -> mx.array:
            return nearest_elements(_less_feedback(column, *earlier), scheme)

        sums = self.sums[:, None]
        elements = _round_in_turn(sums / scales, self.coupling, nearest)
        errors = sums - scales * _times(self.coupling.T, elements)
        return _best_of(_times(mx.square(self.pivots), errors * errors), elements, candidates)
