"""A conversion: source, plan, calibrate, solve, write, report, upload."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from mlxq.api.budget import fill_budget
from mlxq.api.checkpoint import check_disk, write_checkpoints
from mlxq.api.checks import examine, smoke_checks
from mlxq.api.convert_upload import plan_before_converting, upload_converted
from mlxq.api.draft_files import stage_beside, write_draft
from mlxq.api.forecast import forecast
from mlxq.api.job import Job, Part
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions, PathLike, options_for_each
from mlxq.api.reports import make_report, report_files, side_by_side
from mlxq.api.start import download, first_plan, make_jobs, size_suffix
from mlxq.api.study import study
from mlxq.api.tuning import check_tuning, tune_checkpoint, tuning_disk_bytes
from mlxq.api.verification import verify_source
from mlxq.hub.card_quality import PLOT, sizes_plot
from mlxq.output.files import write_files
from mlxq.output.staging import Stage, publish, staging
from mlxq.quality.report import Report
from mlxq.runtime import Progress, QuantizationError, Silence
from mlxq.runtime.clock import Clock
from mlxq.runtime.long_work import long_work
from mlxq.runtime.ranks import ALONE, Ranks


def _finish(part: Part, confirmed: int | None) -> dict[str, Any]:
    """What follows the solving of one checkpoint. Returns its report's fields."""
    job, plan, stage = part.job, part.plan, part.stage
    distillation, tuned = tune_checkpoint(job, plan, stage)
    found = examine(job, plan, tuned, stage, confirmed) if job.ranks.leads else {}
    if part.beside and plan.draft:
        found["layers"] += write_draft(job, plan, part.beside.checkpoint)
    return found | {"distillation": distillation}


def _seal(part: Part, report: Report) -> None:
    job, plot = part.job, sizes_plot(report, public=False)
    files = report_files(job, part.plan, report) | ({PLOT: plot} if plot else {})
    write_files(part.stage.checkpoint, files)
    part.stage.seal(job.manifest)
    if part.beside and part.plan.draft:
        part.beside.seal(replace(job.manifest, is_draft_head=True))


def _publish(parts: Sequence[Part], reports: Sequence[Report]) -> None:
    ranks = parts[0].job.ranks
    if ranks.leads:
        for part, report in zip(parts, reports, strict=True):
            _seal(part, report)
    ranks.gather(None)  # So that every rank ends well only if all of them do.
    if ranks.leads:
        publish([stage for part in parts for stage in (part.stage, part.beside) if stage])


def _convert(parts: Sequence[Part], clock: Clock) -> list[Report]:
    """Every rank takes the same steps, and the leader alone verifies and publishes."""
    opened, ranks = parts[0].job.opened, parts[0].job.ranks
    check_disk(parts, sum(tuning_disk_bytes(part.job, part.plan) for part in parts))
    for part in parts:
        check_tuning(part.job, part.plan)
    confirmed = verify_source(opened, clock) if ranks.leads else None
    clock.expect(forecast(planned := [(part.job, part.plan) for part in parts]))
    studied = []
    for part, (job, plan) in zip(parts, study(planned), strict=True):
        job.check_ranks_agree(plan)
        job = replace(job, progress=clock.branch(f"{job.output.name}: ")) if parts[1:] else job
        studied.append(replace(part, job=job, plan=fill_budget(job, plan, part.stage.scratch)))
    with ExitStack() as stack:
        for part in parts:  # The same job would fail in the same way.
            stack.enter_context(part.stage.discarded_on(QuantizationError))
        counts = write_checkpoints(studied)
        found = [_finish(part, confirmed) for part in studied]
    layers = [each["layers"] for each in found if ranks.leads]
    checks = smoke_checks(studied, layers, clock) if ranks.leads else [None] * len(parts)
    reports = [
        make_report(x.job, x.plan, **own, check=check, layers_by_rank=count if count[1:] else None)
        for x, own, check, count in zip(studied, found, checks, counts, strict=True)
    ]
    _publish(studied, reports := side_by_side(reports, [part.job.output.name for part in parts]))
    return reports


def _stages(jobs: Sequence[Job], stack: ExitStack) -> list[Stage]:
    if not jobs[0].ranks.leads:  # A rank that only helps shares no disk with the leader.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        return [stack.enter_context(staging(folder / job.output.name, [], False)) for job in jobs]
    inputs = [jobs[0].opened.source.location, *(x for job in jobs for x in job.options.input_paths)]
    return [stack.enter_context(staging(x.output, inputs, x.options.overwrite)) for x in jobs]


def _dry_run(jobs: Sequence[Job], clock: Clock) -> list[Report]:
    reports = [make_report(job, fill_budget(job, plan)) for job, plan in map(first_plan, jobs)]
    if not jobs[0].options.upload_repo:
        return reports
    plans = plan_before_converting(jobs, clock)
    return [replace(report, upload=plan) for report, plan in zip(reports, plans, strict=True)]


def _run(jobs: Sequence[Job], clock: Clock) -> list[Report]:
    if jobs[0].options.dry_run:
        return _dry_run(jobs, clock)
    _ = jobs[0].manifest  # A source's own manifest that cannot be read is refused now.
    uploads = jobs[0].options.upload_repo and jobs[0].ranks.leads
    if uploads:
        plan_before_converting(jobs, Silence())
    with ExitStack() as stack:
        stages = _stages(jobs, stack)
        download(jobs)
        parts = [
            Part(job, plan, stage, stack.enter_context(stage_beside(job, plan)))
            for (job, plan), stage in zip(map(first_plan, jobs), stages, strict=True)
        ]
        reports = _convert(parts, clock)
    return upload_converted(jobs, reports, clock) if uploads else reports


@overload
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Any,
) -> Report: ...


@overload
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: Sequence[int] = ...,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Any,
) -> list[Report]: ...


@long_work()
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: int | Sequence[int] | None = None,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Any,
) -> Report | list[Report]:
    """Write a quantized MLX checkpoint of a Hub model or a folder, and return the report.

    Args:
        output: The folder to create. By default `./NAME-4bit`.
        bits, group_size: 4 and 64 by default. A list of `bits` gives a list of reports, and a
            checkpoint for each, as `NAME-3bit` within `output`.
        distributed: Share the work with the other ranks that `mlx.launch` started, all of which
            must make the same call. Without it, this process works alone.
        options: Any other field of `ConvertOptions`.

    Example:
        >>> report = convert_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> report.bits_per_weight, report.check["kl"]  # doctest: +SKIP
    """
    options, several = options | {"group_size": group_size}, isinstance(bits, Sequence)
    if isinstance(bits, Sequence):
        sizes = options_for_each(bits, options)
    else:
        sizes = [ConvertOptions(bits=bits, **options)]
    asked, clock = sizes[0], Clock(progress or Progress())
    ranks = Ranks.launched() if distributed else ALONE
    opened = OpenModel(
        source,
        clock,
        asked.trust_remote_code,
        asked.revision,
        asked.adapter,
        omissions=asked._omissions,
    )
    names = [f"{opened.source.name}-{size_suffix(opened, size)}" for size in sizes]
    outputs = (
        [Path(output or "", name) for name in names] if several else [Path(output or names[0])]
    )
    outputs = [path.expanduser().absolute() for path in outputs]
    reports = _run(make_jobs(opened, list(zip(sizes, outputs, strict=True)), ranks, clock), clock)
    return reports if several else reports[0]
