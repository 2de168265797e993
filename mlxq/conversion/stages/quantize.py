"""The quantization stage: solving each plan's layers, and writing all its tensors to its sink.

Layers are solved as a `LayerFeed` makes them ready. Several plans advance together, so that each
tensor is read once for all of them.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.calibration.feed import LayerFeed, ReadyLayers
from mlxq.conversion.sinks.sink import Sink
from mlxq.conversion.stages.calibrate import calibrating
from mlxq.methods.driver import layers_by_rank, planned_tensors, solve_on_leader, solve_plan
from mlxq.methods.method import Method, SolveContext
from mlxq.methods.special_tokens import SpecialTokenCorrection
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.quality.layers import read_sample
from mlxq.runtime import Progress
from mlxq.runtime.progress import WithinStage
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.shared import once_for, shared

_RESUME_FILE = "float-pass.safetensors"


@dataclass(frozen=True)
class Target:
    """A plan, the sink for its tensors, and the log for its messages.

    Attributes:
        is_distilled: Distillation follows, so the method may take a few times as long.
    """

    plan: Plan
    sink: Sink
    log: Progress
    is_distilled: bool = False


class _Job:
    """The work on one target that an earlier run has not finished.

    Args:
        done: The tensors that the sink already has.
        is_single_pass: Layers that are only copied also wait for the feed.

    Attributes:
        unsolved: The layers to solve as the feed makes them ready.
        uncopied: The layers to copy as it does.
    """

    def __init__(
        self,
        model: LazyModel,
        target: Target,
        done: set[str],
        method: Method,
        context: SolveContext,
        correction: SpecialTokenCorrection | None,
        is_single_pass: bool,
    ) -> None:
        self._plan = plan = target.plan
        self._sink = target.sink
        self._method = method
        self._context = context
        self.unsolved = {path for path in plan.solved if parameter_name(path) not in done}
        self._finished: dict[str, LazyTensor] = {}
        if done and method.sequential:
            layers = target.sink.layers()
            self._finished = {k: x for k, x in layers.items() if parameter_name(k) in done}
        # The tensors that stay float or keep their codes.
        others = done | set(map(parameter_name, [*plan.solved, *plan.copies]))
        self._copied = {k: x for k, x in planned_tensors(model, plan).items() if k not in others}
        waiting = model.layers if is_single_pass else {}
        self.uncopied = {path for path in waiting if parameter_name(path) in self._copied}
        self.values_to_copy = sum(tensor.size for tensor in self._copied.values())
        self.values_left = self.values_to_copy + sum(model.weight(x).size for x in self.unsolved)
        self._correction = correction if correction and correction.path in self.unsolved else None
        if self._correction and not method.sequential:
            self.unsolved.remove(self._correction.path)

    def steps(self, model: LazyModel, ready: ReadyLayers) -> Generator[int, None, None]:
        """Copy and solve whatever is ready. Yield each step's values."""
        self.uncopied.difference_update(ready.paths)
        waiting = set(map(parameter_name, self.uncopied))
        copied = {name: self._copied.pop(name) for name in [*self._copied] if name not in waiting}
        yield from self._sink.copy(copied)
        plan = self._plan
        if not self._method.sequential:  # A sequential method runs the whole model.
            plan = plan.only(path for path in ready.paths if path in self.unsolved)
        solving = solve_plan(
            model,
            plan,
            self._method,
            ready.statistics,
            self._context,
            self._finished,
            self._correction,
        )
        with closing(solving):
            for solved in solving:
                self._sink.write(solved)
                yield solved.rows.shape[0] * solved.rows.shape[1]

    def finish(self, model: LazyModel) -> int:
        """Solve the layer that has to wait for all the others, if any. Return its size."""
        correction = self._correction
        if not correction:
            return 0
        path = correction.path
        self._context.progress.note(
            f"Rounding blurs the special tokens, so {path} is fitted to cancel their error."
        )
        if self._method.sequential:
            return 0
        weight = planned_tensors(model, self._plan)[parameter_name(path)]

        def solve() -> QuantizedTensor:
            return correction.solve(model, weight, self._sink.layers())

        self._sink.write(solve_on_leader(solve, self._plan, path, self._context.ranks))
        return weight.size


