"""Choosing a group's scale and bias by running each candidate through the group's error feedback.

Standard GPTQ fixes a group's grid before rounding the group. But the feedback then moves the
weights, so a grid that fitted them by luck no longer does. Arrays here are [groups, columns,
candidates, rows].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxq.methods.gptq.factoring import diagonal
from mlxq.methods.gptq.sweep import sweep
from mlxq.tensor.dtypes import FLOATS, dtype_name, rounded_to
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.microscaled import candidate_scales, nearest_elements, scale_values
from mlxq.tensor.solvers.search import half_step_codes, reciprocal

# For each grid: how many steps of the group's range it clips, and by how many steps it is shifted.
Candidates = Sequence[tuple[float, float]]
# Within a block of this many columns, the feedback is fused into each column's kernel. A larger
# block would be deeper than what `mx.compile` fuses.
_BLOCK = 8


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

    def refitted(self, scale: mx.array, bias: mx.array, dtype: mx.Dtype) -> "Refit":
        """Return the changes to the best grid that `dtype` can store, if that is better."""
        return Refit(*_refitted(scale, bias, dtype_name(dtype), *self))


class Refit(NamedTuple):
    """The changes of a group's scale, bias and loss."""

    scale: mx.array
    bias: mx.array
    loss: mx.array


@mx.compile
def _refitted(scale: mx.array, bias: mx.array, dtype: str, *sums: mx.array) -> list[mx.array]:
    fit = GridFit(*sums)
    variance = fit.codes_codes - fit.codes_ones * fit.codes_ones / fit.ones_ones
    covariance = fit.codes_gradient - fit.codes_ones * fit.ones_gradient / fit.ones_ones
    best_scale = scale + mx.where(variance > 1e-4 * fit.codes_codes, covariance / variance, 0.0)
    s = rounded_to(best_scale, FLOATS[dtype]) - scale
    shift = (fit.ones_gradient - s * fit.codes_ones) / fit.ones_ones
    b = rounded_to(bias + shift, FLOATS[dtype]) - bias
    of_scale = s * (s * fit.codes_codes + 2 * b * fit.codes_ones - 2 * fit.codes_gradient)
    loss_change = of_scale + b * (b * fit.ones_ones - 2 * fit.ones_gradient)
    return [mx.where(loss_change < 0, change, 0.0) for change in (s, b, loss_change)]


@mx.compile
def _candidate_grids(
    low: mx.array, high: mx.array, steps: mx.array, offsets: mx.array, dtype: str
) -> tuple[mx.array, mx.array, mx.array]:
    """Return the scales, the biases and the inverses of the scales."""
    scales = rounded_to((high - low) / steps, FLOATS[dtype])
    biases = rounded_to((low + high) / 2 + scales * offsets, FLOATS[dtype])
    return scales, biases, reciprocal(scales)


def _sum(terms: list[mx.array]) -> mx.array:
    """Add in pairs, because `mx.compile` fuses only a shallow graph into one kernel."""
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else terms[0]


@mx.compile
def _with_feedback(halves: mx.array, *earlier: mx.array) -> mx.array:
    """Add the feedback from the block's `earlier` columns, each a factor and its codes."""
    pairs = zip(earlier[::2], earlier[1::2], strict=True)
    return _sum([halves, *(factor * codes for factor, codes in pairs)])


@mx.compile
def _nearest_codes(halves: mx.array, half_top: mx.array, *earlier: mx.array) -> mx.array:
    return half_step_codes(_with_feedback(halves, *earlier), half_top)


def _round_in_turn(
    halves: mx.array, coupling: mx.array, nearest: Callable[..., mx.array]
) -> mx.array:
    """Return codes[j] = round(2 * (halves[j] - coupling[:j, j] @ codes[:j])), a kernel for each j.

    Args:
        nearest: Takes the arguments of `_with_feedback`, and rounds twice its result.
    """
    size = coupling.shape[-1]
    later, earlier = np.tril_indices(_BLOCK, -1)
    tops = np.arange(0, size, _BLOCK)[:, None]
    places = mx.array(((tops + earlier) * size + tops + later).ravel())
    within_blocks = -mx.take(coupling.flatten(1), places, 1)[..., None]
    count = len(later)

    def round_block(columns: slice, moved: mx.array) -> list[mx.array]:
        # Work one block at a time, because MLX needs one operation for each part of a split.
        first = columns.start // _BLOCK * count
        couplings = iter(mx.split(within_blocks[:, first : first + count], count, 1))
        codes: list[mx.array] = []
        for column in mx.split(moved, _BLOCK, 1):
            feedback = []
            for earlier_codes in codes:
                feedback += [next(couplings), earlier_codes]
            codes.append(nearest(column, *feedback))
        return codes

    return sweep(halves.flatten(2), coupling, round_block, _BLOCK).reshape(halves.shape)


