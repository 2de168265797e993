"""What a run learns from the source's values, before it solves anything."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxq.api.float16 import Headroom, insist_on_float16, measure_headroom
from mlxq.api.job import Job
from mlxq.api.options import ConvertOptions
from mlxq.api.plans import narrows, with_draft
from mlxq.methods.grids import find_grids, tell_of_grids
from mlxq.methods.statistics import gather_statistics
from mlxq.methods.table import PLAIN
from mlxq.plan.plan import Plan
from mlxq.plan.planner import with_dtype
from mlxq.runtime import SourceError, blaming


@contextmanager
def calibrating(options: ConvertOptions) -> Iterator[None]:
    """Around runs of the model on calibration data. No other method takes over if they fail."""
    try:
        with blaming(SourceError, "it does not run on the calibration data"):
            yield
    except SourceError as error:
        remedy = f"--method {PLAIN.name} rounds to nearest without calibration"
        if options.has_budget or options.distill:
            remedy += ", if it has neither a budget nor --distill"
        raise SourceError(f"cannot calibrate this model: {error}; {remedy}") from error


def _calibrate(job: Job, paths: Collection[str]) -> Job:
    """Gather the statistics that the job needs for these layers."""
    job = replace(job, samples=job.samples.reaching(paths))
    needs = {*job.method.needs} if paths else set()
    if needs or job.options.must_run_the_model:
        needs.add("importance")  # The report and a budget weigh errors by it.
    if needs and narrows(job):
        needs.add("peak")
    with calibrating(job.options):
        found = gather_statistics(job.opened.model, job.samples, needs, job.progress, job.notebook)
    return replace(job, statistics=found)


def tries_float16(job: Job, plan: Plan) -> bool:
    """Whether the model is run in float16: always after a cast, and else if it is run at all."""
    if job.opened.architecture.always_float16:
        return True
    if plan.dtype != mx.float16:
        return False
    tensors = job.opened.model.tensors
    is_cast = any(tensors[name].dtype != spec.dtype for name, spec in plan.tensors.items())
    return is_cast or job.options.has_smoke_check() or job.options.must_run_the_model


def _safe_dtype(job: Job, headroom: Headroom) -> mx.Dtype:
    """float16 or bfloat16, where the user has not chosen."""
    if narrows(job):
        danger = replace(headroom, peak=max(headroom.peak, job.statistics.peak)).danger
        if not danger:
            job.progress.note("Casting the float32 source to float16.")
            return mx.float16
        job.progress.note(f"Casting the float32 source to bfloat16. As for float16, {danger}.")
        return mx.bfloat16
    if not headroom.failure:
        return mx.float16
    job.progress.note(f"Casting the source to bfloat16: in float16, {headroom.failure}.")
    return mx.bfloat16


def _cast(job: Job, plan: Plan, dtype: mx.Dtype | None) -> Plan:
    if dtype == plan.dtype:
        return plan
    return with_draft(job, with_dtype(plan, job.opened.inventory, dtype))


def study(planned: Sequence[tuple[Job, Plan]]) -> list[tuple[Job, Plan]]:
    """Look at the source once for all the jobs, which differ in their size alone."""
    job, fullest = max(planned, key=lambda pair: len(pair[1].solved))
    model, streamed = job.opened.model, job.opened.binding.streamed
    paths = list(dict.fromkeys(path for _, plan in planned for path in plan.solved))
    costly = {path for path in paths if f"{path}.weight" not in streamed}
    grids = find_grids({path: model.weight(path) for path in paths}, costly)
    keeps_grids = job.method is not PLAIN
    if not job.options.has_budget:
        for _, plan in planned:
            tell_of_grids(plan, grids, keeps_grids, job.progress)
    job.notebook.check_source(job.opened.digest)

    headroom, dtype = None, fullest.dtype
    if tries_float16(job, fullest):
        headroom = measure_headroom(job.opened, job.progress, reads_weights=narrows(job))
    is_fixed = job.options.dtype or job.opened.architecture.always_float16
    if headroom and is_fixed:
        insist_on_float16(job.opened.task, headroom, job.progress)
    job = _calibrate(job, paths)
    if headroom and not is_fixed:
        dtype = _safe_dtype(job, headroom)

    statistics = replace(job.statistics, grids=grids if keeps_grids else {})
    learned: dict[str, Any] = dict(samples=job.samples, statistics=statistics)
    return [(replace(own, **learned), _cast(own, plan, dtype)) for own, plan in planned]
