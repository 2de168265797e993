"""GPTQ on some rows of a matrix: rounding with error feedback, and then coordinate descent.

The loss of a row with errors e is e H eᵀ. Groups are rounded in turn, and each group's error shifts
the targets of the remaining groups. Arrays are [matrices, columns, rows], in each Hessian's
order, so that a column is contiguous, and all rows of all matrices are solved at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxq.methods.gptq.descent import Descent, downhill
from mlxq.methods.gptq.factoring import FactoredHessian, diagonal, take_rows
from mlxq.methods.gptq.scale_search import Candidates, GroupSearch, candidate_grids
from mlxq.runtime.streams import chunk_elements, even_runs, launched, paced
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.microscaled import from_elements
from mlxq.tensor.solvers.search import reciprocal

# A limit on the size of a group search's arrays. A search holds about eight of them, and a GPU
# runs several searches at once.
_MOST_SEARCH_VALUES = 1 << 24


class Effort(NamedTuple):
    """The grids to try for each group, and how many times the codes are then chosen again."""

    candidates: Candidates
    sweeps: int

    def most_rows(self, scheme: Scheme) -> int:
        """Return the largest number of rows whose search stays within `_MOST_SEARCH_VALUES`."""
        return _MOST_SEARCH_VALUES // (scheme.group_size * len(self.candidates))

    def matrices_at_once(self, scheme: Scheme, rows: int) -> int:
        """Return how many matrices or groups of this many rows to search together."""
        most_values = min(chunk_elements(), _MOST_SEARCH_VALUES)
        return max(1, most_values // (scheme.group_size * len(self.candidates) * rows))


# Takes a third of the normal effort's time. On a head, it loses about 2% more.
QUICK_EFFORT = Effort(candidate_grids(0.2, 1.6, 3), 0)
NORMAL_EFFORT = Effort(candidate_grids(0.0, 1.8, 4), 1)
# More effort would gain under 1%, for twice the time.
THOROUGH_EFFORT = Effort(candidate_grids(-0.3, 2.1, 8), 4)


def _round_with_feedback(
    weights: mx.array,
    pull: mx.array | None,
    factored: FactoredHessian,
    search: Callable[[GroupSearch], list[mx.array]],
    groups_at_once: int,
) -> list[mx.array]:
    """Round each group by `search`, and return the codes, the scales and any biases."""
    matrices, _, rows = weights.shape
    errors = mx.zeros((matrices, 0, rows))
    solved: list[list[mx.array]] = []
    for step, targets in zip(factored.steps, factored.targets(weights, pull), strict=True):
        if solved:
            targets = mx.addmm(targets, step.feedback.swapaxes(1, 2), errors)
        groups = targets.reshape(len(step.roots), -1, 1, rows)
        runs = even_runs(len(groups), math.ceil(len(groups) / groups_at_once))
        found = [paced(search(GroupSearch(groups[run], step.roots[run]))) for run in runs]
        values, *parts = (
            mx.concatenate(arrays).reshape(matrices, -1, rows)
            for arrays in zip(*found, strict=True)
        )
        errors = mx.concatenate([errors, weights[:, step.columns] - values], 1)
        solved.append(parts)
    return launched([mx.concatenate(arrays, 1) for arrays in zip(*solved, strict=True)])


def _in_order(rows: mx.array, order: mx.array) -> mx.array:
    """Turn the rows of `error_feedback` into float32 [matrices, columns, rows]."""
    columns = mx.contiguous(rows.astype(mx.float32).reshape(-1, order.size).T)
    return take_rows(mx.unflatten(columns, 0, order.shape), order)


def _as_stored(array: mx.array, order: mx.array) -> mx.array:
    """Undo `_in_order`, for an array of columns or of groups."""
    rows = take_rows(array, mx.argsort(order)).flatten(0, 1).T
    return mx.contiguous(rows).reshape(-1, order.shape[1])


def code_residuals(
    rows: mx.array, solved: QuantizedTensor, factored: FactoredHessian, first_row: int
) -> mx.array:
    """Return each weight's best position in steps from its code, with all other weights fixed.

    Args:
        rows, solved: Before and after `error_feedback` in an affine scheme.
    """
    assert solved.scales is not None
    order = factored.order
    weights, values = (_in_order(x, order) for x in (rows, solved.dequantize()))
    gradient = downhill(factored.hessian, weights - values, factored.pull(weights, first_row))
    changes = _as_stored(gradient / diagonal(factored.hessian)[..., None], order)
    inverse_scales = reciprocal(solved.scales.astype(mx.float32))[..., None]
    steps = mx.unflatten(changes, 1, (-1, solved.scheme.group_size)) * inverse_scales
    return steps.flatten(1).astype(mx.float16)


def error_feedback(
    rows: mx.array,
    scheme: Scheme,
    factored: FactoredHessian,
    first_row: int = 0,
    effort: Effort = NORMAL_EFFORT,
) -> QuantizedTensor:
    """Quantize some rows of each matrix of `factored`. Rows do not depend on each other.

    Args:
        rows: [rows * matrices, columns]: the first row of each matrix, then the second, and so on.
        first_row: The index of the first row in its matrix.
    """
    order = factored.order
    dtype = rows.dtype
    group_order = order[:, :: scheme.group_size]
    weights = launched(_in_order(rows, order))
    pull = factored.pull(weights, first_row)
    at_once = effort.matrices_at_once(scheme, weights.shape[-1])

    if not scheme.is_integer:
        elements, scales = _round_with_feedback(
            weights, pull, factored, lambda groups: groups.microscaled(scheme), at_once
        )
        return from_elements(_as_stored(elements, order), _as_stored(scales, group_order), scheme)

    rounded = _round_with_feedback(
        weights, pull, factored, lambda x: x.affine(scheme, dtype, effort.candidates), at_once
    )
    descent = Descent(weights, pull, factored.hessian, scheme, dtype, *rounded)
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
