"""Learning a whole model, with a GPTQ run that also stops at the end of each block.

At that point the block's layers are solved, and every lane has the block's input and output. The
block is learned and run again, and the lanes continue with the new output. A block's layers are
yielded together, so an interrupted run resumes after the last complete block.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.methods.gptq import sequential as gptq
from mlxq.methods.gptq.paired_run import (
    FITTED,
    HELD_OUT,
    QUANTIZED_MODEL,
    PairedRun,
    Role,
    call_pairs,
)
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
from mlxq.model.engine.blocks import layers_within, modules_at, single_blocks
from mlxq.model.engine.head import at_head, final_states, find_head
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import on_streams
from mlxq.model.engine.lockstep import with_role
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


def _learning_bytes(weights: Iterable[LazyTensor]) -> int:
    return _COPIES_IN_MEMORY * mx.float32.size * sum(weight.size for weight in weights)


def _in_float32(weights: Mapping[str, LazyTensor]) -> Weights:
    return {path: evaluated(weight.read().astype(mx.float32)) for path, weight in weights.items()}


def _twin(model: LazyModel, schedule: Schedule) -> LazyModel:
    """Return a differentiable copy of the model that the hooks of a lockstep run do not affect."""
    with model.holding(schedule):
        module = for_gradients(deep_copy(model.module))
    layers = {path: layer for path, layer in module.named_modules() if path in model.layers}
    return replace(model, module=module, layers=layers)


@dataclass
class _BlockLayers:
    """The layers of the block that the run is in.

    Attributes:
        solved: The layers that have been solved, and are not yielded yet.
        weights: The weights that the quantized run has used.
    """

    solved: dict[str, QuantizedTensor] = field(default_factory=dict)
    weights: dict[str, LazyTensor] = field(default_factory=dict)


class _Learner:
    """Improves the layers that a GPTQ run solves: each block as a whole, and the output head.

    Args:
        folder: A folder for temporary files.
    """

    def __init__(self, run: PairedRun, folder: Path) -> None:
        self._run = run
        self._problem = run.problem
        self._ranks = run.problem.context.ranks
        self._residuals = run.solver.keep_residuals()
        self.outcomes = Outcomes()

        model = run.problem.model
        progress = run.problem.context.progress
        self._twin = _twin(model, run.schedule)
        self.blocks = single_blocks(model, [run.batches[0], run.batches[-1]])
        self._fishers = Fishers(folder)
        if unsolved := [block for block in self.blocks if layers_within(block, run.unsolved)]:
            self._fishers.measure(model, unsolved, run.batches, progress)
        self.head = find_head(model, run.schedule)
        # A tied head is solved first, so its inputs have to come from the float model.
        self._float_states: dict[int, mx.array] = {}
        if self.head in run.unsolved and run.schedule.uses[self.head] > 1:
            batches = [*run.batches, *run.held_out]
            self._float_states = final_states(model, batches, self.head, progress)

    def _head_inputs(self, calls: list[LayerCall]) -> tuple[list[FinalStates], list[FinalStates]]:
        """Return the head's inputs for the training batches, and for the held-out ones."""
        run = self._run
        float_states, self._float_states = self._float_states, {}
        calls = at_head(calls, self.head)

        def states(
            batches: Sequence[Any], roles: tuple[Role, Role], first: int
        ) -> list[FinalStates]:
            known = {n: float_states.get(first + n) for n in range(len(batches))}
            inputs = {n: (x, x) for n, x in known.items() if x is not None}
            inputs |= {n: (a.x, b.x) for n, (a, b) in call_pairs(calls, roles).items()}
            return [FinalStates(batches[n], *pair) for n, pair in inputs.items()]

        return states(run.batches, FITTED, 0), states(run.held_out, HELD_OUT, len(run.batches))

    def learn_head(self, calls: list[LayerCall], start: QuantizedTensor) -> QuantizedTensor:
        """Return the learned head, or GPTQ's result `start` if learning does not improve on it."""
        path = calls[0].path
        training, held_out = self._head_inputs(calls)
        try:
            if path not in self._residuals:
                raise NotLearned("only affine schemes are learned")
            learned = learn_head(
                self._twin,
                path,
                start,
                self._residuals.pop(path),
                self._problem.weights[path],
                training,
                held_out,
                self._ranks,
            )
            if self._run.schedule.uses[path] > 1:
                before, after = (
                    self._run.as_weight(path, x) for x in (start, learned.layers[path])
                )
                check_tied_head(self._twin, path, before, after, self._run.held_out, self._ranks)
        except NotLearned as reason:
            self.outcomes.not_learned(path, str(reason))
            return start
        self.outcomes.learned(path, learned.loss_left)
        return learned.layers[path]

    def _learn(self, block: Block, layers: _BlockLayers, calls: list[LayerCall]) -> None:
        """Replace GPTQ's result in `layers` with the learned one, or raise NotLearned."""
        path = calls[0].path
        training, held_out = (
            [Example(b, main_output(a.result)) for a, b in call_pairs(calls, roles).values()]
            for roles in (FITTED, HELD_OUT)
        )
        fisher = self._fishers.take(path, main_output(calls[0].result).shape[-1])
        learned_paths = [layer for layer in layers.solved if layer in self._residuals]
        if not learned_paths:
            raise NotLearned("only affine schemes are learned")
        check_batches(len(training), len(held_out), self._ranks)
        floats = {layer: self._problem.model.weight(layer) for layer in layers.weights}
        training = with_nearer_targets(block, _in_float32(floats), training)

        variables = {
            x: LearnedWeight(layers.solved[x], self._residuals[x], self._problem.weights[x])
            for x in learned_paths
        }
        fixed = _in_float32({k: x for k, x in layers.weights.items() if k not in variables})
        objective = block_objective(block, fixed, fisher, training, held_out)
        learned = learn(variables, objective, self._ranks)
        self.outcomes.learned(path, learned.loss_left, is_weighted=fisher is not None)
        layers.solved |= learned.layers
        layers.weights |= {k: self._run.as_weight(k, rows) for k, rows in learned.layers.items()}

    def learn_block(self, calls: list[LayerCall], layers: _BlockLayers) -> None:
        """Learn the block that the lanes have just run, and replace the quantized run's output."""
        path = calls[0].path
        list(on_streams(calls, lambda call: call.result))
        [module] = modules_at(self._twin, [path]).values()
        block = Block(module, self._twin.layers)
        needed = _learning_bytes(layers.weights.values())
        fits = all(self._ranks.gather(needed <= usable_memory()))
        if layers.solved:
            try:
                if not fits:
                    raise NotLearned(f"learning it would take {size_text(needed)} of memory")
                self._learn(block, layers, calls)
            except NotLearned as reason:
                self.outcomes.not_learned(path, str(reason))
        self._residuals.clear()

        # Do this even if nothing was learned, so that a resumed run does the same arithmetic.
        if fits and any(weight.encoding for weight in layers.weights.values()):
            again = with_role(calls, *QUANTIZED_MODEL)
            outputs = on_streams(again, partial(block.run, _in_float32(layers.weights)))
            for call, output in zip(again, outputs, strict=True):
                call.result = output


