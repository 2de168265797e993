"""The allocation stage: filling a size budget according to each layer's effect on the output."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import mlx.core as mx

from mlxq.calibration.cache import Entry
from mlxq.calibration.sensitivity import Sensitivity, floored, measure_sensitivity, rounding_losses
from mlxq.calibration.statistics import Statistics
from mlxq.conversion.inputs import Inputs
from mlxq.conversion.planning import Planned
from mlxq.conversion.stages.calibrate import Calibrated
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.method import Method
from mlxq.plan.budget import Budget, Choice
from mlxq.plan.plan import Plan
from mlxq.plan.rules import parse_scheme, scheme_text
from mlxq.runtime import Progress, SourceError, blaming
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.ranged import round_to_nearest
from mlxq.tensor.solvers.search import weighted_search


def _sensitivity(
    bound: BoundModel,
    inputs: Inputs,
    free: list[str],
    scratch: Path | None,
    progress: Progress,
) -> Sensitivity | None:
    """Measure these layers, or warn that this is impossible."""
    probe = bound.task.fisher_probe
    # A statistics file gets every layer, since a later run may leave other layers free.
    paths = list(bound.inventory.layers) if inputs.cache.is_persistent else free

    def compute() -> Entry:
        return dict(measure_sensitivity(bound.model, paths, batches, probe, scratch, progress))

    try:
        with blaming(SourceError, "cannot measure what each layer costs this model"):
            batches = inputs.calibration.for_sensitivity()
            columns = inputs.cache.get_or_compute("sensitivity", batches, compute, all_ranks=False)
            return floored({path: columns[path] for path in free}, bound.model)
    except SourceError as error:
        progress.warn(f"The budget is spread evenly over the layers, since mlxq {error}.")
        return None


def _measured_choices(
    bound: BoundModel,
    budget: Budget,
    sensitivity: Sensitivity,
    method: Method,
    statistics: Statistics,
    progress: Progress,
) -> dict[str, list[Choice]]:
    """Return each free layer's possible schemes, with their cost in bytes and in loss."""
    error_left = method.error_left(statistics)
    weights = by_layer(planned_tensors(bound.model, budget.plan), budget.plan)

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
    """Return the budget's largest plan if it fits, in which case nothing has to be measured."""
    if budget.settled:
        return budget.with_schemes(budget.settled)
    largest = budget.best_if_it_fits()
    if largest:
        outcome = "keeps the source's own widths" if budget.encodings else f"gets {largest.default}"
        progress.note(f"The budget is more than the model can fill, so it {outcome}.")
    return largest


def guess_allocation(budget: Budget, progress: Progress) -> Plan:
    """Return a plan of the right size, for a dry run, which reads no weights."""
    if largest := _largest_plan(budget, progress):
        return largest
    progress.note("This plan only shows the size. Choosing the real schemes needs the weights.")
    return budget.with_schemes(budget.fill(budget.guessed_choices()))


def allocate(
    bound: BoundModel,
    inputs: Inputs,
    planned: Sequence[Planned],
    calibrated: Calibrated,
    scratch: Path | None,
    ranks: Ranks,
    progress: Progress,
) -> list[Plan]:
    """Return the final plans. A budget is filled with the schemes that lose the least.

    All the budgets share one measurement. The leading rank chooses for all the ranks.
    """
    inputs = replace(inputs, calibration=calibrated.calibration)
    free = list(dict.fromkeys(path for x in planned if x.budget for path in x.budget.free))
    measured = cache(partial(_sensitivity, bound, inputs, free, scratch, progress))

    def choices(budget: Budget, method: Method) -> dict[str, list[Choice]]:
        if not (sensitivity := measured()):
            return budget.guessed_choices()
        statistics = calibrated.feed.statistics
        return _measured_choices(bound, budget, sensitivity, method, statistics, progress)

    def filled(budget: Budget, method: Method) -> Plan:
        if largest := _largest_plan(budget, progress):
            return largest
        schemes = budget.fill(choices(budget, method)) if ranks.leads else {}
        chosen = ranks.from_leader({path: scheme_text(x) for path, x in schemes.items()})
        return budget.with_schemes({path: parse_scheme(x, None) for path, x in chosen.items()})

    return [
        filled(replace(each.budget, plan=plan), each.size.method) if each.budget else plan
        for each, plan in zip(planned, calibrated.plans, strict=True)
    ]
