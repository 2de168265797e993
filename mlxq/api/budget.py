"""Filling a conversion's size budget, by what each layer's rounding costs the output."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.api.draft import is_for_draft
from mlxq.api.fit import room_for_weights, tell_of_fit
from mlxq.api.job import Job
from mlxq.api.reports import most_other_bytes
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.sensitivity import Sensitivity, floored, measure_sensitivity, rounding_losses
from mlxq.output.notebook import Entry
from mlxq.output.shards import Layout
from mlxq.plan.budget import Budget, Choice
from mlxq.plan.plan import Plan
from mlxq.plan.rules import parse_scheme, scheme_text
from mlxq.runtime import OptionError, SourceError, blaming
from mlxq.solvers.nearest import round_to_nearest
from mlxq.solvers.search import weighted_search
from mlxq.tensor.lazy import Encoding
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme


def _encodings(job: Job, paths: list[str]) -> dict[str, Encoding]:
    """How the source has quantized these layers. An adapter's update does gain from more bits."""
    if job.opened.adapter:
        return {}
    encodings = {path: job.inventory.layers[path].encoding for path in paths}
    return {path: own for path, own in encodings.items() if own and not own.is_float}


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

    asked = options.max_size, options.target_bpw, options.group_size
    budget = Budget(plan, free, size, *asked, _encodings(job, free))
    if options.fit is None:
        return budget
    return replace(budget, max_size=room_for_weights(job, plan, budget.least), may_fall_short=True)


def _sensitivity(job: Job, free: list[str], scratch: Path | None) -> Sensitivity:
    """A file gets that of every layer, since a later run may leave others free."""
    model, batches = job.opened.model, job.samples.for_sensitivity()
    paths = [*job.inventory.layers] if job.notebook.keeps else free

    def learn() -> Entry:
        return dict(
            measure_sensitivity(model, paths, batches, job.opened.task.jolt, scratch, job.progress)
        )

    columns = job.notebook.recall("sensitivity", batches, learn, False)
    return floored({path: columns[path] for path in free}, model)


def _error_left(job: Job) -> dict[str, float]:
    if not (measure := job.method.error_left):
        return {}

    def learn() -> Entry:
        shares = measure(job.opened.model, job.inventory.layers, job.statistics, job.progress)
        return {path: np.array([share]) for path, share in shares.items()}

    shares = job.notebook.recall("correlations", job.statistics.batches, learn, False)
    return {path: float(share[0]) for path, share in shares.items()}


def _measured(job: Job, budget: Budget, scratch: Path | None) -> dict[str, list[Choice]]:
    """On this rank alone."""
    model, method, progress, free = job.opened.model, job.method, job.progress, budget.free
    try:
        with blaming(SourceError, "cannot measure what each layer costs this model"):
            columns = _sensitivity(job, free, scratch)
    except SourceError as error:
        progress.warn(f"The budget is spread evenly over the layers, since mlxq {error}.")
        return budget.guessed_choices()
    left = _error_left(job)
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


def _filled(job: Job, budget: Budget, scratch: Path | None) -> Plan:
    if best := budget.best_if_it_fits():
        outcome = "keeps the source's own widths" if budget.encodings else f"gets {best.default}"
        job.progress.note(f"The budget is more than the model can fill, so it {outcome}.")
        return best
    if job.options.dry_run:
        job.progress.note("This plan only shows the size: the real one needs the weights.")
        return budget.with_schemes(budget.fill(budget.guessed_choices()))
    schemes = budget.fill(_measured(job, budget, scratch)) if job.ranks.leads else {}
    chosen = job.ranks.from_leader({path: scheme_text(scheme) for path, scheme in schemes.items()})
    return budget.with_schemes({path: parse_scheme(text, None) for path, text in chosen.items()})


def check_budget(job: Job, plan: Plan) -> None:
    """From headers alone, so that what is wrong with it is known before any work."""
    if job.options.has_budget:
        (budget := budget_for(job, plan)).check()
        if job.options.fit is not None:
            tell_of_fit(job, plan, budget.limit, budget.most)


def fill_budget(job: Job, plan: Plan, scratch: Path | None = None) -> Plan:
    """In a dry run the choice is a guess of the right size."""
    return _filled(job, budget_for(job, plan), scratch) if job.options.has_budget else plan
