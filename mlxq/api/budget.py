"""Filling a conversion's size budget, by what each layer's rounding costs the output."""

import mlx.core as mx

from mlxq.api.draft import is_for_draft
from mlxq.api.job import Job
from mlxq.api.reports import most_other_bytes
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.sensitivity import measure_sensitivity, rounding_losses
from mlxq.output.shards import Layout
from mlxq.output.staging import Stage
from mlxq.plan.budget import Budget, Choice
from mlxq.plan.plan import Plan
from mlxq.plan.rules import parse_scheme, scheme_text
from mlxq.runtime import OptionError, SourceError, blaming
from mlxq.solvers.nearest import round_to_nearest
from mlxq.solvers.search import weighted_search
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme


def budget_for(job: Job, plan: Plan) -> Budget:
    """Over the layers that neither a rule nor the architecture has settled."""
    options = job.options
    rules = [rule for rule in options.rules if not is_for_draft(rule)]
    ruled = {path for rule in rules for path in rule.matching(plan.layers)}
    settled = ruled | job.inventory.advice.keys() | {*plan.copies.values()}
    if not (free := [path for path in plan.solved if path not in settled]):
        raise OptionError("--layer settles every layer, which leaves a size budget no choice")

    def size(each: Plan) -> int:
        others = most_other_bytes(job, each) if options.max_size else 0
        return Layout(each.stored()).nbytes + others

    return Budget(plan, free, size, options.max_size, options.target_bpw, options.group_size)


def _measured(job: Job, budget: Budget, stage: Stage) -> dict[str, list[Choice]]:
    """On this rank alone."""
    model, method, progress, free = job.opened.model, job.method, job.progress, budget.free
    batches, jolt = job.samples.for_sensitivity(), job.opened.task.jolt
    try:
        with blaming(SourceError, "cannot measure what each layer costs this model"):
            columns = measure_sensitivity(model, free, batches, jolt, stage.scratch, progress)
    except SourceError as error:
        progress.warn(f"The budget is spread evenly over the layers, since mlxq {error}.")
        return budget.guessed_choices()
    left = method.error_left(model, free, job.statistics, progress) if method.error_left else {}
    weights = by_layer(planned_tensors(model, budget.plan), budget.plan)

    def losses(path: str, schemes: list[Scheme]) -> list[float]:
        importance = job.statistics.importance.get(path)
        mx.eval(sizes := None if importance is None else importance.mean(0))

        def solve(rows: mx.array, scheme: Scheme) -> QuantizedTensor:
            return (
                weighted_search(rows, scheme, sizes)
                if method.needs
                else round_to_nearest(rows, scheme)
            )

        progress.advance()
        return rounding_losses(weights[path], schemes, columns[path] * left.get(path, 1), solve)

    progress.stage("Trying widths", len(free))
    return budget.choices(losses)


def fill_budget(job: Job, plan: Plan, stage: Stage | None) -> Plan:
    """Without a stage, for a dry run, the choice is a guess of the right size."""
    if not job.options.has_budget:
        return plan
    budget = budget_for(job, plan)
    if best := budget.best_if_it_fits():
        job.progress.note(f"The budget is more than the model can fill, so it gets {best.default}.")
        return best
    if stage is None:
        job.progress.note("This plan only shows the size: the real one needs the weights.")
        return budget.with_schemes(budget.fill(budget.guessed_choices()))
    schemes = budget.fill(_measured(job, budget, stage)) if job.ranks.leads else {}
    chosen = job.ranks.from_leader({path: scheme_text(scheme) for path, scheme in schemes.items()})
    return budget.with_schemes({path: parse_scheme(text, None) for path, text in chosen.items()})
