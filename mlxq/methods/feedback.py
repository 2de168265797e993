"""One layer's codes by error feedback, from the calls that wait at it, on all ranks and cores."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from mlxq.engine.taps import Call
from mlxq.methods.hessians import Spool, hessians_of
from mlxq.observers.moments import Hessian
from mlxq.runtime import QuantizationError
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import chunk_elements, parallel_map, stream_count
from mlxq.solvers.curvature import Curvature
from mlxq.solvers.gptq import error_feedback
from mlxq.tensor.checks import is_finite
from mlxq.tensor.lazy import LazyTensor, RowReader
from mlxq.tensor.quantized import QuantizedTensor, join_rows, with_parts
from mlxq.tensor.scheme import Scheme


class LayerSolver:
    """The curvature stays until a layer comes that has another input."""

    def __init__(self, spool: Spool, ranks: Ranks) -> None:
        self._spool, self._ranks = spool, ranks
        self._inputs: list[mx.array] = []
        self._group = 0
        self._curvature: Curvature | None = None

    def _pooled(self, hessian: Hessian, path: str) -> Hessian:
        ranks = self._ranks
        hessian.count = sum(ranks.gather(hessian.count))
        for name in ("sums", "drift", "shortfall"):
            own = getattr(hessian, name)
            if shape := next(filter(None, ranks.gather(getattr(own, "shape", None))), None):
                setattr(hessian, name, ranks.total(mx.zeros(shape) if own is None else own))
            if not is_finite(getattr(hessian, name)):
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
        inputs = [call.x for call in calls]
        shareable = len(weight.shape) == 2 and path not in self._spool
        same = inputs and group == self._group and [*map(id, inputs)] == [*map(id, self._inputs)]
        if all(self._ranks.gather(bool(shareable and same))) and self._curvature:
            yield self._curvature
            return
        self._inputs, self._curvature, self._group = [], None, group
        prior = self._of_all_experts(path, calls, weight) if len(weight.shape) == 3 else None
        looked_up = any(call.is_lookup for call in calls)
        for matrix, hessian in enumerate(hessians_of(calls, twins, weight.shape)):
            hessian = self._pooled(self._spool.add_to(hessian, path, matrix), path)
            curvature = Curvature.of(*hessian.damped(prior, looked_up), group)
            del hessian
            if shareable and curvature.shortfall is None:
                self._inputs, self._curvature = inputs, curvature
            yield curvature

    def _rows(
        self, read: RowReader, rows: range, width: int, scheme: Scheme, curvature: Curvature
    ) -> QuantizedTensor:
        """Every rank solves a part of the rows, on all of its cores, and gets all of them back."""
        ranks = self._ranks if len(rows) >= self._ranks.size else ALONE
        first, last = (len(rows) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        own = rows[first:last]
        # Each column costs a few operations whatever the rows, so these runs are long.
        most = max(512, 4 * chunk_elements() // width)
        runs = stream_count() * -(-len(own) // (most * stream_count()))
        step = max(-(-len(own) // runs), 64)

        def solve(start: int) -> QuantizedTensor:
            weight = read(start, min(start + step, own.stop))
            return error_feedback(weight, scheme, curvature, start)._evaluated()

        solved = join_rows(list(parallel_map(solve, own[::step])), (len(own), width))
        return with_parts(solved, (len(rows), width), ranks.gather_rows)

    def solve(
        self,
        path: str,
        weight: LazyTensor,
        scheme: Scheme,
        calls: Sequence[Call],
        twins: Sequence[Call | None],
    ) -> QuantizedTensor:
        read, height = weight.open(), weight.shape[-2]
        matrices = [
            self._rows(read, range(i * height, (i + 1) * height), weight.width, scheme, curvature)
            for i, curvature in enumerate(
                self._curvatures(path, calls, twins, weight, scheme.group_size)
            )
        ]
        return join_rows(matrices, (weight.rows, weight.width))
