"""Learning over a whole model: GPTQ's run, which also stops at the end of each block.

There the block's layers have been solved, and every lane has the block's input and output. The
block is learned and run again, and the lanes go on with that output. Its layers are yielded
together, so an interrupted run goes on after the last whole block.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from greenlet import getcurrent

from mlxq.methods.gptq import sequential as gptq
from mlxq.methods.gptq.layer_solver import LayerSolver
from mlxq.methods.learned.batches import split_batches
from mlxq.methods.learned.block import (
    Block,
    Example,
    block_objective,
    main_output,
    with_nearer_targets,
)
from mlxq.methods.learned.fisher import FISHER_TOKENS, Fishers
from mlxq.methods.learned.head import FinalStates, check_tied_head, learn_head
from mlxq.methods.learned.training import NotLearned, Outcomes, Weights, check_batches, learn
from mlxq.methods.learned.weight import LearnedWeight
from mlxq.methods.method import Problem, QuantizedRows
from mlxq.model.engine.blocks import modules_at, single_blocks
from mlxq.model.engine.head import at_head, final_states, find_head
from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.in_place import snapshot
from mlxq.model.engine.layer_forward import on_streams
from mlxq.model.engine.lockstep import Lockstep, lockstep
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.nn.module_tree import deep_copy, for_gradients
from mlxq.runtime import size_text
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# Float32 copies of a block: its latent codes, their two moments, its values and three gradients.
_COPIES_IN_MEMORY = 7


def _within(block: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.startswith(f"{block}.")]


def _in_float32(weights: Mapping[str, LazyTensor]) -> Weights:
    return {path: evaluated(weight.read().astype(mx.float32)) for path, weight in weights.items()}


def _twin(model: LazyModel, schedule: Schedule) -> LazyModel:
    """Return a copy that has gradients, and that the hooks of a lockstep run do not reach."""
    with model.holding(schedule):
        module = for_gradients(deep_copy(model.module))
    layers = {path: layer for path, layer in module.named_modules() if path in model.layers}
    return replace(model, module=module, layers=layers)


class _LearningRun(gptq.SequentialRun):
    """GPTQ's run, with a stop after each block.

    Args:
        held_out: Batches that run beside the others, and that nothing is fitted to.
        folder: For temporary files.
    """

    def __init__(
        self,
        problem: Problem,
        paths: set[str],
        schedule: Schedule,
        solver: LayerSolver,
        batches: list[Any],
        *,
        held_out: list[Any],
        folder: Path,
    ) -> None:
        super().__init__(problem, paths, schedule, solver, batches)
        self.batches = [*batches, *held_out]
        self._residuals = solver.keep_residuals()
        self._outcomes = Outcomes()
        # Of the block that the lanes are in: what GPTQ has solved, and the weights that have run.
        self._solved: dict[str, QuantizedTensor] = {}
        self._weights_run: dict[str, LazyTensor] = {}

        model = problem.model
        progress = problem.context.progress
        self._twin = _twin(model, schedule)
        self._blocks = single_blocks(model, [batches[0], batches[-1]])
        self._fishers = Fishers(folder)
        if unsolved := [block for block in self._blocks if _within(block, paths)]:
            self._fishers.measure(model, unsolved, batches, progress)
        self._head = find_head(model, schedule)
        # A tied head is solved first, so the final states can only be the float model's.
        self._float_states: dict[int, mx.array] = {}
        if self._head in paths and schedule.uses[self._head] > 1:
            self._float_states = final_states(model, self.batches, self._head, progress)

    @contextmanager
    def running(self) -> Iterator[Lockstep]:
        model = self.problem.model
        driver = getcurrent()

        def stop_after(call: LayerCall) -> Any:
            stop = replace(call, args=snapshot(call.args), kwargs=snapshot(call.kwargs))
            stop.result = call.run()
            return driver.switch(stop)

        schedule = model.schedule(self.batches)
        for block in self._blocks:
            last = max(map(schedule.order.index, _within(block, schedule.uses)))
            schedule.order.insert(last + 1, block)
        with (
            lockstep(model, 2 * self.batches, schedule) as run,
            hooked(modules_at(model, self._blocks), stop_after),
        ):
            yield run

    @property
    def is_finished(self) -> bool:
        return super().is_finished and not self._solved

    def _split(self, by_batch: Mapping[int, Any]) -> tuple[list[Any], list[Any]]:
        """Split values into those of the training batches, and those of the held-out ones."""
        training = [x for number, x in by_batch.items() if number < self.fitted]
        return training, [x for number, x in by_batch.items() if number >= self.fitted]

    def _pairs(self, calls: Sequence[LayerCall]) -> dict[int, tuple[LayerCall, LayerCall]]:
        """Return the float model's call and the quantized model's, by the number of the batch."""
        by_lane = {call.lane: call for call in calls}
        count = len(self.batches)
        both = [number for number in range(count) if {number, number + count} <= by_lane.keys()]
        return {number: (by_lane[number], by_lane[number + count]) for number in both}

    def _learned_head(self, calls: list[LayerCall], start: QuantizedTensor) -> QuantizedTensor:
        path = calls[0].path
        states = {n: FinalStates(self.batches[n], x, x) for n, x in self._float_states.items()}
        self._float_states = {}
        for number, (exact, rounded) in self._pairs(at_head(calls, path)).items():
            states[number] = FinalStates(self.batches[number], exact.x, rounded.x)
        problem = self.problem
        try:
            if path not in self._residuals:
                raise NotLearned("only affine schemes are learned")
            learned = learn_head(
                self._twin,
                path,
                start,
                self._residuals.pop(path),
                problem.weights[path],
                *self._split(states),
                problem.context.ranks,
            )
            if self._schedule.uses[path] > 1:
                before, after = (self.as_weight(path, x) for x in (start, learned.layers[path]))
                held_out = self.batches[self.fitted :]
                check_tied_head(self._twin, path, before, after, held_out, problem.context.ranks)
        except NotLearned as reason:
            self._outcomes.not_learned(path, str(reason))
            return start
        self._outcomes.learned(path, learned.loss_left)
        return learned.layers[path]

    def solve_layer(self, calls: list[LayerCall]) -> QuantizedTensor:
        rows = super().solve_layer(calls)
        return self._learned_head(calls, rows) if calls[0].path == self._head else rows

    def _learn_block(self, path: str, block: Block, calls: list[LayerCall]) -> None:
        """Replace what GPTQ has solved of a block with what is learned, or raise NotLearned."""
        problem = self.problem
        ranks = problem.context.ranks
        examples = {
            number: Example(rounded, main_output(exact.result))
            for number, (exact, rounded) in self._pairs(calls).items()
        }
        training, held_out = self._split(examples)
        fisher = self._fishers.take(path, main_output(calls[0].result).shape[-1])
        learned_paths = [layer for layer in self._solved if layer in self._residuals]
        if not learned_paths:
            raise NotLearned("only affine schemes are learned")
        check_batches(len(training), len(held_out), ranks)
        floats = {layer: problem.model.weight(layer) for layer in self._weights_run}
        training = with_nearer_targets(block, _in_float32(floats), training)

        layers = {
            x: LearnedWeight(self._solved[x], self._residuals[x], problem.weights[x])
            for x in learned_paths
        }
        fixed = _in_float32({k: x for k, x in self._weights_run.items() if k not in layers})
        learned = learn(layers, block_objective(block, fixed, fisher, training, held_out), ranks)
        self._outcomes.learned(path, learned.loss_left, is_weighted=fisher is not None)
        self._solved |= learned.layers
        self._weights_run |= {k: self.as_weight(k, rows) for k, rows in learned.layers.items()}

    def _end_block(self, calls: list[LayerCall]) -> None:
        """Learn the block that the lanes have come through, and give them its final output."""
        path = calls[0].path
        list(on_streams(calls, lambda call: call.result))
        [module] = modules_at(self._twin, [path]).values()
        block = Block(module, self._twin.layers)
        size = sum(weight.size for weight in self._weights_run.values())
        needed = _COPIES_IN_MEMORY * mx.float32.size * size
        fits = all(self.problem.context.ranks.gather(needed <= usable_memory()))
        if self._solved:
            try:
                if not fits:
                    raise NotLearned(f"learning it would take {size_text(needed)} of memory")
                self._learn_block(path, block, calls)
            except NotLearned as reason:
                self._outcomes.not_learned(path, str(reason))

        # Also where nothing was learned now, so that a resumed run does a whole run's arithmetic.
        if fits and any(weight.encoding for weight in self._weights_run.values()):
            again = [call for call in calls if call.lane >= len(self.batches)]
            outputs = on_streams(again, partial(block.run, _in_float32(self._weights_run)))
            for call, output in zip(again, outputs, strict=True):
                call.result = output

    def step(self, calls: list[LayerCall]) -> Iterator[QuantizedRows]:
        path = calls[0].path
        if path in self._blocks:
            self._end_block(calls)
            yield from (QuantizedRows(layer, 0, rows) for layer, rows in self._solved.items())
            self.problem.context.flush()
            self._solved = {}
            self._weights_run = {}
            self._residuals.clear()
        elif any(_within(block, [path]) for block in self._blocks):
            for solved in super().step(calls):
                self._solved[path] = solved.rows
            self._weights_run[path] = self.quantized_weight(path)
        else:
            yield from super().step(calls)

    def solve(self) -> Iterator[QuantizedRows]:
        yield from super().solve()
        self._outcomes.tell(self.problem.context.progress)


def scratch_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """Return about what `solve` would keep on disk: GPTQ's Hessians, and the blocks' gradients."""
    widths = [
        min(model.weight(path).width for path in _within(block, model.layers))
        for block in single_blocks(model, batches[:1])
    ]
    gradients = mx.bfloat16.size * FISHER_TOKENS * sum(widths)
    return gradients + gptq.scratch_bytes(model, schemes, batches)


def _with_whole_blocks(problem: Problem) -> Problem:
    """Mark all of a block as unsolved if an interrupted run wrote only some of its layers."""
    if not problem.resumed:
        return problem
    batches = [problem.statistics.batches[0], problem.statistics.batches[-1]]
    inputs = problem.model.schedule(batches).inputs
    again: dict[str, Scheme] = {}
    for block in single_blocks(problem.model, batches):
        if any(inputs[path] for path in _within(block, problem.schemes)):
            again |= {path: problem.resumed[path] for path in _within(block, problem.resumed)}
    finished = {path: weight for path, weight in problem.finished.items() if path not in again}
    return replace(problem, schemes={**problem.schemes, **again}, finished=finished)


def solve(problem: Problem) -> Iterator[QuantizedRows]:
    """Yield each layer whole, once its block has been learned."""
    problem = _with_whole_blocks(problem)
    training, held_out = split_batches(problem.statistics.batches)
    context = replace(problem.context, thorough=True)
    statistics = replace(problem.statistics, batches=training)
    with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
        start = partial(_LearningRun, held_out=context.ranks.share(held_out), folder=Path(folder))
        yield from gptq.solve(replace(problem, statistics=statistics, context=context), start)