def _finish_together(steps: Mapping[_Job, Iterator[int]], progress: Progress) -> None:
    """Always advance the job with the most work left, so that all read about the same rows."""
    unfinished = list(steps)
    while unfinished:
        job = max(unfinished, key=lambda job: job.values_left)
        values = next(steps[job], None)
        if values is None:
            unfinished.remove(job)
        else:
            job.values_left -= values
            progress.advance(values)


def _ready_layers(
    feed: LayerFeed, paths: Iterable[str], is_distilled: bool
) -> Generator[ReadyLayers, None, None]:
    with calibrating(is_distilled):
        yield from feed.layers(list(paths))


def _samples(
    model: LazyModel, ready: ReadyLayers, targets: Sequence[Target]
) -> dict[str, mx.array]:
    quantized = {path for target in targets for path in target.plan.quantized}
    paths = [path for path in ready.paths if path in quantized]
    return {path: read_sample(ready.weights.get(path) or model.weight(path)) for path in paths}


def _quantize_together(
    model: LazyModel, targets: Sequence[Target], method: Method, feed: LayerFeed, ranks: Ranks
) -> list[list[int]]:
    def sharing(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        return shared(tensors, len(targets)) if len(targets) > 1 else dict(tensors)

    progress = targets[0].log
    first_sink = targets[0].sink
    unshared, model = model, replace(model, tensors=sharing(model.tensors))
    once = once_for(len(targets))
    with ExitStack() as stack:
        jobs = []
        for target in targets:
            sink = target.sink
            # A sequential method announces its own stages.
            log = target.log if method.sequential else WithinStage(target.log)
            context = SolveContext(
                log, ranks, sink.scratch, sink.check_space, sink.flush, once, target.is_distilled
            )
            done = stack.enter_context(sink.open(target.plan, log))
            with calibrating(target.is_distilled):
                correction = SpecialTokenCorrection.of(unshared, target.plan, feed.statistics)
            job = _Job(model, target, done, method, context, correction, feed.is_single_pass)
            jobs.append(job)
        unsolved = dict.fromkeys(
            path
            for target, job in zip(targets, jobs, strict=True)
            for path in target.plan.solved
            if path in job.unsolved
        )
        waiting = unsolved | dict.fromkeys(path for job in jobs for path in sorted(job.uncopied))
        if (file := first_sink.kept_file(_RESUME_FILE)) and file.exists():
            feed.resume(file, waiting, progress)

        if unsolved and not method.sequential:
            progress.stage("Quantizing", sum(job.values_left for job in jobs))
        else:
            progress.stage("Copying", sum(job.values_to_copy for job in jobs))
        is_distilled = any(target.is_distilled for target in targets)
        for ready in stack.enter_context(closing(_ready_layers(feed, waiting, is_distilled))):
            read = sharing({parameter_name(path): x for path, x in ready.weights.items()})
            with ExitStack() as running:
                part = replace(model, tensors=model.tensors | read)
                steps = {x: running.enter_context(closing(x.steps(part, ready))) for x in jobs}
                _finish_together(steps, progress)
            if feed.is_single_pass:
                feed.samples |= _samples(unshared, ready, targets)
            del read, part  # Free these weights before the feed reads the next ones.
            if point := feed.resume_point():
                for target in targets:
                    target.sink.flush()
                first_sink.keep(_RESUME_FILE, point.save)
        for job in jobs:
            progress.advance(job.finish(unshared))
    return [layers_by_rank(method, len(job.unsolved), ranks) for job in jobs]


def quantize(
    model: LazyModel,
    targets: Sequence[Target],
    method: Method,
    feed: LayerFeed,
    ranks: Ranks = ALONE,
) -> list[list[int]]:
    """Fill every target's sink, and return how many layers each rank solved for each target."""
    # A sequential method runs the model as it goes, so it takes one plan after another.
    groups = [[target] for target in targets] if method.sequential else [list(targets)]
    return [x for group in groups for x in _quantize_together(model, group, method, feed, ranks)]
