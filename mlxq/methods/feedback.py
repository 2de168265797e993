"""Layers' codes by error feedback, from the calls that wait at them, on all ranks and cores."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, starmap

import mlx.core as mx

from mlxq.engine.model import Schedule
from mlxq.engine.taps import Call
from mlxq.methods.hessians import Spool, hessians_of
from mlxq.observers.moments import Hessian
from mlxq.runtime import QuantizationError
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import chunk_elements, evaluated, paced, parallel_map, stream_count
from mlxq.solvers.curvature import Curvature, Moments
from mlxq.solvers.gptq import USUAL_EFFORT, Effort, error_feedback
from mlxq.tensor.checks import is_finite
from mlxq.tensor.lazy import LazyTensor, RowReader
from mlxq.tensor.quantized import QuantizedTensor, join_rows, with_parts
from mlxq.tensor.scheme import Scheme

# With fewer, a core spends longer in Python, which one runs at a time, than on the arithmetic.
_LEAST_ROWS = 256


def _reader(weights: Sequence[LazyTensor], readers: Sequence[RowReader], matrix: int) -> RowReader:
    """Of one matrix of each weight, one below the other."""
    heights = [weight.shape[-2] for weight in weights]

    def read(start: int, stop: int) -> mx.array:
        parts = []
        for own, height, top in zip(readers, heights, accumulate([0, *heights]), strict=False):
            if (first := max(start - top, 0)) < (last := min(stop - top, height)):
                parts.append(own(matrix * height + first, matrix * height + last))
        return mx.concatenate(parts)

    return read


class LayerSolver:
    """The curvature stays until a layer comes that has another input."""

    def __init__(self, spool: Spool, ranks: Ranks, schedule: Schedule, effort: Effort) -> None:
        self._spool, self._ranks, self._schedule, self._effort = spool, ranks, schedule, effort
        self._path, self._group = "", 0
        self._curvature: Curvature | None = None

    def _pooled(self, hessian: Hessian, path: str) -> Hessian:
        ranks = self._ranks
        hessian.count = sum(ranks.gather(hessian.count))
        hessian.strips = [*map(ranks.total, hessian.strips)]
        for name in ("drift", "shortfall"):
            own = getattr(hessian, name)
            if shape := next(filter(None, ranks.gather(getattr(own, "shape", None))), None):
                setattr(hessian, name, ranks.total(mx.zeros(shape) if own is None else own))
        if not is_finite(mx.concatenate([x.mean(1) for x in hessian.arrays])):
            raise QuantizationError(f"the calibration gives {path} inputs that are not finite")
        return hessian

    def _of_all_experts(self, path: str, calls: Sequence[Call], weight: LazyTensor) -> Hessian:
        [hessian] = hessians_of(calls, (), weight.shape[1:])
        return self._pooled(hessian, path)

    def _curvatures(
        self,
        path: str,
        calls: Sequence[Call],
        twins: Sequence[Call | None],
        weight: LazyTensor,
        group: int,
    ) -> Iterator[Curvature]:
        siblings = self._schedule.siblings[path]
        shareable = len(weight.shape) == 2 and path not in self._spool
        same = calls and group == self._group and self._path in siblings
        if all(self._ranks.gather(bool(shareable and same))) and self._curvature:
            yield self._curvature
            return
        self._path, self._curvature, self._group = path, None, group
        prior = self._of_all_experts(path, calls, weight) if len(weight.shape) == 3 else None
        looked_up = any(call.is_lookup for call in calls)
        is_flat = len(weight.shape) == 2 and weight.rows <= weight.width
        folds = calls and siblings == [path] and is_flat
        whole = evaluated(weight.read().astype(mx.float32)) if folds else None
        hessians = hessians_of(calls, twins, weight.shape, whole, self._schedule.routes)
        del whole
        for matrix in range(weight.rows // weight.shape[-2]):
            hessian = self._pooled(self._spool.add_to(next(hessians), path, matrix), path)
            if len(weight.shape) == 2:
                del hessians
            damped = paced(hessian.damped(prior, looked_up))
            del hessian  # At the width of an 8B model, each matrix takes 0.8 GB.
            moments = Moments.ordered(*damped, group)
            del damped
            curvature = Curvature.of(moments)
            del moments
            if shareable and curvature.offset is None:
                self._curvature = curvature
            yield curvature

    def _rows(
        self, read: RowReader, rows: range, width: int, scheme: Scheme, curvature: Curvature
    ) -> QuantizedTensor:
        """Every rank solves a part of the rows, on all of its cores, and gets all of them back."""
        ranks = self._ranks if len(rows) >= self._ranks.size else ALONE
        first, last = (len(rows) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        own = rows[first:last]
        # Each column costs a few operations whatever the rows, so these runs are long.
        grids = len(self._effort.candidates) / len(USUAL_EFFORT.candidates)  # Each takes memory.
        most = max(512, int(4 * chunk_elements() / (width * grids)))
        runs = stream_count() * -(-len(own) // (most * stream_count()))
        step = max(-(-len(own) // runs), _LEAST_ROWS)

        def solve(start: int) -> QuantizedTensor:
            weight = read(start, min(start + step, own.stop))
            return error_feedback(weight, scheme, curvature, start, self._effort)._evaluated()

        solved = join_rows(list(parallel_map(solve, own[::step])), (len(own), width))
        return with_parts(solved, (len(rows), width), ranks.gather_rows)

    def solve(
        self,
        path: str,
        weights: Mapping[str, LazyTensor],
        scheme: Scheme,
        calls: Sequence[Call],
        twins: Sequence[Call | None],
    ) -> dict[str, QuantizedTensor]:
        """Layers of one input are solved as one matrix. The calls are those of `path`."""
        first, tensors = weights[path], [*weights.values()]
        readers, width = [weight.open() for weight in tensors], first.width
        ends = [*accumulate((weight.shape[-2] for weight in tensors), initial=0)]
        curvatures = self._curvatures(path, calls, twins, first, scheme.group_size)
        matrices = [
            self._rows(_reader(tensors, readers, number), range(ends[-1]), width, scheme, curvature)
            for number, curvature in enumerate(curvatures)
        ]

        def cut(top: int, end: int) -> QuantizedTensor:
            parts = [
                with_parts(rows, (end - top, width), lambda x: x[top:end]) for rows in matrices
            ]
            return join_rows(parts, (len(parts) * (end - top), width))

        return dict(zip(weights, starmap(cut, pairwise(ends)), strict=True))
