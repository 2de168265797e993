"""The allocation stage: filling a size budget, by what each layer's rounding costs the output."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxq.calibration.cache import Entry
from mlxq.calibration.sensitivity import Sensitivity, floored, measure_sensitivity, rounding_losses
from mlxq.calibration.statistics import Statistics
from mlxq.conversion.source import ModelSource
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.method import Method
from mlxq.plan.budget import Budget, Choice
from mlxq.plan.plan import Plan
from mlxq.plan.rules import parse_scheme, scheme_text
from mlxq.runtime import Progress, SourceError, blaming
from mlxq.runtime.ranks import Ranks
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.ranged import round_to_nearest
from mlxq.tensor.solvers.search import weighted_search


def _sensitivity(
    source: ModelSource, free: list[str], scratch: Path | None, progress: Progress
) -> Sensitivity:
    assert source.opened and source.calibration
    batches = source.calibration.for_sensitivity()
    probe = source.opened.task.fisher_probe
    # A file gets every layer's, since a later run may leave others free.
    paths = list(source.opened.inventory.layers) if source.cache.is_persistent else free

    def compute() -> Entry:
        return dict(measure_sensitivity(source.model, paths, batches, probe, scratch, progress))

    columns = source.cache.get_or_compute("sensitivity", batches, compute, all_ranks=False)
    return floored({path: columns[path] for path in free}, source.model)


def _measured_choices(
    source: ModelSource,
    budget: Budget,
    method: Method,
    statistics: Statistics,
    scratch: Path | None,
    progress: Progress,
) -> dict[str, list[Choice]]:
    """Return each free layer's schemes, with what they cost in bytes and in loss."""
    try:
        with blaming(SourceError, "cannot measure what each layer costs this model"):
            sensitivity = _sensitivity(source, budget.free, scratch, progress)
    except SourceError as error:
        progress.warn(f"The budget is spread evenly over the layers, since mlxq {error}.")
        return budget.guessed_choices()
    error_left = method.error_left(statistics)
    weights = by_layer(planned_tensors(source.model, budget.plan), budget.plan)

    def losses(path: str, schemes: list[Scheme]) -> list[float]:
        importance = None
        if path in statistics.importance:
            importance = statistics.importance[path].mean(0)
            mx.eval(importance)

        def solve(rows: mx.array, scheme: Scheme) -> QuantizedTensor:
            if method.needs:
                return weighted_search(rows, scheme, importance)
            return round_to_nearest(rows, scheme)

        progress.advance()
        columns = sensitivity[path] * error_left.get(path, 1)
        return rounding_losses(weights[path], schemes, columns, solve)

    progress.stage("Trying widths", len(budget.free))
    return budget.choices(losses)


def _largest_plan(budget: Budget, progress: Progress) -> Plan | None:
    """Return the budget's largest plan, if that fits, so that nothing need be measured."""
    largest = budget.best_if_it_fits()
    if largest:
        outcome = "keeps the source's own widths" if budget.encodings else f"gets {largest.default}"
        progress.note(f"The budget is more than the model can fill, so it {outcome}.")
    return largest


def guess_allocation(budget: Budget, progress: Progress) -> Plan:
    """Return a plan of the right size, for a dry run, which reads no weights."""
    if largest := _largest_plan(budget, progress):
        return largest
    progress.note("This plan only shows the size: the real one needs the weights.")
    return budget.with_schemes(budget.fill(budget.guessed_choices()))


def allocate(
    source: ModelSource,
    plan: Plan,
    budget: Budget,
    method: Method,
    statistics: Statistics,
    scratch: Path | None,
    ranks: Ranks,
    progress: Progress,
) -> Plan:
    """Return the plan with the schemes of least loss that fill the budget. The leader chooses."""
    budget = replace(budget, plan=plan)
    if largest := _largest_plan(budget, progress):
        return largest
    schemes = {}
    if ranks.leads:
        schemes = budget.fill(
            _measured_choices(source, budget, method, statistics, scratch, progress)
        )
    chosen = ranks.from_leader({path: scheme_text(scheme) for path, scheme in schemes.items()})
    return budget.with_schemes({path: parse_scheme(text, None) for path, text in chosen.items()})