def _times(matrices: mx.array, x: mx.array) -> mx.array:
    """Multiply along the columns of `x`."""
    return mx.unflatten(matrices @ x.flatten(2), 2, x.shape[2:])


def _best_of(losses: mx.array, *arrays: mx.array) -> list[mx.array]:
    """Select each row's lowest-loss candidate, and drop that axis."""
    winners = losses.argmin(2, keepdims=True)
    return [mx.take_along_axis(array, winners, 2).squeeze(2) for array in arrays]


@dataclass(frozen=True)
class GroupSearch:
    """Some independent groups of columns, each with the loss |rootᵀ @ (targets - values)|².

    Attributes:
        targets: [groups, columns, 1, rows], the weights after the feedback of the earlier steps.
        roots: [groups, columns, columns], upper triangular.
    """

    targets: mx.array
    roots: mx.array

    def _whitened(self, x: mx.array) -> mx.array:
        """Multiplied by the Cholesky factor, the loss is a plain sum of squares."""
        return _times(self.roots.swapaxes(1, 2), x)

    def _codes(
        self, white: mx.array, slopes: mx.array, nearest: Callable[..., mx.array]
    ) -> mx.array:
        """Round whitened targets to multiples of 1 / slopes, with error feedback."""
        factors = 0.5 / diagonal(self.roots)
        halves = white * factors[..., None, None] * slopes
        return _round_in_turn(halves, self.roots * factors[:, None], nearest)

    def affine(self, scheme: Scheme, dtype: mx.Dtype, candidates: Candidates) -> list[mx.array]:
        """Return the values, codes, scales and biases of the best candidates, after a refit."""
        top = 2**scheme.bits - 1
        half_top = mx.array(top / 2)
        clips, shifts = np.array(candidates, np.float32).T[..., None]
        scales, biases, slopes = _candidate_grids(
            self.targets.min(1, keepdims=True),
            self.targets.max(1, keepdims=True),
            mx.array(top + clips),
            mx.array(shifts - top / 2),
            dtype_name(dtype),
        )

        def nearest(column: mx.array, *earlier: mx.array) -> mx.array:
            return _nearest_codes(column, half_top, *earlier)

        white_ones = self.roots.sum(1, keepdims=True)
        white = self._whitened(self.targets) - white_ones[:, 0, :, None, None] * biases
        # The fast clip can overshoot for values very far outside the grid.
        codes = mx.minimum(self._codes(white, slopes, nearest), top)

        white_codes = self._whitened(codes)
        white_errors = white - scales * white_codes
        fit = GridFit(
            codes_codes=(white_codes * white_codes).sum(1, keepdims=True),
            codes_ones=_times(white_ones, white_codes),
            ones_ones=(white_ones @ white_ones.swapaxes(1, 2))[..., None],
            codes_gradient=(white_codes * white_errors).sum(1, keepdims=True),
            ones_gradient=_times(white_ones, white_errors),
        )
        refit = fit.refitted(scales, biases, dtype)
        losses = (white_errors * white_errors).sum(1, keepdims=True) + refit.loss
        codes, scales, biases = _best_of(losses, codes, scales + refit.scale, biases + refit.bias)
        return [codes * scales + biases, codes, scales, biases]

    def microscaled(self, scheme: Scheme) -> list[mx.array]:
        """Return the values and elements of the best candidates, and their scales as bytes."""
        candidates = candidate_scales(mx.abs(self.targets).max(1, keepdims=True), scheme)
        scales = scale_values(candidates, scheme)

        def nearest(column: mx.array, *earlier: mx.array) -> mx.array:
            return nearest_elements(2 * _with_feedback(column, *earlier), scheme)

        white = self._whitened(self.targets)
        elements = self._codes(white, 1 / scales, nearest)
        errors = white - scales * self._whitened(elements)
        elements, best = _best_of((errors * errors).sum(1, keepdims=True), elements, candidates)
        return [elements * scale_values(best, scheme), elements, best]
