"""The quantization stage of the default, which solves layers as its float pass meets them."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from mlxq.calibration.float_pass import FloatPass, Milestone, ReadyLayers
from mlxq.calibration.grids import Grids
from mlxq.conversion.sinks.sink import Sink
from mlxq.conversion.stages.calibrate import calibrating
from mlxq.conversion.stages.quantize import Work, copied_tensors, finish_in_step, written
from mlxq.methods.driver import solve_plan
from mlxq.methods.method import Method, SolveContext
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.progress import WithinStage
from mlxq.tensor.names import parameter_name
from mlxq.tensor.shared import once_for, shared

_MILESTONE = "float-pass.safetensors"


def _ready_layers(
    float_pass: FloatPass, paths: set[str], distills: bool
) -> Generator[ReadyLayers, None, None]:
    with calibrating(distills):
        yield from float_pass.layers(paths)


def _resume(float_pass: FloatPass, sink: Sink, unsolved: set[str], progress: Progress) -> None:
    file = sink.kept_file(_MILESTONE)
    if file and file.exists():
        milestone = Milestone.load(file)
        if float_pass.resume(milestone, unsolved):
            progress.note(f"The calibration goes on after {milestone.block}.")
        else:
            progress.note("The calibration starts again, and reads the finished layers too.")


def _save_milestone(milestone: Milestone, sinks: Sequence[Sink]) -> None:
    for sink in sinks:
        sink.flush()
    sinks[0].keep(_MILESTONE, milestone.save)


def quantize_in_one_pass(
    model: LazyModel,
    plans: Sequence[Plan],
    sinks: Sequence[Sink],
    method: Method,
    float_pass: FloatPass,
    grids: Grids,
    distills: bool,
    logs: Sequence[Progress],
) -> list[list[int]]:
    """Fill every sink, and return what `quantize` does."""
    progress = logs[0]
    once = once_for(len(plans))
    contexts = [SolveContext(WithinStage(log), once=once) for log in logs]

    def solving(ready: ReadyLayers) -> Iterator[Work]:
        tensors = {parameter_name(path): weight for path, weight in ready.weights.items()}
        if len(plans) > 1:  # For a weight that is too large to be held.
            tensors = shared(tensors, len(plans))
        part = replace(model, tensors=tensors)
        statistics = replace(ready.statistics, grids=grids)
        for plan, sink, context, waiting in zip(plans, sinks, contexts, unsolved, strict=True):
            paths = [path for path in ready.weights if path in waiting]
            solved = solve_plan(part, plan.only(paths), method, statistics, context)
            yield Work(written(solved, sink), sum(ready.weights[path].size for path in paths))

    with ExitStack() as stack:
        unsolved = []
        copies = []
        source = replace(model, tensors=shared(model.tensors, len(plans)))
        for plan, sink, context in zip(plans, sinks, contexts, strict=True):
            done = stack.enter_context(sink.open(plan, context.progress))
            unsolved.append({path for path in plan.solved if parameter_name(path) not in done})
            copied = copied_tensors(source, plan, done)
            copies.append(Work(sink.copy(copied), sum(x.size for x in copied.values())))
        every_unsolved = set().union(*unsolved)
        _resume(float_pass, sinks[0], every_unsolved, progress)

        values = sum(model.weight(path).size for paths in unsolved for path in paths)
        progress.stage("Quantizing", values + sum(work.left for work in copies))
        finish_in_step(copies, progress)
        saved_block = None
        layers = stack.enter_context(closing(_ready_layers(float_pass, every_unsolved, distills)))
        for ready in layers:
            finish_in_step(list(solving(ready)), progress)
            milestone = float_pass.milestone()
            if milestone and milestone.block != saved_block:
                _save_milestone(milestone, sinks)
                saved_block = milestone.block
    return [[len(paths)] for paths in unsolved]
