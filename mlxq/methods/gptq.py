"""Solving layers in the order of the forward pass, each on the inputs that it will really get.

Every batch runs twice, side by side: through the float model, and through the layers quantized so
far. A layer is fitted to give the first run's outputs from the second run's inputs.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.engine.answering import answer
from mlxq.engine.lockstep import lockstep
from mlxq.engine.model import LazyModel, Schedule
from mlxq.engine.passes import activation_bytes, groups_within
from mlxq.methods import imatrix
from mlxq.methods.feedback import LayerSolver
from mlxq.methods.hessians import Spool
from mlxq.methods.method import Piece, Problem
from mlxq.methods.residuals import Streams, find_writers
from mlxq.observers.moments import hessian_bytes
from mlxq.runtime import Progress
from mlxq.runtime.memory import total_memory, usable_memory
from mlxq.solvers.gptq import GREAT_EFFORT, USUAL_EFFORT
from mlxq.solvers.search import weighted_search
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

_RUNS_OF_A_BATCH = 2
# Activations get an eighth of the memory, so that the result seldom depends on other programs.
_SHARE_OF_MEMORY = 8
_TOKENS_PER_COLUMN = 14


def _groups_that_fit(model: LazyModel, batches: Sequence[Any]) -> list[list[Any]]:
    room = min(usable_memory(), total_memory() // _SHARE_OF_MEMORY)
    return groups_within(batches, activation_bytes(model, batches), room // _RUNS_OF_A_BATCH)


def _rounded_as_read(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    """For a table that is only looked up: just the rows that the batches use get solved."""
    return weight.map(lambda rows, _: weighted_search(rows, scheme).dequantize())


def _observed(schemes: Mapping[str, Scheme], schedule: Schedule) -> set[str]:
    return {path for path in schemes if schedule.inputs[path]}


def _spooled(paths: set[str], schedule: Schedule, passes: int) -> set[str]:
    """A layer used twice is needed before its inputs are known, so a float run comes first."""
    return {path for path in paths if passes > 1 or schedule.uses[path] > 1}


def _owners(model: LazyModel, paths: set[str], schedule: Schedule) -> dict[str, str]:
    """For each of the layers, the first of them that has the same Hessian."""
    return {p: schedule.alike(p, paths, lambda x: model.weight(x).shape[:-2])[0] for p in paths}


def _spool_bytes(model: LazyModel, paths: set[str], schedule: Schedule, passes: int) -> int:
    owners = _owners(model, _spooled(paths, schedule, passes), schedule)
    weights = [model.weight(path) for path in set(owners.values())]
    return sum(hessian_bytes(x.width) * (x.rows // x.shape[-2]) for x in weights)


def scratch_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """What `solve` would keep on disk for such batches, with the memory now free."""
    schedule, passes = model.schedule(batches[:1]), len(_groups_that_fit(model, batches))
    return _spool_bytes(model, _observed(schemes, schedule), schedule, passes)


def _enough_for(width: int, batches: list[Any]) -> list[Any]:
    tokens = sum(batch.size for batch in batches if isinstance(batch, mx.array))
    return batches[:: max(1, tokens // (_TOKENS_PER_COLUMN * width))]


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
    elif twice := _spooled(paths, schedule, 1):  # A whole pass for these alone can be a short one.
        groups = [_enough_for(max(model.weight(path).width for path in twice), groups[0])]
    for number, group in enumerate(groups):
        if wanted := _spooled(paths, schedule, number + 1):
            spool.observe(model, group, wanted, progress)


def _solved_together(path: str, problem: Problem, schedule: Schedule) -> dict[str, LazyTensor]:
    """Finished layers count too, so that a resumed run does the arithmetic of a whole one."""
    finished = {p: x.encoding and x.encoding.scheme for p, x in problem.finished.items()}
    schemes, weights = {**finished, **problem.schemes}, problem.weights

    def kind(each: str) -> object:
        return schemes[each], weights[each].dtype, weights[each].shape[:-2]

    same = schedule.alike(path, schemes.keys() - problem.shared, kind)
    return {each: weights[each] for each in same}


def solve(problem: Problem) -> Iterator[Piece]:
    """Each rank runs its share of the batches, and all get the same pieces."""
    model, weights, schemes, place = problem.model, problem.weights, problem.schemes, problem.place
    progress, ranks = place.progress, place.ranks
    batches = ranks.share(problem.statistics.batches) or problem.statistics.batches[:1]
    schedule, groups = model.schedule(batches), _groups_that_fit(model, batches)
    # Aiming a shared head at its own outputs would spoil the table that has the same codes.
    observed = _observed(schemes, schedule).difference(problem.shared)
    unobserved = {p: s for p, s in schemes.items() if p not in observed and p not in problem.shared}
    place.check_space(_spool_bytes(model, observed, schedule, len(groups)))
    quantized = dict(problem.finished)
    quantized |= {p: _rounded_as_read(weights[p], s) for p, s in unobserved.items()}
    with tempfile.TemporaryDirectory(dir=place.scratch) as folder:
        spool = Spool(Path(folder), _owners(model, observed, schedule))
        waiting, lanes = set(observed), len(groups[0])
        _fill_spool(spool, model, groups, observed, schedule, progress)
        effort = GREAT_EFFORT if place.has_time else USUAL_EFFORT
        solver = LayerSolver(spool, ranks, schedule, effort)
        early: dict[str, QuantizedTensor] = {}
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
                    if path not in early:
                        together = _solved_together(path, problem, schedule)
                        early |= solver.solve(path, together, schemes[path], seen, twins)
                    rows = early.pop(path)
                    quantized[path] = LazyTensor.of_rows(
                        rows, weights[path].shape, weights[path].dtype
                    )
                    yield Piece(path, 0, rows)
                    if not waiting:
                        break
                if floats:
                    answer(list(floats.values()), model.weight(path))
                if seconds:
                    answer(seconds, quantized.get(path, model.weight(path)))
                if schedule.uses[path] == 1:
                    quantized.pop(path, None)
                    early.pop(path, None)
        for path in sorted(waiting):  # Only the batches of a later pass, if any, reached these.
            yield Piece(
                path, 0, solver.solve(path, {path: weights[path]}, schemes[path], [], [])[path]
            )
    rest = {path: scheme for path, scheme in schemes.items() if path not in observed}
    yield from imatrix.solve(replace(problem, schemes=rest))
