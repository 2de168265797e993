"""Rounding with error feedback (GPTQ), then refinement under the same Hessian.

The loss of a row with errors e is e H eᵀ. Columns are settled one after another, and each one's
error moves the targets of those still to come. Arrays are [columns, rows] throughout, so that a
column is contiguous and all rows are solved at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxq.runtime.linalg import upper_cholesky, upper_inverse
from mlxq.runtime.streams import evaluated
from mlxq.solvers.search import THOROUGH, half_step_codes, nearest_codes, reciprocal, search_grid
from mlxq.tensor.checks import is_finite
from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# How much of the earlier layers' error a layer tries to undo. All of it would fit noise.
_AIM = 0.5
_SWEEPS = 2
_BLOCK = 16


@dataclass(frozen=True)
class Curvature:
    """What the solver needs of a Hessian. One serves every layer that has the same input.

    Attributes:
        order: The columns, largest input first. The next two are in this order.
        feedback: How far a unit of error in column i moves the target of a later column j.
        descent: The same, where all the columns but j keep their values.
        stiffness: What a column's error still costs after the later columns have made up for it.
        aim: W + W @ aim gives the float model's outputs from the quantized model's inputs.
    """

    hessian: mx.array
    order: mx.array
    feedback: mx.array
    descent: mx.array
    stiffness: mx.array
    aim: mx.array | None

    @classmethod
    def of(cls, hessian: mx.array, drift: mx.array | None = None) -> "Curvature":
        order = mx.argsort(-mx.diagonal(hessian))
        # Whole rows are gathered fastest, and the matrix is symmetric.
        ordered = evaluated(mx.contiguous(hessian[order].T)[order])
        factor = upper_cholesky(ordered)
        if not (is_finite(factor) and mx.diagonal(factor).min() > 0):
            # Rounding has eaten the damping. With a diagonal, this is the weighted search.
            return cls.of(mx.diag(mx.diagonal(hessian) + 1e-3))
        pivots, back, aim = mx.diagonal(factor), mx.argsort(order), None
        if drift is not None:
            inverse = mx.take(upper_inverse(factor), back, 1)
            aim = (_AIM * drift @ inverse.T) @ inverse
        couplings = (factor / pivots, ordered / mx.diagonal(ordered))
        return cls(*evaluated((hessian, order, *couplings, mx.square(pivots)[back], aim)))


def _in_turn(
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
    first = _in_turn(targets[:half], coupling, settle, block, start)
    links = coupling[start : start + half, start + half : start + count]
    rest = mx.addmm(targets[half:], links.T, first, alpha=-1.0)
    changes = mx.concatenate([first, _in_turn(rest, coupling, settle, block, start + half)])
    return evaluated(changes) if count >= 256 else changes


@mx.compile
def _round_block(
    targets: mx.array,
    base: mx.array,
    scales: mx.array,
    biases: mx.array,
    coupling: mx.array,
    half_top: mx.array,
) -> mx.array:
    """Every round recomputes the whole block, and leaves one more column final.

    That is more arithmetic than going column by column, but a seventh of the operations.
    """
    slopes, earlier = 0.5 * reciprocal(scales), mx.tril(coupling.T, -1)
    offsets, pushed = biases - base, mx.zeros_like(base)
    targets = targets - biases
    for rounds_left in reversed(range(len(base))):
        changes = half_step_codes((targets - pushed) * slopes, half_top) * scales + offsets
        if rounds_left:
            pushed = earlier @ changes
    return changes


class _Rows:
    """Rows of a matrix on their way to a grid."""

    def __init__(self, weight: mx.array, scheme: Scheme, curvature: Curvature) -> None:
        self.curvature, self.dtype = curvature, weight.dtype
        self.group, self.top = scheme.group_size, 2**scheme.bits - 1
        wanted = weight.astype(mx.float32)
        if curvature.aim is not None:
            wanted = mx.addmm(wanted, wanted, curvature.aim)
        grid = search_grid(wanted.astype(self.dtype), scheme, curvature.stiffness, THOROUGH)
        columns = [mx.contiguous(x.T) for x in (*grid, wanted)]
        self.scales, self.biases, self.wanted = evaluated(columns)
        self._round(self.wanted, self.wanted, curvature.feedback)

    def _round(self, targets: mx.array, base: mx.array, coupling: mx.array) -> None:
        """Choose every code in `order`. A column passes on its distance from `base`."""
        order = self.curvature.order
        base, half_top = base[order], mx.array(self.top / 2)
        scales, biases = self.scales[order // self.group], self.biases[order // self.group]

        def settle(at: slice, moved: mx.array) -> mx.array:
            return _round_block(moved, base[at], scales[at], biases[at], coupling[at, at], half_top)

        values = base + _in_turn(targets[order], coupling, settle, _BLOCK)
        codes = nearest_codes(values, scales, biases, self.top)[mx.argsort(order)]
        self.codes = evaluated(codes)

    def _values(self) -> mx.array:
        codes = self.codes.reshape(len(self.scales), self.group, -1)
        return (codes * self.scales[:, None] + self.biases[:, None]).reshape(self.codes.shape)

    def descend(self) -> None:
        """Give each column in turn its best code, with all the others fixed."""
        hessian, values = self.curvature.hessian, self._values()
        steps = hessian @ (self.wanted - values) / mx.diagonal(hessian)[:, None]
        self._round(values + steps, values, self.curvature.descent)

    def refit(self) -> None:
        """Give each group in turn its best scale and bias, with all the codes fixed."""
        hessian, grids = self.curvature.hessian, []

        def settle(at: slice, pull: mx.array) -> mx.array:
            number, codes = at.start // self.group, self.codes[at].astype(mx.float32)
            old = (self.scales[number], self.biases[number])
            grids.append(_refit_group(codes, pull, hessian[at, at], *old, self.dtype))
            return codes * (grids[-1][0] - old[0]) + (grids[-1][1] - old[1])

        _in_turn(hessian @ (self.wanted - self._values()), hessian, settle, self.group)
        self.scales, self.biases = evaluated([mx.stack(x) for x in zip(*grids, strict=True)])


def _refit_group(
    codes: mx.array,
    pull: mx.array,
    hessian: mx.array,
    scale: mx.array,
    bias: mx.array,
    dtype: mx.Dtype,
) -> tuple[mx.array, mx.array]:
    """Least squares in two unknowns. A change d of the values adds dᵀHd - 2 dᵀpull to the loss."""
    bent = hessian @ codes
    cc, c1, ones = (codes * bent).sum(0), bent.sum(0), hessian.sum()
    pull_c, pull_1 = (codes * pull).sum(0), pull.sum(0)
    spread = cc - c1 * c1 / ones
    step = mx.where(spread > 1e-4 * cc, (pull_c - c1 * pull_1 / ones) / spread, 0.0)
    new_scale = rounded_to(scale + step, dtype)
    ds = new_scale - scale
    new_bias = rounded_to(bias + (pull_1 - ds * c1) / ones, dtype)
    db = new_bias - bias
    better = ds * (ds * cc + 2 * db * c1 - 2 * pull_c) + db * (db * ones - 2 * pull_1) < 0
    return mx.where(better, new_scale, scale), mx.where(better, new_bias, bias)


def error_feedback(weight: mx.array, scheme: Scheme, curvature: Curvature) -> QuantizedTensor:
    """Any rows of a matrix: they do not depend on each other."""
    rows = _Rows(weight, scheme, curvature)
    for _ in range(_SWEEPS):
        rows.refit()
        rows.descend()
    rows.refit()
    scales, biases = (mx.contiguous(x.T).astype(weight.dtype) for x in (rows.scales, rows.biases))
    return QuantizedTensor.from_codes(mx.contiguous(rows.codes.T), scales, biases, scheme)
