"""Rounding with error feedback (GPTQ), then refinement under the same Hessian.

The loss of a row with errors e is e H eᵀ. Columns are settled one after another, and each one's
error moves the targets of those still to come. Arrays are [columns, rows] in the curvature's order,
so that a column is contiguous and all rows are solved at once.
"""

from collections.abc import Callable

import mlx.core as mx

from mlxq.runtime.streams import evaluated
from mlxq.solvers.curvature import Curvature, in_turn
from mlxq.solvers.microscaled import from_elements, scale_values
from mlxq.solvers.racing import Race, Slopes
from mlxq.solvers.search import half_step_codes, nearest_codes, reciprocal
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

_SWEEPS = 1
_BLOCK = 16


def _raced(
    wanted: mx.array, scheme: Scheme, curvature: Curvature, run: Callable[[Race], list[mx.array]]
) -> list[mx.array]:
    """What `run` gives for each group in turn, stacked: the codes, and then the grid."""
    winners = []

    def settle(at: slice, moved: mx.array) -> mx.array:
        coupling = curvature.feedback[at, at]
        sums = mx.addmm(moved, mx.triu(coupling, 1).T, wanted[at])
        winners.append(evaluated(run(Race(sums, moved, coupling, curvature.pivots[at]))))
        codes, scales, *biases = winners[-1]
        values = codes * scales + biases[0] if biases else codes * scale_values(scales, scheme)
        return values - wanted[at]

    in_turn(wanted, curvature.feedback, settle, scheme.group_size)
    codes, *grid = map(mx.stack, zip(*winners, strict=True))
    return evaluated([codes.reshape(wanted.shape), *grid])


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
    """Rows of a matrix on an affine grid, which gets better and better."""

    def __init__(self, wanted: mx.array, scheme: Scheme, curvature: Curvature, dtype: mx.Dtype):
        self.wanted, self.curvature, self.dtype = wanted, curvature, dtype
        self.group, self.top = scheme.group_size, 2**scheme.bits - 1
        raced = _raced(wanted, scheme, curvature, lambda race: race.affine(scheme, dtype))
        self.codes, self.scales, self.biases = raced

    def _grouped(self, x: mx.array) -> mx.array:
        return x.reshape(len(self.scales), self.group, -1)

    def _values(self) -> mx.array:
        values = self._grouped(self.codes) * self.scales[:, None] + self.biases[:, None]
        return values.reshape(self.codes.shape)

    def descend(self) -> None:
        """Give each column in turn its best code, with all the others fixed."""
        hessian, coupling, values = self.curvature.hessian, self.curvature.descent, self._values()
        targets = values + hessian @ (self.wanted - values) / mx.diagonal(hessian)[:, None]
        half_top = mx.array(self.top / 2)

        def settle(at: slice, moved: mx.array) -> mx.array:
            grid = self.scales[at.start // self.group], self.biases[at.start // self.group]
            return _round_block(moved, values[at], *grid, coupling[at, at], half_top)

        moved = self._grouped(values + in_turn(targets, coupling, settle, _BLOCK))
        codes = nearest_codes(moved, self.scales[:, None], self.biases[:, None], self.top)
        self.codes = evaluated(codes.astype(mx.float32).reshape(values.shape))

    def refit(self) -> None:
        """Give each group in turn its best scale and bias, with all the codes fixed."""
        hessian, grids = self.curvature.hessian, []

        def settle(at: slice, pull: mx.array) -> mx.array:
            number, codes, own = at.start // self.group, self.codes[at], hessian[at, at]
            old, bent = (self.scales[number], self.biases[number]), own @ codes
            sums = (codes * bent).sum(0), bent.sum(0), own.sum(), (codes * pull).sum(0), pull.sum(0)
            grids.append(Slopes(*sums).refitted(*old, self.dtype)[0])
            return codes * (grids[-1][0] - old[0]) + (grids[-1][1] - old[1])

        in_turn(hessian @ (self.wanted - self._values()), hessian, settle, self.group)
        self.scales, self.biases = evaluated([mx.stack(x) for x in zip(*grids, strict=True)])


def error_feedback(
    weight: mx.array, scheme: Scheme, curvature: Curvature, first_row: int = 0
) -> QuantizedTensor:
    """Any rows of a matrix: they do not depend on each other."""
    order, group = curvature.order, scheme.group_size
    columns = mx.contiguous(weight.astype(mx.float32).T)[order]
    wanted = evaluated(curvature.aimed(columns, first_row))

    def restored(codes: mx.array, *grid: mx.array) -> list[mx.array]:
        pairs = [(codes, order), *((x, order[::group]) for x in grid)]
        return [mx.contiguous(x[mx.argsort(places)].T) for x, places in pairs]

    if not scheme.is_integer:
        raced = _raced(wanted, scheme, curvature, lambda race: race.microscaled(scheme))
        elements, scales = restored(*raced)
        return from_elements(elements, scales, scheme)
    rows = _Rows(wanted, scheme, curvature, weight.dtype)
    for _ in range(_SWEEPS):
        rows.refit()
        rows.descend()
    rows.refit()
    grid = (x.astype(weight.dtype) for x in (rows.scales, rows.biases))
    codes, scales, biases = restored(rows.codes.astype(mx.uint8), *grid)
    return QuantizedTensor.from_codes(codes, scales, biases, scheme)
