"""GPTQ on one layer, from its waiting calls to its codes, on all ranks and cores."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import mlx.core as mx
import numpy as np

from mlxq.methods.gptq.collecting import ONE_MATRIX, hessians_of, runs_of_matrices
from mlxq.methods.gptq.error_feedback import NORMAL_EFFORT, Effort, code_residuals, error_feedback
from mlxq.methods.gptq.factoring import FactoredHessian, OrderedHessian
from mlxq.methods.gptq.hessian_files import HessianFiles
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.model import Schedule
from mlxq.runtime import QuantizationError
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import (
    chunk_elements,
    evaluated,
    even_runs,
    paced,
    parallel_map,
    stream_count,
)
from mlxq.tensor.checks import is_finite
from mlxq.tensor.lazy import LazyTensor, RowReader
from mlxq.tensor.observers.hessian import LOOKUP_DAMPING, Hessian
from mlxq.tensor.quantized import QuantizedTensor, join_rows, with_parts
from mlxq.tensor.scheme import Scheme

# With fewer rows, a core spends more time in Python, holding the GIL, than on arithmetic.
_LEAST_ROWS = 256


def _joined_reader(
    weights: Sequence[LazyTensor], readers: Sequence[RowReader], run: slice | None
) -> RowReader:
    """Return a reader of the weights stacked vertically, in the layout of `error_feedback`."""
    heights = [weight.shape[-2] for weight in weights]
    if run:
        parts = [
            mx.unflatten(read(run.start * height, run.stop * height), 0, (-1, height))
            for read, height in zip(readers, heights, strict=True)
        ]
        matrices = paced(mx.contiguous(mx.concatenate(parts, 1).swapaxes(0, 1)))
        return lambda start, stop: matrices[start:stop].flatten(0, 1)
    tops = list(accumulate(heights, initial=0))

    def read(start: int, stop: int) -> mx.array:
        parts = []
        for reader, height, top in zip(readers, heights, tops, strict=False):
            first = max(start - top, 0)
            last = min(stop - top, height)
            if first < last:
                parts.append(reader(first, last))
        return mx.concatenate(parts)

    return read


def _cut(array: mx.array, height: int, rows: slice) -> mx.array:
    """Take these rows from the layout of `error_feedback`, one matrix after another."""
    return mx.unflatten(array, 0, (height, -1))[rows].swapaxes(0, 1).flatten(0, 1)


def _cut_rows(solved: Sequence[QuantizedTensor], height: int, rows: slice) -> QuantizedTensor:
    width = solved[0].shape[-1]
    counts = [x.shape[0] // height * (rows.stop - rows.start) for x in solved]
    cut = partial(_cut, height=height, rows=rows)
    parts = [with_parts(x, (count, width), cut) for x, count in zip(solved, counts, strict=True)]
    return join_rows(parts, (sum(counts), width))


class LayerSolver:
    """Solves layers one after another. It keeps a factored Hessian until the input changes.

    Args:
        damping: The `by_noise` of `Hessian.damped`.

    Attributes:
        starved: For each stack of experts: which of them saw fewer tokens than they have columns.
    """

    def __init__(
        self, files: HessianFiles, ranks: Ranks, schedule: Schedule, effort: Effort, damping: float
    ) -> None:
        self._files = files
        self._ranks = ranks
        self._schedule = schedule
        self._effort = effort
        self._damping = damping
        self.starved: dict[str, list[bool]] = defaultdict(list)
        self._kept: FactoredHessian | None = None
        self._kept_path = ""
        self._kept_group_size = 0
        self._residuals: dict[str, mx.array] | None = None

    def keep_residuals(self) -> dict[str, mx.array]:
        """Return a dict that collects the `code_residuals` of the affine layers solved next."""
        self._residuals = {}
        return self._residuals

    def _summed(self, array: mx.array | None) -> mx.array | None:
        """Sum an array that only some ranks may have."""
        shapes = self._ranks.gather(None if array is None else array.shape)
        shape = next(filter(None, shapes), None)
        if shape is None:
            return None
        return self._ranks.total(mx.zeros(shape) if array is None else array)

    def _of_all_ranks(self, hessian: Hessian, path: str) -> Hessian:
        counts = self._ranks.gather(np.asarray(hessian.count).tolist())
        hessian.count = np.sum(counts, 0).tolist() if np.ndim(counts) == 1 else np.sum(counts, 0)
        hessian.strips = [self._ranks.total(strip) for strip in hessian.strips]
        hessian.drift = self._summed(hessian.drift)
        hessian.shortfall = self._summed(hessian.shortfall)
        if not is_finite(mx.concatenate([array.mean(-1).flatten() for array in hessian.arrays])):
            raise QuantizationError(f"the calibration gives {path} inputs that are not finite")
        return hessian

    def _factored_hessians(
        self,
        path: str,
        calls: Sequence[LayerCall],
        float_calls: Sequence[LayerCall | None],
        weight: LazyTensor,
        runs: Sequence[slice] | None,
        group_size: int,
    ) -> Iterator[FactoredHessian]:
        """Yield the factored Hessian of the matrix, or those of each run of a stack."""
        siblings = self._schedule.siblings[path]
        is_stack = runs is not None
        shareable = not is_stack and path not in self._files
        is_same = (
            bool(calls) and group_size == self._kept_group_size and self._kept_path in siblings
        )
        if all(self._ranks.gather(shareable and is_same)) and self._kept:
            yield self._kept
            return
        self._kept = None
        self._kept_path = path
        self._kept_group_size = group_size

        prior = None
        if is_stack:
            [prior] = hessians_of(calls, (), weight.width)
            prior = self._of_all_ranks(prior, path)
        # For a wide matrix with an input of its own, store the drift as its outputs' shortfall.
        values = None
        if calls and siblings == [path] and not is_stack and weight.rows <= weight.width:
            values = evaluated(weight.read().astype(mx.float32))
        hessians = hessians_of(
            calls, float_calls, weight.width, runs, values, self._schedule.routes
        )
        evenly = LOOKUP_DAMPING if any(call.is_lookup for call in calls) else 0

        # In an 8B model a Hessian takes 0.8 GB, so free each form before making the next.
        del values
        for run in runs or ONE_MATRIX:
            hessian = self._of_all_ranks(self._files.add_to(next(hessians), path, run), path)
            if not is_stack:
                del hessians
            if any(call.is_routed for call in calls):
                self.starved[path] += (np.ravel(hessian.count) < weight.width).tolist()
            damped = paced(hessian.damped(prior, evenly, self._damping))
            del hessian
            ordered = OrderedHessian.of(*damped, group_size)
            del damped
            factored = FactoredHessian.of(ordered)
            del ordered
            if shareable and factored.shortfall is None:
                self._kept = factored
            yield factored

    def _rows_at_once(self, rows: int, width: int, scheme: Scheme) -> int:
        """Choose long runs, because a column costs a few operations for any number of rows."""
        relative_effort = len(self._effort.candidates) / len(NORMAL_EFFORT.candidates)
        most = max(512, int(4 * chunk_elements() / (width * relative_effort)))
        most = min(most, self._effort.most_rows(scheme))
        runs = stream_count() * math.ceil(rows / (most * stream_count()))
        return max(math.ceil(rows / runs), _LEAST_ROWS)

    def _solve_matrices(
        self, read: RowReader, height: int, scheme: Scheme, factored: FactoredHessian
    ) -> QuantizedTensor:
        """Solve a share of the rows on each rank's cores, and give every rank all of them."""
        count, width = factored.order.shape
        ranks = self._ranks if height >= self._ranks.size else ALONE
        first = height * ranks.rank // ranks.size
        last = height * (ranks.rank + 1) // ranks.size
        step = self._rows_at_once(last - first, width, scheme)

        def solve(start: int) -> QuantizedTensor:
            rows = read(start, min(start + step, last))
            return error_feedback(rows, scheme, factored, start, self._effort)._evaluated()

        runs = list(parallel_map(solve, range(first, last, step)))
        share = join_rows(runs, ((last - first) * count, width))
        return with_parts(share, (height * count, width), ranks.gather_rows)

    def _residuals_of(
        self, read: RowReader, solved: QuantizedTensor, factored: FactoredHessian
    ) -> mx.array:
        count, width = factored.order.shape
        height = solved.shape[0] // count

        def residuals(run: slice) -> mx.array:
            first, last = run.start * count, run.stop * count
            rows = with_parts(solved, (last - first, width), lambda x: x[first:last])
            return evaluated(code_residuals(read(run.start, run.stop), rows, factored, run.start))

        solved._evaluated()
        step = self._rows_at_once(height, width, solved.scheme)
        runs = even_runs(height, math.ceil(height / step))
        return mx.concatenate(list(parallel_map(residuals, runs)))

    def solve(
        self,
        path: str,
        weights: Mapping[str, LazyTensor],
        scheme: Scheme,
        calls: Sequence[LayerCall],
        float_calls: Sequence[LayerCall | None],
    ) -> dict[str, QuantizedTensor]:
        """Solve layers that share an input as one tall matrix, and return each layer's rows.

        Args:
            path: The layer among `weights` at which the calls wait.
            float_calls: For each call, the float model's call for the same batch.
        """
        tensors = list(weights.values())
        readers = [tensor.open() for tensor in tensors]
        tops = list(accumulate((tensor.shape[-2] for tensor in tensors), initial=0))
        height = tops[-1]
        weight = weights[path]
        runs = runs_of_matrices(weight, self._effort.matrices_at_once(scheme, height))
        hessians = self._factored_hessians(
            path, calls, float_calls, weight, runs, scheme.group_size
        )
        solved = []
        residuals = []
        for run, factored in zip(runs or ONE_MATRIX, hessians, strict=True):
            read = _joined_reader(tensors, readers, run)
            solved.append(self._solve_matrices(read, height, scheme, factored))
            if self._residuals is not None and scheme.is_integer:
                residuals.append(self._residuals_of(read, solved[-1], factored))
        spans = {name: slice(*span) for name, span in zip(weights, pairwise(tops), strict=True)}
        if self._residuals is not None and residuals:
            for name, rows in spans.items():
                own = [_cut(array, height, rows) for array in residuals]
                self._residuals[name] = evaluated(mx.concatenate(own))
        return {name: _cut_rows(solved, height, rows) for name, rows in spans.items()}