def _solve_blocks(run: PairedRun, learner: _Learner) -> Iterator[QuantizedRows]:
    block = _BlockLayers()
    with run.walk(learner.blocks) as stops:
        for calls in stops:
            path = calls[0].path
            if path in learner.blocks:
                learner.learn_block(calls, block)
                yield from (QuantizedRows(layer, 0, rows) for layer, rows in block.solved.items())
                run.problem.context.flush()
                block = _BlockLayers()
                if not run.unsolved:
                    return
                continue

            in_block = any(layers_within(name, [path]) for name in learner.blocks)
            if path in run.unsolved:
                rows = run.solve(calls)
                if path == learner.head:
                    rows = learner.learn_head(calls, rows)
                accepted = run.accept(path, rows)
                if in_block:
                    block.solved[path] = rows
                else:
                    yield accepted
            if not (run.unsolved or block.solved):
                return
            weight = run.advance(calls)
            if in_block:
                block.weights[path] = weight


def scratch_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """Estimate the disk space that `solve` needs for GPTQ's Hessians and the blocks' gradients."""
    widths = [
        min(model.weight(path).width for path in layers_within(block, model.layers))
        for block in single_blocks(model, batches[:1])
    ]
    gradients = mx.bfloat16.size * FISHER_TOKENS * sum(widths)
    return gradients + gptq.scratch_bytes(model, schemes, batches)


def memory_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """Estimate GPTQ's memory, and that of the largest block that can be learned."""
    needs = [
        _learning_bytes(map(model.weight, layers_within(block, model.layers)))
        for block in single_blocks(model, batches[:1])
    ]
    learning = max((x for x in needs if x <= usable_memory()), default=0)
    return learning + gptq.memory_bytes(model, schemes, batches)


def _with_whole_blocks(problem: Problem) -> Problem:
    """Mark all of a block as unsolved if an interrupted run wrote only some of its layers."""
    if not problem.resumed:
        return problem
    batches = [problem.statistics.batches[0], problem.statistics.batches[-1]]
    inputs = problem.model.schedule(batches).inputs
    again: dict[str, Scheme] = {}
    for block in single_blocks(problem.model, batches):
        if any(inputs[path] for path in layers_within(block, problem.schemes)):
            again |= {path: problem.resumed[path] for path in layers_within(block, problem.resumed)}
    finished = {path: weight for path, weight in problem.finished.items() if path not in again}
    return replace(problem, schemes={**problem.schemes, **again}, finished=finished)


def solve(problem: Problem) -> Iterator[QuantizedRows]:
    """Yield each layer whole, once its block has been learned."""
    problem = _with_whole_blocks(problem)
    training, held_out = split_batches(problem.statistics.batches)
    context = replace(problem.context, thorough=True)
    statistics = replace(problem.statistics, batches=training)
    problem = replace(problem, statistics=statistics, context=context)
    with (
        tempfile.TemporaryDirectory(dir=context.scratch) as folder,
        gptq.start_run(problem, context.ranks.share(held_out)) as run,
    ):
        learner = _Learner(run, Path(folder))
        yield from _solve_blocks(run, learner)
        yield from run.solve_unreached()
    learner.outcomes.tell(context.progress)
