"""Rounding with error feedback (GPTQ), then refinement under the same Hessian.

The loss of a row with errors e is e H eᵀ. Columns are settled one after another, and each one's
error moves the targets of those still to come. Arrays are [columns, rows] in the curvature's order,
so that a column is contiguous and all rows are solved at once.
"""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxq.runtime.streams import launched, product
from mlxq.solvers.curvature import Curvature, in_turn
from mlxq.solvers.microscaled import from_elements, scale_values
from mlxq.solvers.racing import Candidates, Race, Slopes, candidate_grids
from mlxq.solvers.search import half_step_codes, reciprocal
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# Few codes change in a descent, so a few rounds settle a whole group.
_ROUNDS = 5


class Effort(NamedTuple):
    """The grids that race for each group, and how often the codes are then chosen again."""

    candidates: Candidates
    sweeps: int


USUAL_EFFORT = Effort(candidate_grids(0.0, 1.8, 4), 1)
# More of either gains under 1% for twice the time.
GREAT_EFFORT = Effort(candidate_grids(-0.3, 2.1, 8), 4)


def _raced(
    wanted: mx.array, scheme: Scheme, curvature: Curvature, run: Callable[[Race], list[mx.array]]
) -> list[mx.array]:
    """What `run` gives for each group in turn, stacked: the codes, and then the grid."""
    winners = []

    def settle(at: slice, moved: mx.array) -> list[mx.array]:
        coupling = curvature.feedback[at, at]
        sums = mx.addmm(moved, mx.triu(coupling, 1).T, wanted[at])
        winners.append(launched(run(Race(sums, moved, coupling, curvature.pivots[at]))))
        codes, scales, *biases = winners[-1]
        values = codes * scales + biases[0] if biases else codes * scale_values(scales, scheme)
        return [values - wanted[at]]

    in_turn(wanted, curvature.feedback, settle, scheme.group_size)
    codes, *grid = map(mx.stack, zip(*winners, strict=True))
    return launched([codes.reshape(wanted.shape), *grid])


@mx.compile
def _change(
    pull: mx.array, slopes: mx.array, codes: mx.array, scales: mx.array, half_top: mx.array
) -> mx.array:
    return (half_step_codes(0.5 * codes + pull * slopes, half_top) - codes) * scales


class _Rows:
    """Rows of a matrix on an affine grid, which gets better and better."""

    def __init__(
        self,
        wanted: mx.array,
        scheme: Scheme,
        curvature: Curvature,
        dtype: mx.Dtype,
        candidates: Candidates,
    ) -> None:
        self.wanted, self.curvature, self.dtype = wanted, curvature, dtype
        self.group, self.top = scheme.group_size, 2**scheme.bits - 1
        raced = _raced(
            wanted, scheme, curvature, lambda race: race.affine(scheme, dtype, candidates)
        )
        self.codes, self.scales, self.biases = raced

    def _grouped(self, x: mx.array) -> mx.array:
        return x.reshape(len(self.scales), self.group, -1)

    def _pull(self) -> mx.array:
        values = self._grouped(self.codes) * self.scales[:, None] + self.biases[:, None]
        return product(self.curvature.hessian, self.wanted - values.reshape(self.codes.shape))

    def descend(self) -> None:
        """Give each column in turn its best code, with all the others fixed."""
        hessian, half_top = self.curvature.hessian, mx.array(self.top / 2)
        halves, inverses = 0.5 / mx.diagonal(hessian)[:, None], reciprocal(self.scales)

        def settle(at: slice, pull: mx.array) -> list[mx.array]:
            number, own = at.start // self.group, hessian[at, at]
            grid = halves[at] * inverses[number], self.codes[at], self.scales[number], half_top
            change, earlier = _change(pull, *grid), mx.tril(own, -1)
            for _ in range(_ROUNDS - 1):  # Each leaves at least one more column final.
                change = _change(mx.addmm(pull, earlier, change, alpha=-1.0), *grid)
            gains = (change * mx.addmm(pull, own, change, alpha=-0.5)).sum(0)
            return [change * (gains > 0)]

        steps = (
            self._grouped(in_turn(self._pull(), hessian, settle, self.group)) * inverses[:, None]
        )
        self.codes = launched(mx.clip(self.codes + steps.round().flatten(0, 1), 0, self.top))

    def refit(self) -> None:
        """Give each group in turn its best scale and bias, with all the codes fixed."""
        hessian, grids = self.curvature.hessian, []

        def settle(at: slice, pull: mx.array) -> list[mx.array]:
            number, codes, own = at.start // self.group, self.codes[at], hessian[at, at]
            old, bent = (self.scales[number], self.biases[number]), own @ codes
            sums = (codes * bent).sum(0), bent.sum(0), own.sum(), (codes * pull).sum(0), pull.sum(0)
            grids.append(Slopes(*sums).refitted(*old, self.dtype)[0])
            return [codes * (grids[-1][0] - old[0]) + (grids[-1][1] - old[1])]

        in_turn(self._pull(), hessian, settle, self.group)
        self.scales, self.biases = launched([mx.stack(x) for x in zip(*grids, strict=True)])


def error_feedback(
    weight: mx.array,
    scheme: Scheme,
    curvature: Curvature,
    first_row: int = 0,
    effort: Effort = USUAL_EFFORT,
) -> QuantizedTensor:
    """Any rows of a matrix: they do not depend on each other."""
    order, group = curvature.order, scheme.group_size
    columns = mx.contiguous(weight.astype(mx.float32).T)[order]
    wanted = launched(curvature.aimed(columns, first_row))

    def restored(codes: mx.array, *grid: mx.array) -> list[mx.array]:
        pairs = [(codes, order), *((x, order[::group]) for x in grid)]
        return [mx.contiguous(x[mx.argsort(places)].T) for x, places in pairs]

    if not scheme.is_integer:
        raced = _raced(wanted, scheme, curvature, lambda race: race.microscaled(scheme))
        elements, scales = restored(*raced)
        return from_elements(elements, scales, scheme)
    rows = _Rows(wanted, scheme, curvature, weight.dtype, effort.candidates)
    for _ in range(effort.sweeps):
        rows.refit()
        rows.descend()
    rows.refit()
    grid = (x.astype(weight.dtype) for x in (rows.scales, rows.biases))
    codes, scales, biases = restored(rows.codes.astype(mx.uint8), *grid)
    return QuantizedTensor.from_codes(codes, scales, biases, scheme)
