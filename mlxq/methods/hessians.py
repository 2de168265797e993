"""The Hessians of the layer that a lockstep run has reached, one matrix at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.engine.answering import answer, on_streams
from mlxq.engine.lockstep import lockstep
from mlxq.engine.model import LazyModel
from mlxq.engine.taps import Call
from mlxq.methods.statistics import Statistics
from mlxq.observers.moments import Hessian
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, paced, streams
from mlxq.solvers.curvature import Curvature, Moments

# Each stream sums into a matrix of its own, as long as those stay this small together.
_PARTIAL_SUM_ELEMENTS = 1 << 27
_BATCHES_FOR_A_SHARE = 4
# A token has jumped if the energy of its drift is over this many times the usual one.
_JUMP = 4.0
# The median of those energies over their tenth percentile. Without jumps, it is about 2.
_MOST_MEDIAN_OVER_LOW = 16.0


def _same_samples(x: mx.array, float_x: mx.array) -> mx.array:
    """Routing by the data can hand the two models different tokens, even as many of them."""
    if x.shape != float_x.shape:
        return mx.array(False)
    step = max(1, len(x) // 64)
    return mx.square(x[::step] - float_x[::step]).sum() < mx.square(x[::step]).sum()


def _accumulate(
    pairs: Sequence[tuple[Any, ...]], width: int, weight: mx.array | None = None
) -> Hessian:
    count = max(1, min(len(pairs), len(streams()), _PARTIAL_SUM_ELEMENTS // width**2))
    parts = [Hessian(width, weight, streams()[number::count]) for number in range(count)]
    for start in range(0, len(pairs), len(parts)):
        for part, stream, pair in zip(parts, streams(), pairs[start:], strict=False):
            with mx.stream(stream):
                part.update(*pair)
        paced([part.arrays for part in parts])
    for part in parts[1:]:
        parts[0].add(part)
    return parts[0]


def _paired(
    calls: Sequence[Call], inputs: Sequence[mx.array], twins: Mapping[Call, Call | None]
) -> list[tuple[mx.array, ...]]:
    """The arguments of `Hessian.update`."""
    others = [twin if (twin := twins.get(call)) and twin.x.size else None for call in calls]
    floats = [twin.samples()[0] if twin else mx.zeros(0) for twin in others]
    matches, pairs = evaluated([*map(_same_samples, inputs, floats)]), list[tuple[mx.array, ...]]()
    for call, twin, x, float_x, same in zip(calls, others, inputs, floats, matches, strict=True):
        if not (twin and same):
            pairs.append((x,))
        elif call.stream is None or twin.stream is None:
            pairs.append((x, float_x))
        else:
            pairs.append((x, float_x, (twin.stream - call.stream).reshape(len(x), -1)))
    return pairs


def _is_smooth(gaps: mx.array) -> mx.array:
    """[samples, 1]: whether each token's drift is of the size that rounding alone gives.

    That is the median's, while fewer than half have jumped. Attention spreads a jump to later
    tokens, though, and the size is then told from the tenth that drifted least.
    """
    energy = (gaps * gaps).sum(-1)
    ranked = mx.sort(energy)
    median, low = ranked[len(ranked) // 2], ranked[len(ranked) // 10]
    usual = mx.where(low > 0, mx.minimum(median, _MOST_MEDIAN_OVER_LOW * low), median)
    return ((energy <= _JUMP * usual) | (usual == 0))[:, None]


def _without_jumps(pair: tuple[mx.array, ...]) -> tuple[mx.array, ...]:
    """Ignore the drift of tokens that met another expert, or attended to other tokens.

    They are far off, and fitting them would spoil the weights for all the others.
    """
    if len(pair) == 1:
        return pair
    x, float_x, *missing = pair
    drift, *missing = (gaps * _is_smooth(gaps) for gaps in (float_x - x, *missing))
    return x, x + drift, *missing


def hessians_of(
    calls: Sequence[Call],
    float_calls: Sequence[Call | None],
    shape: tuple[int, ...],
    weight: mx.array | None = None,
    model_routes: bool = False,
) -> Iterator[Hessian]:
    """For each matrix of a weight of `shape`. `float_calls` are the float model's twins, if any."""
    twins = dict(zip(calls, float_calls, strict=False))
    calls = [call for call in calls if call.multiplies_rows and call.x.size]
    samples = list(on_streams(calls, Call.samples))
    if len(shape) == 2:
        list(on_streams([twin for twin in float_calls if twin], lambda twin: twin.x))
        pairs = _paired(calls, [x for x, _ in samples], twins)
        if model_routes:
            pairs = [*map(_without_jumps, pairs)]
        yield _accumulate(pairs, shape[-1], weight)
        return
    routes = [None if matrix_of is None else np.array(matrix_of) for _, matrix_of in samples]
    for matrix in range(shape[0]):
        routed = [
            x if route is None else x[mx.array(np.flatnonzero(route == matrix))]
            for (x, _), route in zip(samples, routes, strict=True)
            if route is None or matrix in route
        ]
        yield _accumulate([(mx.concatenate(routed), None)] if routed else [], shape[-1])


def error_left(
    model: LazyModel, paths: Collection[str], statistics: Statistics, progress: Progress
) -> dict[str, float]:
    """The share of each layer's error that feedback cannot pass on. Experts count as one matrix."""
    shares: dict[str, float] = {}
    share, measured = 1.0, ""
    batches = statistics.batches[:: max(1, len(statistics.batches) // _BATCHES_FOR_A_SHARE)]
    with lockstep(model, batches) as run:
        waiting = {path for path in paths if run.schedule.inputs[path]}
        progress.stage("Measuring correlations", len(waiting))
        for calls in run if waiting else ():
            path, weight = calls[0].path, model.weight(calls[0].path)
            if path in waiting and calls[0].multiplies_rows:
                if measured not in run.schedule.siblings[path]:
                    [hessian] = hessians_of(calls, (), weight.shape[-2:])
                    measured = path
                    share = Curvature.of(Moments.ordered(hessian.damped()[0])).error_left
                shares[path] = share
                waiting.remove(path)
                progress.advance()
                if not waiting:
                    break
            answer(calls, weight)
    return shares


class Spool:
    """Hessians that wait on disk, because their layer's inputs are never all in memory at once.

    A layer reads the Hessian that was observed at its owner, which has the same input.
    """

    def __init__(self, folder: Path, owners: Mapping[str, str]) -> None:
        self._folder, self._owners = folder, owners
        self._files: dict[tuple[str, int], Path] = {}
        self._counts: dict[tuple[str, int], int] = {}

    def __contains__(self, path: str) -> bool:
        return (self._owners[path], 0) in self._files

    def add_to(self, hessian: Hessian, path: str, matrix: int) -> Hessian:
        if file := self._files.get(key := (self._owners[path], matrix)):
            with np.load(file) as strips:
                hessian.add_strips([*map(mx.array, strips.values())], self._counts[key])
        return hessian

    def _store(self, hessian: Hessian, path: str, matrix: int) -> None:
        file = self._files.setdefault((path, matrix), self._folder / f"{len(self._files)}.npz")
        np.savez(file, *map(np.asarray, evaluated(hessian.strips)))
        self._counts[path, matrix] = hessian.count

    def observe(
        self, model: LazyModel, batches: Sequence[Any], paths: Collection[str], progress: Progress
    ) -> None:
        """Add what the float model feeds these layers."""
        paths = {self._owners[path] for path in paths}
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
