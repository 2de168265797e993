"""GPTQ on some rows of a matrix: rounding with error feedback, and then coordinate descent.

The loss of a row with errors e is e H eᵀ. Groups are rounded in turn, and each group's error shifts
the targets of the remaining groups. Arrays are [columns, rows], in the Hessian's order, so that a
column is contiguous and all rows are solved at once. Scales and biases are [groups, rows].
"""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxq.methods.gptq.factoring import FactoredHessian
from mlxq.methods.gptq.scale_search import Candidates, GridFit, GroupSearch, candidate_grids
from mlxq.methods.gptq.sweep import sweep
from mlxq.runtime.streams import launched, product
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.microscaled import from_elements, scale_values
from mlxq.tensor.solvers.search import half_step_codes, reciprocal

# Few codes change in a descent, so a few rounds settle a whole group.
_ROUNDS = 5
# A limit on the size of a group search's arrays [columns, candidates, rows]. A search holds about
# eight of them, and a GPU runs several searches at once.
_MOST_SEARCH_VALUES = 1 << 24


class Effort(NamedTuple):
    """The grids to try for each group, and how many times the codes are then chosen again."""

    candidates: Candidates
    sweeps: int

    def most_rows(self, scheme: Scheme) -> int:
        """Return the largest number of rows whose search stays within `_MOST_SEARCH_VALUES`."""
        return _MOST_SEARCH_VALUES // (scheme.group_size * len(self.candidates))


# Takes a third of the normal effort's time. On a head, it loses about 2% more.
QUICK_EFFORT = Effort(candidate_grids(0.2, 1.6, 3), 0)
NORMAL_EFFORT = Effort(candidate_grids(0.0, 1.8, 4), 1)
# More effort would gain under 1%, for twice the time.
THOROUGH_EFFORT = Effort(candidate_grids(-0.3, 2.1, 8), 4)


def _round_with_feedback(
    targets: mx.array,
    scheme: Scheme,
    factored: FactoredHessian,
    search: Callable[[GroupSearch], list[mx.array]],
) -> list[mx.array]:
    """Round each group by `search`, and return the codes, the scales and any biases."""
    groups = []

    def round_group(columns: slice, moved: mx.array) -> list[mx.array]:
        coupling = factored.feedback[columns, columns]
        sums = mx.addmm(moved, mx.triu(coupling, 1).T, targets[columns])
        group = GroupSearch(sums, moved, coupling, factored.pivots[columns])
        groups.append(launched(search(group)))
        codes, scales, *biases = groups[-1]
        values = codes * scales + biases[0] if biases else codes * scale_values(scales, scheme)
        return [values - targets[columns]]

    sweep(targets, factored.feedback, round_group, scheme.group_size)
    codes, *grids = (mx.stack(parts) for parts in zip(*groups, strict=True))
    return launched([codes.reshape(targets.shape), *grids])


@mx.compile
def _best_change(
    gradient: mx.array, slopes: mx.array, codes: mx.array, scales: mx.array, half_top: mx.array
) -> mx.array:
    """Return the change that moves each value to its best code, with all other values fixed."""
    return (half_step_codes(0.5 * codes + gradient * slopes, half_top) - codes) * scales


