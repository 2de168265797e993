"""A conversion: source, plan, calibrate, solve, write, report, upload."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.api.budget import budget_for, fill_budget
from mlxq.api.checkpoint import check_disk, write_checkpoint
from mlxq.api.checks import examine
from mlxq.api.draft import find_draft
from mlxq.api.draft_files import stage_beside, write_draft
from mlxq.api.job import Job
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions, PathLike
from mlxq.api.plans import (
    calibrate,
    look_for_grids,
    plan_from_headers,
    refuse_early,
    repacks,
    settle_dtype,
)
from mlxq.api.reports import make_report, report_files
from mlxq.api.tuning import check_tuning, tune_checkpoint, tuning_disk_bytes
from mlxq.api.verification import verify_source
from mlxq.hub.upload import check_access, upload_model
from mlxq.output.files import write_files
from mlxq.output.staging import Stage, check_output, staging
from mlxq.plan.plan import Plan
from mlxq.quality.report import Report
from mlxq.runtime import Progress, QuantizationError, Silence
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.ranks import Ranks


def _default_output(opened: OpenModel, options: ConvertOptions) -> str:
    scheme = options.scheme
    suffix = f"{scheme.bits}bit" if scheme.is_integer else scheme.dtype
    if options.has_budget:
        suffix = str(options.max_size or f"{options.target_bpw:g}bpw").replace(" ", "")
    elif options.dequantize:
        suffix = "float"
    elif repacks(opened, options) and not options.names_a_scheme:
        suffix = "mlx"
    return f"{opened.source.name}-{suffix}"


def _first_plan(job: Job) -> tuple[Job, Plan]:
    job = replace(job, draft=find_draft(job.opened, job.options, job.progress))
    plan = plan_from_headers(job)
    if job.options.has_budget:
        budget_for(job, plan).check()
    return job, plan


def _download(job: Job) -> None:
    """Only after a second model, made of the headers alone, has been planned without objection."""
    if not job.opened.source.is_downloaded:
        _, plan = _first_plan(replace(job, opened=job.opened.twin(), progress=Silence()))
        if plan.draft and not plan.holds_draft and job.ranks.leads:
            check_output(job.draft_folder, [], job.options.overwrite)
    job.opened.download()


def _convert(job: Job, plan: Plan, stage: Stage, beside: Stage | None) -> Report:
    """Every rank takes the same steps, and the leader alone verifies and publishes."""
    opened, ranks = job.opened, job.ranks
    check_disk(job, plan, stage, tuning_disk_bytes(job, plan))
    check_tuning(job, plan)
    confirmed = verify_source(opened, job.progress) if ranks.leads else None
    job = calibrate(look_for_grids(job, plan), plan)
    plan = settle_dtype(job, plan)
    job.check_ranks_agree(plan)
    plan = fill_budget(job, plan, stage)
    with stage.discarded_on(QuantizationError):  # The same job would fail in the same way.
        counts = write_checkpoint(job, plan, stage)
        distillation, tuned = tune_checkpoint(job, plan, stage)
        found = examine(job, plan, tuned, stage, confirmed) if ranks.leads else {}
        if ranks.leads:
            found["layers"] += write_draft(job, plan, (beside or stage).checkpoint)
    by_rank = counts if counts[1:] else None
    report = make_report(job, plan, **found, distillation=distillation, layers_by_rank=by_rank)
    if ranks.leads:
        write_files(stage.checkpoint, report_files(job, plan, report))
    ranks.gather(None)  # So that every rank ends well only if all of them do.
    if ranks.leads:
        stage.publish()
    if beside:
        beside.publish()
    return report


def _run(job: Job, stage: Stage) -> Report:
    _download(job)
    job, plan = _first_plan(job)
    with stage_beside(job, plan) as beside:
        return _convert(job, plan, stage, beside)


@bounded_cache()
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write a quantized MLX checkpoint of a Hub model or a folder, and return the report.

    Args:
        output: The folder to create. By default `./NAME-4bit`.
        bits, group_size: 4 and 64 by default.
        options: Any other field of `ConvertOptions`.

    Example:
        >>> report = convert_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> report.bits_per_weight, report.check["kl"]  # doctest: +SKIP
    """
    asked = ConvertOptions(bits=bits, group_size=group_size, **options)
    progress, ranks = progress or Progress(), Ranks.launched()
    opened = OpenModel(source, progress, asked.trust_remote_code, asked.revision, asked.adapter)
    refuse_early(opened, asked)
    target = Path(output or _default_output(opened, asked)).expanduser().absolute()
    samples = opened.task.samples(asked._sampling(lambda: opened.bind().model, progress, ranks))
    job = Job(opened, asked, target, samples, ranks, progress, asked._method)
    if asked.dry_run:
        job, plan = _first_plan(job)
        return make_report(job, fill_budget(job, plan, None))
    if not ranks.leads:  # A rank that only helps shares no disk with the leader.
        with tempfile.TemporaryDirectory() as name, staging(Path(name, "out"), [], False) as stage:
            return _run(job, stage)
    inputs = [opened.source.location, *asked.input_paths]
    check_output(target, inputs, asked.overwrite)
    if asked.upload_repo:
        check_access(asked.upload_repo, asked.private)
    with staging(target, inputs, asked.overwrite) as stage:
        report = _run(job, stage)
    if asked.upload_repo and report.settings.get("draft") == "beside":
        command = shlex.join(["mlxq", "upload", str(job.draft_folder), f"{asked.upload_repo}-mtp"])
        progress.note(f"The draft head needs a repo of its own: {command}")
    if asked.upload_repo:
        return replace(report, url=upload_model(target, asked.upload_repo, asked.private))
    return report
