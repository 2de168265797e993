"""GPTQ over a whole model: each layer in the order of the forward pass, on its true inputs.

Every batch runs twice, side by side: through the float model, and through the layers quantized so
far. A layer is fitted to give the first run's outputs from the second run's inputs.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.methods import imatrix
from mlxq.methods.gptq.error_feedback import NORMAL_EFFORT, THOROUGH_EFFORT
from mlxq.methods.gptq.hessian_files import HessianFiles
from mlxq.methods.gptq.layer_solver import LayerSolver
from mlxq.methods.gptq.residuals import ResidualStreams, find_residual_projections
from mlxq.methods.method import Problem, QuantizedRows
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import Lockstep, lockstep
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.model.engine.passes import activation_bytes, groups_within
from mlxq.runtime import Progress
from mlxq.runtime.memory import total_memory, usable_memory
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.observers.hessian import hessian_bytes
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.search import weighted_search

_RUNS_OF_A_BATCH = 2
# Activations get an eighth of the memory, so that the result seldom depends on other programs.
_SHARE_OF_MEMORY = 8
# Enough for the Hessian of a layer that gets a pass of its own.
_TOKENS_PER_COLUMN = 14
# A Hessian's damping in units of its sampling noise, for a model of at least so many bits.
_DAMPING = 2.0
_FULLY_DAMPED_BITS = 4


def _passes(model: LazyModel, batches: Sequence[Any]) -> list[list[Any]]:
    """Split the batches into as few passes as memory allows."""
    room = min(usable_memory(), total_memory() // _SHARE_OF_MEMORY)
    return groups_within(batches, activation_bytes(model, batches), room // _RUNS_OF_A_BATCH)


def _with_inputs(schemes: Mapping[str, Scheme], schedule: Schedule) -> set[str]:
    """Return the layers that multiply an input, and so have a Hessian."""
    return {path for path in schemes if schedule.inputs[path]}


def _kept_on_disk(paths: set[str], schedule: Schedule, passes: int) -> set[str]:
    """Return the layers whose inputs are collected beforehand, by float passes.

    With several passes, those are all. A tied embedding is among them in any case, since its codes
    are needed at the start of the model, and its inputs as the head come at the end.
    """
    return {path for path in paths if passes > 1 or schedule.uses[path] > 1}


def _hessian_owners(model: LazyModel, paths: set[str], schedule: Schedule) -> dict[str, str]:
    """Map each layer to the first that has the same Hessian, as `k_proj` to `q_proj`."""

    def stack_shape(path: str) -> tuple[int, ...]:
        return model.weight(path).shape[:-2]

    return {path: schedule.alike(path, paths, stack_shape)[0] for path in paths}


def _disk_bytes(model: LazyModel, paths: set[str], schedule: Schedule, passes: int) -> int:
    owners = _hessian_owners(model, _kept_on_disk(paths, schedule, passes), schedule)
    weights = [model.weight(path) for path in set(owners.values())]
    return sum(hessian_bytes(x.width) * (x.rows // x.shape[-2]) for x in weights)


def scratch_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """Return what `solve` would keep on disk for such batches, with the memory now free."""
    schedule = model.schedule(batches[:1])
    passes = len(_passes(model, batches))
    return _disk_bytes(model, _with_inputs(schemes, schedule), schedule, passes)


def tied_stride(width: int, tokens: int) -> int:
    """Return n, where every nth batch of so many tokens is enough for a tied head's Hessian."""
    return max(1, tokens // (_TOKENS_PER_COLUMN * width))


def _enough_for(width: int, batches: list[Any]) -> list[Any]:
    tokens = sum(batch.size for batch in batches if isinstance(batch, mx.array))
    return batches[:: tied_stride(width, tokens)]


def _collect_beforehand(
    files: HessianFiles,
    model: LazyModel,
    passes: list[list[Any]],
    paths: set[str],
    schedule: Schedule,
    progress: Progress,
) -> None:
    """Take the float passes. The first pass's batches also run while the layers are solved."""
    if len(passes) > 1:
        progress.note(f"The activations do not fit in memory: taking {len(passes)} passes.")
    elif tied := _kept_on_disk(paths, schedule, 1):  # A pass for these alone can be a short one.
        passes = [_enough_for(max(model.weight(path).width for path in tied), passes[0])]
    for number, batches in enumerate(passes, 1):
        if wanted := _kept_on_disk(paths, schedule, number):
            files.observe(model, batches, wanted, progress)


def _damping(problem: Problem) -> float:
    """Choose the damping that keeps the layers from learning the calibration text by heart.

    The coarser the codes, the more of the drift is the same on any text, and is worth fitting. So
    the damping is halved for each bit that the model's weights lack on average.
    """
    schemes = {**problem.resumed, **problem.schemes}
    sizes = {path: problem.weights[path].size for path in schemes}
    total_bits = sum(sizes[path] * scheme.bits for path, scheme in schemes.items())
    mean_bits = total_bits / max(sum(sizes.values()), 1)
    return _DAMPING / 2 ** max(_FULLY_DAMPED_BITS - mean_bits, 0)


def _searched_as_read(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    """Stand in for a table that is only looked up. Just the rows that are used get solved."""
    return weight.map(lambda rows, _: weighted_search(rows, scheme).dequantize())


class SequentialRun:
    """The float and the quantized run of one pass's batches, which solves layers as it meets them.

    The first half of the lanes are the float model's, and the second half the quantized model's.

    Args:
        paths: The layers to solve.

    Attributes:
        batches: What runs. A subclass may add more, which no layer is fitted to.
        fitted: The number of those at the start that the layers are fitted to.
    """

    def __init__(
        self,
        problem: Problem,
        paths: set[str],
        schedule: Schedule,
        solver: LayerSolver,
        batches: list[Any],
    ) -> None:
        self.problem = problem
        self.batches = batches
        self.fitted = len(batches)
        self._schedule = schedule
        self._solver = solver
        self._waiting = set(paths)
        # Layers that were solved together with a sibling, and whose turn has not come yet.
        self._solved_early: dict[str, QuantizedTensor] = {}
        # The weights of the quantized run, for as long as it may still need them.
        self._quantized = dict(problem.finished)
        for path, scheme in problem.schemes.items():
            if path not in paths and path not in problem.tied_heads:
                self._quantized[path] = _searched_as_read(problem.weights[path], scheme)

    def _solved_together(self, path: str) -> dict[str, LazyTensor]:
        """Return the weights that have this layer's input and scheme.

        Finished layers count too, so that a resumed run does the arithmetic of a whole one.
        """
        problem = self.problem
        schemes = {name: x.encoding and x.encoding.scheme for name, x in problem.finished.items()}
        schemes |= problem.schemes

        def kind(name: str) -> object:
            weight = problem.weights[name]
            return schemes[name], weight.dtype, weight.shape[:-2]

        siblings = self._schedule.alike(path, schemes.keys() - problem.tied_heads, kind)
        return {name: problem.weights[name] for name in siblings}

    def solve_layer(self, calls: list[LayerCall]) -> QuantizedTensor:
        """Solve the layer at which these calls wait."""
        path = calls[0].path
        lanes = len(self.batches)
        if path not in self._solved_early:
            by_lane = {call.lane: call for call in calls}
            fitted = [call for call in calls if call.lane % lanes < self.fitted]
            inputs = [call for call in fitted if call.lane >= lanes] or fitted
            if self._schedule.uses[path] > 1:  # Its Hessian is on disk already.
                inputs = [call for call in inputs if call.is_lookup]
            float_inputs = [by_lane.get(call.lane - lanes) for call in inputs]
            weights = self._solved_together(path)
            scheme = self.problem.schemes[path]
            self._solved_early |= self._solver.solve(path, weights, scheme, inputs, float_inputs)
        return self._solved_early.pop(path)

    def as_weight(self, path: str, rows: QuantizedTensor) -> LazyTensor:
        weight = self.problem.weights[path]
        return LazyTensor.of_rows(rows, weight.shape, weight.dtype)

    def quantized_weight(self, path: str) -> LazyTensor:
        """Return a layer's weight in the quantized run, until the run has left that layer."""
        return self._quantized.get(path, self.problem.model.weight(path))

    @property
    def is_finished(self) -> bool:
        return not self._waiting

    def running(self) -> AbstractContextManager[Lockstep]:
        return lockstep(self.problem.model, 2 * self.batches)

    def step(self, calls: list[LayerCall]) -> Iterator[QuantizedRows]:
        """Solve the layer at which these calls wait, if it is unsolved, and give them results."""
        path = calls[0].path
        if path in self._waiting:
            rows = self.solve_layer(calls)
            self._quantized[path] = self.as_weight(path, rows)
            yield QuantizedRows(path, 0, rows)
            self._waiting.remove(path)
        if self.is_finished:
            return
        lanes = len(self.batches)
        if float_calls := [call for call in calls if call.lane < lanes]:
            run_layer(float_calls, self.problem.model.weight(path))
        if quantized_calls := [call for call in calls if call.lane >= lanes]:
            run_layer(quantized_calls, self.quantized_weight(path))

    def _solve_in_order(self) -> Iterator[QuantizedRows]:
        model = self.problem.model
        residuals = ResidualStreams(find_residual_projections(model, self.batches[0]))
        with self.running() as run, residuals.watching(model):
            for calls in run:
                path = calls[0].path
                for call in calls:
                    call.residual = residuals.take(path, run.lanes[call.lane])
                yield from self.step(calls)
                if self.is_finished:
                    return
                if self._schedule.uses[path] == 1:
                    self._quantized.pop(path, None)
                    self._solved_early.pop(path, None)

    def solve(self) -> Iterator[QuantizedRows]:
        if self._waiting:
            yield from self._solve_in_order()
        for path in sorted(self._waiting):  # Only the batches of a later pass reached these.
            weights = {path: self.problem.weights[path]}
            solved = self._solver.solve(path, weights, self.problem.schemes[path], [], [])
            yield QuantizedRows(path, 0, solved[path])


def solve(
    problem: Problem, start: Callable[..., SequentialRun] = SequentialRun
) -> Iterator[QuantizedRows]:
    """Yield each layer whole. Each rank runs its share of the batches, and all get every layer.

    Args:
        start: Takes the arguments of `SequentialRun`, for a method that builds on this one.
    """
    model = problem.model
    context = problem.context
    batches = context.ranks.share(problem.statistics.batches) or problem.statistics.batches[:1]
    schedule = model.schedule(batches)
    passes = _passes(model, batches)
    # Fitting a tied head to its own outputs would spoil the embedding that has the same codes.
    paths = _with_inputs(problem.schemes, schedule).difference(problem.tied_heads)
    context.check_space(_disk_bytes(model, paths, schedule, len(passes)))

    with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
        files = HessianFiles(Path(folder), _hessian_owners(model, paths, schedule))
        _collect_beforehand(files, model, passes, paths, schedule, context.progress)
        effort = THOROUGH_EFFORT if context.thorough else NORMAL_EFFORT
        solver = LayerSolver(files, context.ranks, schedule, effort, _damping(problem))
        run = start(problem, paths, schedule, solver, passes[0])
        values = sum(problem.weights[path].size for path in problem.schemes)
        context.progress.stage("Quantizing", values)
        yield from run.solve()

    others = {path: scheme for path, scheme in problem.schemes.items() if path not in paths}
    yield from imatrix.solve(replace(problem, schemes=others))
