"""What a run learns from the source's values, before it solves anything."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxq.api.job import Job
from mlxq.api.plans import narrows, with_draft
from mlxq.methods.grids import find_grids, tell_of_grids
from mlxq.methods.statistics import gather_statistics
from mlxq.methods.table import PLAIN
from mlxq.plan.plan import Plan
from mlxq.plan.planner import with_dtype
from mlxq.plan.precision import NEAR_OVERFLOW, largest_weight
from mlxq.runtime import SourceError, blaming
from mlxq.tensor.dtypes import dtype_name


def _calibrate(job: Job, paths: Collection[str]) -> Job:
    """With its statistics for these layers, or with the plain method if the model cannot be run."""
    job = replace(job, samples=job.samples.reaching(paths))
    options, method = job.options, job.method
    needs = {*method.needs} if paths else set()
    # The report and a budget weigh errors by their importance.
    needs |= {"importance"} if needs or options.must_run_the_model else set()
    needs |= {"peak"} if narrows(job) else set()
    try:
        with blaming(SourceError, "cannot run the model on the calibration data"):
            found = gather_statistics(
                job.opened.model, job.samples, needs, job.progress, job.notebook
            )
    except SourceError as error:
        if job.samples.given or options.must_run_the_model:
            raise
        if options.calibrates and paths:
            job.progress.warn(
                f"The model cannot be probed ({error}), so its weights are rounded to nearest, as "
                f"by --method {PLAIN.name}."
            )
        return replace(job, method=PLAIN)
    return replace(job, statistics=found)


def study(planned: Sequence[tuple[Job, Plan]]) -> list[tuple[Job, Plan]]:
    """Look at the source once for all the jobs, which differ in their size alone."""
    job = max(planned, key=lambda pair: len(pair[1].solved))[0]
    model, streamed = job.opened.model, job.opened.binding.streamed
    paths = list(dict.fromkeys(path for _, plan in planned for path in plan.solved))
    costly = {path for path in paths if f"{path}.weight" not in streamed}
    grids = find_grids({path: model.weight(path) for path in paths}, costly)
    keeps_grids = job.options.method != PLAIN.name
    for _, plan in () if job.options.has_budget else planned:
        tell_of_grids(plan, grids, keeps_grids, job.progress)
    job.notebook.check_source(job.opened.digest)
    job = _calibrate(job, paths)
    statistics = replace(job.statistics, grids=grids if keeps_grids else {})
    learned: dict[str, Any] = dict(samples=job.samples, method=job.method, statistics=statistics)
    dtype = _safe_dtype(job)
    return [(replace(own, **learned), _cast(own, plan, dtype)) for own, plan in planned]


def _safe_dtype(job: Job) -> mx.Dtype | None:
    """For a float32 source."""
    if not narrows(job):
        return None
    peak = max(largest_weight(job.opened.model.tensors.values()), job.statistics.peak)
    dtype = mx.bfloat16 if peak > NEAR_OVERFLOW else mx.float16
    why = f", as values of {peak:.3g} endanger float16" * (peak > NEAR_OVERFLOW)
    job.progress.note(f"Casting the float32 source to {dtype_name(dtype)}{why}.")
    return dtype


def _cast(job: Job, plan: Plan, dtype: mx.Dtype | None) -> Plan:
    if dtype is None or dtype == plan.dtype:
        return plan
    return with_draft(job, with_dtype(plan, job.opened.inventory, dtype))
