"""Filling a conversion's size budget, by what each layer's rounding costs the output."""

import tempfile
from functools import partial
from pathlib import Path

from mlxq.api.checkpoint import Sink, written_layers
from mlxq.api.draft import is_for_draft
from mlxq.api.job import Job
from mlxq.api.reports import most_other_bytes
from mlxq.methods.driver import by_layer, planned_tensors, solve_plan
from mlxq.methods.method import Workplace
from mlxq.methods.sensitivity import layer_losses, rounding_errors
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage
from mlxq.plan.budget import Budget, Choice
from mlxq.plan.plan import Plan
from mlxq.plan.rules import parse_scheme, scheme_text
from mlxq.runtime import OptionError
from mlxq.runtime.ranks import ALONE


def budget_for(job: Job, plan: Plan) -> Budget:
    """Over the layers that neither a rule nor the architecture has settled."""
    options = job.options
    rules = [rule for rule in options.rules if not is_for_draft(rule)]
    ruled = {path for rule in rules for path in rule.matching(plan.layers)}
    settled = ruled | job.opened.inventory.advice.keys() | {*plan.copies.values()}
    if not (free := [path for path in plan.solved if path not in settled]):
        raise OptionError("--layer settles every layer, which leaves a size budget no choice")

    def size(each: Plan) -> int:
        others = most_other_bytes(job, each) if options.max_size else 0
        return Layout(each.stored()).nbytes + others

    return Budget(plan, free, size, options.max_size, options.target_bpw, options.group_size)


def _measured(job: Job, budget: Budget, stage: Stage) -> dict[str, list[Choice]]:
    """From a trial on this rank alone, with each layer solved as if the others stayed float."""
    model, trial = job.opened.model, budget.trial_plan().only(budget.free)
    layout = Layout(trial.stored())
    stage.check_space(layout.nbytes)
    place = Workplace(job.progress, ALONE, stage.scratch, partial(stage.check_space, layout.nbytes))
    with tempfile.TemporaryDirectory(dir=stage.scratch) as name:
        with open_shards(folder := Path(name), layout) as writer:
            pieces = solve_plan(model, trial, job.method, job.statistics, place, apart=True)
            Sink(writer, trial, job.progress).write(pieces)
        tried, batches = written_layers(folder, trial), job.samples.for_sensitivity()
        losses = layer_losses(model, tried, batches, job.opened.task.scorer, job.progress)
    weights, sizes = by_layer(planned_tensors(model, trial), trial), job.statistics.importance
    return budget.choices(losses, lambda p, own: rounding_errors(weights[p], own, sizes.get(p)))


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