class _Descent:
    """Coordinate descent for rows in an affine scheme, alternating between grids and codes."""

    def __init__(
        self,
        targets: mx.array,
        start: list[mx.array],
        scheme: Scheme,
        hessian: mx.array,
        dtype: mx.Dtype,
    ) -> None:
        self.codes, self.scales, self.biases = start
        self._targets = targets
        self._hessian = hessian
        self._dtype = dtype
        self._group_size = scheme.group_size
        self._top = 2**scheme.bits - 1

    def _grouped(self, x: mx.array) -> mx.array:
        return x.reshape(len(self.scales), self._group_size, -1)

    def _gradient(self) -> mx.array:
        """Return H (targets - values): half the gradient of the loss, pointing downhill."""
        values = self._grouped(self.codes) * self.scales[:, None] + self.biases[:, None]
        return product(self._hessian, self._targets - values.reshape(self.codes.shape))

    def choose_codes(self) -> None:
        """Give each column in turn its best code, with all the others fixed."""
        half_top = mx.array(self._top / 2)
        half_inverse_diagonal = 0.5 / mx.diagonal(self._hessian)[:, None]
        inverse_scales = reciprocal(self.scales)

        def improve_group(columns: slice, gradient: mx.array) -> list[mx.array]:
            group = columns.start // self._group_size
            block = self._hessian[columns, columns]
            slopes = half_inverse_diagonal[columns] * inverse_scales[group]
            grid = slopes, self.codes[columns], self.scales[group], half_top
            change = _best_change(gradient, *grid)
            earlier = mx.tril(block, -1)
            for _ in range(_ROUNDS - 1):  # Each round makes at least one more column final.
                change = _best_change(mx.addmm(gradient, earlier, change, alpha=-1.0), *grid)
            gains = (change * mx.addmm(gradient, block, change, alpha=-0.5)).sum(0)
            return [change * (gains > 0)]

        changes = sweep(self._gradient(), self._hessian, improve_group, self._group_size)
        steps = (self._grouped(changes) * inverse_scales[:, None]).round().flatten(0, 1)
        self.codes = launched(mx.clip(self.codes + steps, 0, self._top))

    def refit_grids(self) -> None:
        """Give each group in turn its best scale and bias, with all the codes fixed."""
        scales = []
        biases = []

        def refit_group(columns: slice, gradient: mx.array) -> list[mx.array]:
            group = columns.start // self._group_size
            codes = self.codes[columns]
            block = self._hessian[columns, columns]
            weighted = block @ codes
            fit = GridFit(
                codes_codes=(codes * weighted).sum(0),
                codes_ones=weighted.sum(0),
                ones_ones=block.sum(),
                codes_gradient=(codes * gradient).sum(0),
                ones_gradient=gradient.sum(0),
            )
            old_scale = self.scales[group]
            old_bias = self.biases[group]
            (scale, bias), _ = fit.refitted(old_scale, old_bias, self._dtype)
            scales.append(scale)
            biases.append(bias)
            return [codes * (scale - old_scale) + (bias - old_bias)]

        sweep(self._gradient(), self._hessian, refit_group, self._group_size)
        self.scales, self.biases = launched([mx.stack(scales), mx.stack(biases)])


def _as_stored(array: mx.array, order: mx.array) -> mx.array:
    """Turn [columns or groups, rows] in the Hessian's order into the layout of a checkpoint."""
    return mx.contiguous(array[mx.argsort(order)].T)


def code_residuals(
    weight: mx.array, solved: QuantizedTensor, factored: FactoredHessian, first_row: int
) -> mx.array:
    """Return each weight's best position in steps from its code, with all other weights fixed.

    Args:
        weight, solved: [rows, columns], before and after `error_feedback` in an affine scheme.
    """
    assert solved.scales is not None
    order = factored.order
    columns, values = (
        mx.contiguous(x.astype(mx.float32).T)[order] for x in (weight, solved.dequantize())
    )
    gradient = product(factored.hessian, factored.corrected(columns, first_row) - values)
    changes = _as_stored(gradient / mx.diagonal(factored.hessian)[:, None], order)
    inverse_scales = reciprocal(solved.scales.astype(mx.float32))[..., None]
    steps = mx.unflatten(changes, 1, (-1, solved.scheme.group_size)) * inverse_scales
    return steps.flatten(1).astype(mx.float16)


def error_feedback(
    weight: mx.array,
    scheme: Scheme,
    factored: FactoredHessian,
    first_row: int = 0,
    effort: Effort = NORMAL_EFFORT,
) -> QuantizedTensor:
    """Quantize some rows [rows, columns] of a matrix. Rows do not depend on each other.

    Args:
        first_row: The index of the first row in the matrix that `factored` was made for.
    """
    order = factored.order
    dtype = weight.dtype
    group_order = order[:: scheme.group_size]
    columns = mx.contiguous(weight.astype(mx.float32).T)[order]
    targets = launched(factored.corrected(columns, first_row))

    if not scheme.is_integer:
        elements, scales = _round_with_feedback(
            targets, scheme, factored, lambda group: group.microscaled(scheme)
        )
        return from_elements(_as_stored(elements, order), _as_stored(scales, group_order), scheme)

    rounded = _round_with_feedback(
        targets, scheme, factored, lambda group: group.affine(scheme, dtype, effort.candidates)
    )
    descent = _Descent(targets, rounded, scheme, factored.hessian, dtype)
    del rounded
    if effort.sweeps:
        descent.refit_grids()
    for _ in range(effort.sweeps):
        descent.choose_codes()
        descent.refit_grids()
    return QuantizedTensor.from_codes(
        _as_stored(descent.codes.astype(mx.uint8), order),
        _as_stored(descent.scales.astype(dtype), group_order),
        _as_stored(descent.biases.astype(dtype), group_order),
        scheme,
    )
