"""Solving layers in the order of the forward pass, each on the inputs that it will really get.

Every batch runs twice, side by side: through the float model, and through the layers quantized so
far. A layer is fitted to give the first run's outputs from the second run's inputs.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.engine.lockstep import answer, lockstep
from mlxq.engine.model import LazyModel, Schedule
from mlxq.engine.taps import Call, tapped
from mlxq.methods import imatrix
from mlxq.methods.hessians import Spool, hessians_of
from mlxq.methods.method import Piece, Problem
from mlxq.methods.residuals import Streams, find_writers
from mlxq.observers.moments import Hessian
from mlxq.runtime import Progress, QuantizationError
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import chunk_elements, parallel_map, stream_count
from mlxq.solvers.curvature import Curvature
from mlxq.solvers.gptq import error_feedback
from mlxq.solvers.search import weighted_search
from mlxq.tensor.checks import is_finite
from mlxq.tensor.lazy import LazyTensor, RowReader
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme

# Copies of the widest activation that one run of a batch holds at its worst moment.
_LIVE_ACTIVATIONS = 4


def _groups_that_fit(model: LazyModel, batches: Sequence[Any]) -> list[list[Any]]:
    sizes: list[int] = []
    known: dict[object, int] = {}

    def measure(call: Call) -> Any:
        sizes[-1] = max([sizes[-1], *(getattr(x, "size", 0) for _, x in tree_flatten(call.args))])
        return model.traced(call)

    with tapped(model.layers, measure):
        for batch in batches:
            shapes = tuple(getattr(x, "shape", None) for _, x in tree_flatten(batch))
            sizes.append(known.get(shapes, 0))
            if shapes not in known:
                model.forward(model.module, batch)
                known[shapes] = sizes[-1]
    room = usable_memory() // (2 * 4 * _LIVE_ACTIVATIONS)
    groups: list[list[Any]] = [[]]
    filled = 0
    for batch, size in zip(batches, sizes, strict=True):
        if filled and filled + size > room:
            groups.append([])
            filled = 0
        groups[-1].append(batch)
        filled += size
    return groups


def _with_parts(
    rows: QuantizedTensor, shape: tuple[int, int], change: Callable[[mx.array], mx.array]
) -> QuantizedTensor:
    parts = {name: getattr(rows, name) for name in ("codes", "scales", "biases")}
    changed: dict[str, Any] = {name: change(x) for name, x in parts.items() if x is not None}
    return replace(rows, shape=shape, **changed)


class _Solver:
    """Solves one layer. The curvature stays until a layer comes that has another input."""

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
        return _with_parts(solved, (len(rows), width), ranks.gather_rows)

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


def _rounded_as_read(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    """For a table that is only looked up: just the rows that the batches use get solved."""
    return weight.map(lambda rows, _: weighted_search(rows, scheme).dequantize())


def _as_lazy(rows: QuantizedTensor, weight: LazyTensor) -> LazyTensor:
    def read(start: int, stop: int) -> mx.array:
        return _with_parts(rows, (stop - start, weight.width), lambda x: x[start:stop]).dequantize()

    return LazyTensor(weight.shape, mx.float32, lambda: read)


def _observed(schemes: Mapping[str, Scheme], schedule: Schedule) -> set[str]:
    return {path for path in schemes if schedule.inputs[path]}


def _spooled(paths: set[str], schedule: Schedule, passes: int) -> set[str]:
    """A layer used twice is needed before its inputs are known, so a float run comes first."""
    return {path for path in paths if passes > 1 or schedule.uses[path] > 1}


def _spool_bytes(model: LazyModel, paths: set[str]) -> int:
    weights = [model.weight(path) for path in paths]
    return sum(4 * weight.width**2 * (weight.rows // weight.shape[-2]) for weight in weights)


def scratch_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """What `solve` would keep on disk for such batches, with the memory now free."""
    schedule, passes = model.schedule(batches[:1]), len(_groups_that_fit(model, batches))
    return _spool_bytes(model, _spooled(_observed(schemes, schedule), schedule, passes))


def _fill_spool(
    spool: Spool,
    model: LazyModel,
    groups: list[list[Any]],
    paths: set[str],
    schedule: Schedule,
    progress: Progress,
) -> None:
    if groups[1:]:
        progress.note(f"The activations do not fit in memory: taking {len(groups)} passes.")
    for number, group in enumerate(groups):
        if wanted := _spooled(paths, schedule, number + 1):
            spool.observe(model, group, wanted, progress)


def solve(problem: Problem) -> Iterator[Piece]:
    """Each rank runs its share of the batches, and all get the same pieces."""
    model, weights, schemes, place = problem.model, problem.weights, problem.schemes, problem.place
    progress, ranks = place.progress, place.ranks
    batches = ranks.share(problem.statistics.batches) or problem.statistics.batches[:1]
    schedule, groups = model.schedule(batches), _groups_that_fit(model, batches)
    # Aiming a shared head at its own outputs would spoil the table that has the same codes.
    observed = _observed(schemes, schedule).difference(problem.shared)
    unobserved = {p: s for p, s in schemes.items() if p not in observed and p not in problem.shared}
    place.check_space(_spool_bytes(model, _spooled(observed, schedule, len(groups))))
    quantized = dict(problem.finished)
    quantized |= {p: _rounded_as_read(weights[p], s) for p, s in unobserved.items()}
    with tempfile.TemporaryDirectory(dir=place.scratch) as folder:
        spool, waiting, lanes = Spool(Path(folder)), set(observed), len(groups[0])
        _fill_spool(spool, model, groups, observed, schedule, progress)
        solver = _Solver(spool, ranks)
        progress.stage("Quantizing", sum(weights[path].size for path in schemes))
        streams = Streams(find_writers(model, batches[0]))
        with lockstep(model, 2 * groups[0]) as run, streams.watching(model):
            for calls in run if waiting else ():
                path = calls[0].path
                for call in calls:
                    call.stream = streams.take(path, run.lanes[call.lane])
                floats = {call.lane: call for call in calls if call.lane < lanes}
                seconds = [call for call in calls if call.lane >= lanes]
                if path in waiting:
                    waiting.remove(path)
                    seen = seconds or calls
                    if schedule.uses[path] > 1:
                        seen = [call for call in seen if call.is_lookup]
                    twins = [floats.get(call.lane - lanes) for call in seen]
                    rows = solver.solve(path, weights[path], schemes[path], seen, twins)
                    quantized[path] = _as_lazy(rows, weights[path])
                    yield Piece(path, 0, rows)
                    if not waiting:
                        break
                if floats:
                    answer(list(floats.values()), model.weight(path))
                if seconds:
                    answer(seconds, quantized.get(path, model.weight(path)))
                if schedule.uses[path] == 1:
                    quantized.pop(path, None)
        for path in sorted(waiting):  # Only the batches of a later pass, if any, reached these.
            yield Piece(path, 0, solver.solve(path, weights[path], schemes[path], [], []))
    rest = {path: scheme for path, scheme in schemes.items() if path not in observed}
    yield from imatrix.solve(replace(problem, schemes=rest))
