"""The quantization stage: solving each plan's layers, and handing all its tensors to its sink."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

from mlxq.calibration.statistics import Statistics
from mlxq.conversion.sinks.sink import Sink
from mlxq.methods.driver import layers_by_rank, planned_tensors, solve_plan
from mlxq.methods.method import Method, QuantizedRows, SolveContext
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.progress import WithinStage
from mlxq.runtime.ranks import Ranks
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name
from mlxq.tensor.shared import once_for, shared

# Copying is reported as a stage if it concerns more than this share of the parameters.
_NOTABLE_SHARE = 0.1


@dataclass(eq=False)
class Work:
    """One plan's work. Each of its `steps` does some, and yields how many of the values `left`."""

    steps: Iterator[int]
    left: int
    layers_by_rank: list[int] = field(default_factory=list)


def copied_tensors(model: LazyModel, plan: Plan, done: set[str]) -> dict[str, LazyTensor]:
    """Return the tensors that stay float or keep their codes, less those that are `done`."""
    others = done | set(map(parameter_name, [*plan.solved, *plan.copies]))
    return {name: x for name, x in planned_tensors(model, plan).items() if name not in others}


def written(runs: Iterable[QuantizedRows], sink: Sink) -> Iterator[int]:
    """Write each run of rows, and yield how many values it has."""
    for solved in runs:
        sink.write(solved)
        yield solved.rows.shape[0] * solved.rows.shape[1]


@contextmanager
def _begin(
    model: LazyModel,
    plan: Plan,
    sink: Sink,
    method: Method,
    statistics: Statistics,
    context: SolveContext,
    shares_stage: bool = False,
) -> Iterator[Work]:
    """Open the sink, and lay out the work that an earlier run has not finished.

    Args:
        shares_stage: The caller announces one stage for all the work of several plans.
    """
    with sink.open(plan, context.progress) as done:
        finished = {}
        if done:
            finished = {
                path: x for path, x in sink.layers().items() if parameter_name(path) in done
            }
        unsolved = plan.solved.keys() - finished
        copied = copied_tensors(model, plan, done)
        solving = solve_plan(model, plan, method, statistics, context, finished)

        to_copy = sum(tensor.size for tensor in copied.values())

        def steps() -> Iterator[int]:
            is_shown = shares_stage or to_copy > _NOTABLE_SHARE * plan.parameters
            if is_shown:
                context.progress.stage("Copying", to_copy)
            yield from (values for values in sink.copy(copied) if is_shown)
            yield from written(solving, sink)

        left = to_copy + sum(model.weight(path).size for path in unsolved)
        with closing(solving):
            yield Work(steps(), left, layers_by_rank(method, len(unsolved), context.ranks))


def finish_in_step(works: Sequence[Work], progress: Progress) -> None:
    """Let the one with the most left go on, so that all read about the same rows."""
    unfinished = list(works)
    while unfinished:
        work = max(unfinished, key=lambda work: work.left)
        values = next(work.steps, None)
        if values is None:
            unfinished.remove(work)
        else:
            work.left -= values
            progress.advance(values)


def quantize(
    model: LazyModel,
    plans: Sequence[Plan],
    sinks: Sequence[Sink],
    method: Method,
    statistics: Statistics,
    thorough: bool,
    ranks: Ranks,
    logs: Sequence[Progress],
) -> list[list[int]]:
    """Fill every sink, and return how many layers each rank solved for each.

    Several plans go in step, so that each tensor is read once for all of them. A sequential method
    runs the model as it goes, and so takes one plan after another.
    """
    contexts = [
        SolveContext(log, ranks, sink.scratch, sink.check_space, sink.flush, thorough=thorough)
        for sink, log in zip(sinks, logs, strict=True)
    ]
    works = []
    if method.sequential or len(plans) == 1:
        for plan, sink, context in zip(plans, sinks, contexts, strict=True):
            with _begin(model, plan, sink, method, statistics, context) as work:
                finish_in_step([work], context.progress)
            works.append(work)
        return [work.layers_by_rank for work in works]

    model = replace(model, tensors=shared(model.tensors, len(plans)))
    once = once_for(len(plans))
    with ExitStack() as stack:
        for plan, sink, context in zip(plans, sinks, contexts, strict=True):
            context = replace(context, progress=WithinStage(context.progress), once=once)
            begun = _begin(model, plan, sink, method, statistics, context, shares_stage=True)
            works.append(stack.enter_context(begun))
        logs[0].stage("Quantizing", sum(work.left for work in works))
        finish_in_step(works, logs[0])
    return [work.layers_by_rank for work in works]
