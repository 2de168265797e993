"""Choosing a group's grid by running each candidate through the group's own error feedback.

A grid that is chosen beforehand loses its lucky fit once the feedback moves the weights. Arrays
are [columns, candidates, rows].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxq.solvers.curvature import in_turn
from mlxq.solvers.microscaled import candidate_scales, nearest_elements, scale_values
from mlxq.solvers.search import Grid, half_step_codes, reciprocal
from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.scheme import Scheme

# For each grid: (steps of the range left off it, steps by which it is shifted)
Candidates = Sequence[tuple[float, float]]
_BLOCK = 4


def candidate_grids(least_cut: float, most_cut: float, count: int) -> Candidates:
    """That many cuts, each at that many shifts."""
    cuts, shifts = np.linspace(least_cut, most_cut, count), (np.arange(count) + 0.5) / count - 0.5
    return list(product(cuts.tolist(), shifts.tolist()))


class Slopes(NamedTuple):
    """A change d = ds * codes + db of a group's values adds dᵀHd - 2 dᵀpull to its loss.

    These are codesᵀH codes, codesᵀH 1, 1ᵀH 1, codesᵀpull and 1ᵀpull.
    """

    cc: mx.array
    c1: mx.array
    ones: mx.array
    pull_c: mx.array
    pull_1: mx.array

    def refitted(self, scale: mx.array, bias: mx.array, dtype: mx.Dtype) -> tuple[Grid, mx.array]:
        """The best grid that `dtype` holds, by least squares, and the change of the loss."""
        new_scale = rounded_to(_best_scale(scale, *self), dtype)
        ds = new_scale - scale
        new_bias = rounded_to(bias + (self.pull_1 - ds * self.c1) / self.ones, dtype)
        change = _change_of_loss(ds, new_bias - bias, *self)
        better = change < 0
        grid = mx.where(better, new_scale, scale), mx.where(better, new_bias, bias)
        return grid, mx.where(better, change, 0.0)


@mx.compile
def _best_scale(scale: mx.array, *slopes: mx.array) -> mx.array:
    cc, c1, ones, pull_c, pull_1 = slopes
    spread = cc - c1 * c1 / ones
    return scale + mx.where(spread > 1e-4 * cc, (pull_c - c1 * pull_1 / ones) / spread, 0.0)


@mx.compile
def _change_of_loss(ds: mx.array, db: mx.array, *slopes: mx.array) -> mx.array:
    cc, c1, ones, pull_c, pull_1 = slopes
    return ds * (ds * cc + 2 * db * c1 - 2 * pull_c) + db * (db * ones - 2 * pull_1)


@mx.compile
def _nearest_codes(targets: mx.array, half_top: mx.array, *pushes: mx.array) -> mx.array:
    return half_step_codes(0.5 * _pushed(targets, *pushes), half_top)


@mx.compile
def _pushed(targets: mx.array, *pushes: mx.array) -> mx.array:
    """`pushes` has a link and then the codes, for each earlier column."""
    for link, codes in zip(pushes[::2], pushes[1::2], strict=True):
        targets = targets - link * codes
    return targets


def _fed_back(targets: mx.array, coupling: mx.array, nearest: Callable[..., mx.array]) -> mx.array:
    """codes[j] = nearest(targets[j] - coupling[:j, j] @ codes[:j]), in one kernel a column."""
    later, earlier = np.tril_indices(_BLOCK, -1)
    tops = np.arange(0, len(coupling), _BLOCK)[:, None]
    links = coupling[mx.array((tops + earlier).ravel()), mx.array((tops + later).ravel())]

    def settle(at: slice, moved: mx.array) -> list[mx.array]:
        # A block at a time: MLX makes a split into many parts with one operation for each.
        first = at.start // _BLOCK * len(later)
        own, codes = iter(mx.split(links[first : first + len(later)], len(later))), list[mx.array]()
        for column in mx.split(moved, _BLOCK):
            codes.append(nearest(column, *(x for code in codes for x in (next(own), code))))
        return codes

    return in_turn(targets.flatten(1), coupling, settle, _BLOCK).reshape(targets.shape)


def _times(matrix: mx.array, x: mx.array) -> mx.array:
    return (matrix @ x.flatten(1)).reshape(*matrix.shape[:-1], *x.shape[1:])


def _winners(losses: mx.array, *arrays: mx.array) -> list[mx.array]:
    rows = losses.shape[1]
    places = losses.argmin(0) * rows + mx.arange(rows)
    return [mx.take(array.flatten(-2), places, -1) for array in arrays]


@dataclass(frozen=True)
class Race:
    """One group, whose loss is |pivots * (sums - couplingᵀ @ values)|².

    `moved` [columns, rows] are its weights after the feedback of the earlier groups.
    """

    sums: mx.array
    moved: mx.array
    coupling: mx.array
    pivots: mx.array

    def affine(self, scheme: Scheme, dtype: mx.Dtype, candidates: Candidates) -> list[mx.array]:
        """The codes, scales and biases."""
        top, low, high = 2**scheme.bits - 1, self.moved.min(0), self.moved.max(0)
        cuts, shifts = mx.array(candidates).T[..., None]
        scales = rounded_to((high - low) / (top + cuts), dtype)
        biases = rounded_to((low + high) / 2 + scales * (shifts - top / 2), dtype)
        ones, half_top = self.coupling.sum(0)[:, None, None], mx.array(top / 2)
        targets = self.sums[:, None] - ones * biases
        codes = _fed_back(
            targets * reciprocal(scales),
            self.coupling,
            lambda x, *p: _nearest_codes(x, half_top, *p),
        )
        codes = mx.minimum(codes, top)  # Very far outside a grid, the quick clip can overshoot.
        pivots = self.pivots[:, None, None]
        bent, level = _times((self.coupling * self.pivots).T, codes), (pivots * ones).flatten()
        gaps = pivots * targets - scales * bent
        sums = (bent * bent).sum(0), _times(level, bent), level @ level
        slopes = Slopes(*sums, (bent * gaps).sum(0), _times(level, gaps))
        grid, change = slopes.refitted(scales, biases, dtype)
        return _winners((gaps * gaps).sum(0) + change, codes, *grid)

    def microscaled(self, scheme: Scheme) -> list[mx.array]:
        """The elements, and the scales as bytes."""
        candidates = candidate_scales(mx.abs(self.moved).max(0), scheme)
        scales, sums = scale_values(candidates, scheme), self.sums[:, None]
        elements = _fed_back(
            sums / scales, self.coupling, lambda *x: nearest_elements(_pushed(*x), scheme)
        )
        gaps = sums - scales * _times(self.coupling.T, elements)
        return _winners(_times(mx.square(self.pivots), gaps * gaps), elements, candidates)
