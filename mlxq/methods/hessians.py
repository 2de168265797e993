"""The Hessians of the layer that a lockstep run has reached, one matrix at a time."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.engine.lockstep import answer, lockstep, on_streams
from mlxq.engine.model import LazyModel
from mlxq.engine.taps import Call
from mlxq.observers.moments import Hessian
from mlxq.runtime import Progress
from mlxq.runtime.streams import streams

# Each stream sums into a matrix of its own, as long as those stay this small together.
_PARTIAL_SUM_ELEMENTS = 1 << 27


def _same_samples(x: mx.array, float_x: mx.array) -> bool:
    """Routing by the data can hand the two models different tokens, even as many of them."""
    if x.shape != float_x.shape:
        return False
    step = max(1, len(x) // 64)
    return bool(mx.square(x[::step] - float_x[::step]).sum() < mx.square(x[::step]).sum())


def _accumulate(pairs: Sequence[tuple[mx.array, mx.array | None]], width: int) -> Hessian:
    count = max(1, min(len(pairs), _PARTIAL_SUM_ELEMENTS // width**2))
    parts = [Hessian(width) for _ in streams()[:count]]
    for start in range(0, len(pairs), len(parts)):
        for part, stream, pair in zip(parts, streams(), pairs[start:], strict=False):
            with mx.stream(stream):
                part.update(*pair)
        mx.eval([(part.sums, part.drift) for part in parts])
    for part in parts[1:]:
        parts[0].add(part)
    return parts[0]


def hessians_of(
    calls: Sequence[Call], float_calls: Sequence[Call | None], shape: tuple[int, ...]
) -> Iterator[Hessian]:
    """For each matrix of a weight of `shape`. `float_calls` are the float model's twins, if any."""
    twins = dict(zip(calls, float_calls, strict=False))
    calls = [call for call in calls if call.multiplies_rows and call.x.size]
    samples = list(on_streams(calls, Call.samples))
    if len(shape) == 2:
        list(on_streams([twin for twin in float_calls if twin], lambda twin: twin.x))
        pairs = []
        for call, (x, _) in zip(calls, samples, strict=True):
            twin = twins.get(call)
            float_x = twin.samples()[0] if twin and twin.x.size else None
            is_twin = float_x is not None and _same_samples(x, float_x)
            pairs.append((x, float_x if is_twin else None))
        yield _accumulate(pairs, shape[-1])
        return
    routes = [None if matrix_of is None else np.array(matrix_of) for _, matrix_of in samples]
    for matrix in range(shape[0]):
        routed = [
            x if route is None else x[mx.array(np.flatnonzero(route == matrix))]
            for (x, _), route in zip(samples, routes, strict=True)
            if route is None or matrix in route
        ]
        yield _accumulate([(mx.concatenate(routed), None)] if routed else [], shape[-1])


class Spool:
    """Hessians that wait on disk, because their layer's inputs are never all in memory at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[str, int], Path] = {}
        self._counts: dict[tuple[str, int], int] = {}

    def __contains__(self, path: str) -> bool:
        return (path, 0) in self._files

    def add_to(self, hessian: Hessian, path: str, matrix: int) -> Hessian:
        if file := self._files.get((path, matrix)):
            hessian.sums = hessian.sums + mx.array(np.load(file))
            hessian.count += self._counts[path, matrix]
        return hessian

    def _store(self, hessian: Hessian, path: str, matrix: int) -> None:
        file = self._files.setdefault((path, matrix), self._folder / f"{len(self._files)}.npy")
        np.save(file, np.asarray(hessian.sums))
        self._counts[path, matrix] = hessian.count

    def observe(
        self, model: LazyModel, batches: Sequence[Any], paths: Collection[str], progress: Progress
    ) -> None:
        """Add what the float model feeds these layers."""
        with lockstep(model, batches) as run:
            unseen = sum(run.schedule.inputs[path] for path in paths)
            progress.stage("Observing inputs", len(run.schedule.order))
            for calls in run if unseen else ():
                path, weight = calls[0].path, model.weight(calls[0].path)
                if path in paths and (seen := sum(call.multiplies_rows for call in calls)):
                    for matrix, hessian in enumerate(hessians_of(calls, (), weight.shape)):
                        self._store(self.add_to(hessian, path, matrix), path, matrix)
                    if not (unseen := unseen - seen):
                        break
                answer(calls, weight)
                progress.advance()
