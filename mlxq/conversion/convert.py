"""A conversion: the pipeline between a source in files and staged checkpoints, then an upload."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.conversion.adapter_merging import check_float_source, open_for_merging
from mlxq.conversion.commands import wider_command
from mlxq.conversion.disk_space import check_disk_space
from mlxq.conversion.draft_folder import check_draft_folder, stage_draft_folder, write_draft
from mlxq.conversion.forecast import forecast
from mlxq.conversion.identity import JobIdentity
from mlxq.conversion.options import ConvertOptions, options_for_each
from mlxq.conversion.planning import Planned, size_suffix
from mlxq.conversion.report import model_files, with_all_sizes
from mlxq.conversion.result import Result
from mlxq.conversion.run import run
from mlxq.conversion.sinks.checkpoint import CheckpointSink
from mlxq.conversion.source import ModelSource
from mlxq.conversion.stages.allocate import guess_allocation
from mlxq.conversion.stages.distill import check_can_distill
from mlxq.conversion.stages.fine_tune import FineTuneLost
from mlxq.conversion.start import (
    Size,
    plan_from_headers,
    plan_sizes,
    read_inputs,
    shared_options,
    source_of,
)
from mlxq.conversion.streaming import streaming_if_due
from mlxq.conversion.upload_repo import plan_before_converting, upload_converted
from mlxq.evaluation.baseline import WorseThanRounding
from mlxq.publishing.card.quality import PLOT, sizes_plot
from mlxq.quality.report import Report
from mlxq.runtime import Progress, QuantizationError, Silence
from mlxq.runtime.arguments import PathLike
from mlxq.runtime.clock import TimeEstimator
from mlxq.runtime.ranks import Ranks
from mlxq.source.open_model import OpenModel
from mlxq.storage.output.files import write_files
from mlxq.storage.output.overwriting import check_edits_survive
from mlxq.storage.output.staging import Stage, publish, staging


def _sizes(
    opened: OpenModel, each: Sequence[ConvertOptions], output: PathLike | None, several: bool
) -> list[Size]:
    """Give each size its folder. Several lie within `output`, and a single one is `output`."""
    sizes = []
    for options in each:
        name = f"{(opened.trained_on or opened).source.name}-{size_suffix(opened, options)}"
        folder = Path(output or "", name) if several else Path(output or name)
        sizes.append(Size(options, folder.expanduser().absolute()))
    return sizes


def _dry_run(opened: OpenModel, sizes: Sequence[Size], progress: Progress) -> list[Report]:
    options = shared_options(sizes)
    reports = []
    for planned in plan_sizes(opened, sizes, options.chosen_method, progress):
        plan = guess_allocation(planned.budget, progress) if planned.budget else planned.plan
        reports.append(planned.reporter.report(Result(plan, progress)))
    if not options.upload_repo:
        return reports
    uploads = plan_before_converting(opened, sizes, progress)
    return [replace(report, upload=x) for report, x in zip(reports, uploads, strict=True)]


def _stage_outputs(
    sizes: Sequence[Size], inputs: list[Path], ranks: Ranks, stack: ExitStack
) -> list[Stage]:
    if ranks.leads:
        return [stack.enter_context(staging(x.output, inputs, x.options.overwrite)) for x in sizes]
    # A rank that only helps shares no disk with the leader.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    return [stack.enter_context(staging(folder / x.output.name, [], False)) for x in sizes]


def _check_edits_survive(planned: Sequence[Planned]) -> None:
    for size in planned:
        opened = size.reporter.opened
        if size.reporter.output.exists():
            files = model_files(opened, size.plan)
            check_edits_survive(size.reporter.output, files, opened.public_name)


@contextmanager
def _discarding_on_failure(stages: Sequence[Stage]) -> Iterator[None]:
    """Drop staged work from which the same command would only come to the same failure."""
    try:
        yield
    except WorseThanRounding:
        raise
    except QuantizationError:
        for stage in stages:
            stage.discard()
        raise


@contextmanager
def _suggesting_width(
    opened: OpenModel, options: ConvertOptions, sizes: Sequence[Size]
) -> Iterator[None]:
    """Add the command that works to the refusal of a result that has lost its fine-tune."""
    try:
        yield
    except FineTuneLost as error:
        if error.bits is None:
            raise
        command = wider_command(opened, options, error.bits, sizes[0].output)
        raise FineTuneLost(f"{error}. This keeps it: `{command}`", error.bits) from None


def _run_pipeline(
    source: ModelSource,
    planned: Sequence[Planned],
    stages: Sequence[Stage],
    options: ConvertOptions,
    ranks: Ranks,
    progress: TimeEstimator,
) -> list[Result]:
    """Make the last checks that come before the long work, and do that work."""
    assert source.opened and source.calibration
    method = options.chosen_method
    distills = options.distill
    sharing_ranks = ranks.size if method.sequential or distills else 1
    plans = [size.plan for size in planned]
    sinks = []
    for size, stage in zip(planned, stages, strict=True):
        given = source.calibration.given
        identity = JobIdentity(source.opened, size.reporter.settings, given, sharing_ranks)
        identity.check_ranks_agree(size.plan, ranks)
        sinks.append(
            CheckpointSink(stage, source.opened, identity, source.float16, method, distills, ranks)
        )
    check_disk_space(source, plans, sinks, method, options.has_budget, distills, ranks)
    if distills:
        for plan in plans:
            check_can_distill(source.opened, plan)
    progress.expect(forecast(source.opened, plans, options))
    return run(
        source,
        plans,
        sinks,
        method=method,
        progress=progress,
        ranks=ranks,
        budget=planned[0].budget,
        distill_seed=(options.seed or 0) if distills else None,
        exact_errors=options.exact_errors,
        checks=options.has_smoke_check(len(plans)) and source.opened.task.runs_alone,
    )


def _finish_size(
    planned: Planned, result: Result, draft_stage: Stage | None, options: ConvertOptions
) -> Report:
    """Write the size's draft head, if it has one, and return its report."""
    reporter = planned.reporter
    draft_errors = None
    if draft_stage and planned.draft and result.plan.draft:
        draft_errors = write_draft(
            reporter.opened,
            planned.draft,
            result.plan.draft,
            draft_stage,
            options.chosen_method,
            options.exact_errors,
            result.log,
        )
        draft_stage.seal(replace(reporter.manifest, is_draft_head=True))
    return reporter.report(result, draft_errors)


def _seal(planned: Planned, result: Result, report: Report, stage: Stage) -> None:
    files = planned.reporter.files(result.plan, report)
    if plot := sizes_plot(report, public=False):
        files[PLOT] = plot
    write_files(stage.checkpoint, files)
    stage.seal(planned.reporter.manifest)


def _convert(
    opened: OpenModel,
    sizes: Sequence[Size],
    ranks: Ranks,
    progress: TimeEstimator,
    until_uploaded: ExitStack,
) -> list[Report]:
    options = shared_options(sizes)
    calibration, cache = read_inputs(opened, sizes, ranks, progress)
    if options.dry_run:
        return _dry_run(opened, sizes, progress)
    _ = opened.lineage  # A source whose own manifest cannot be read is refused now.
    if options.upload_repo and ranks.leads:
        plan_before_converting(opened, sizes, Silence())

    inputs = [opened.source.location, *options.input_paths]
    if opened.trained_on:
        inputs.append(opened.trained_on.source.location)
    with ExitStack() as stack:
        stages = _stage_outputs(sizes, inputs, ranks, stack)
        from_headers = plan_from_headers(opened, sizes, options.chosen_method)
        if ranks.leads:
            for size in from_headers:
                check_draft_folder(size.reporter.output, size.plan, options.overwrite)
            _check_edits_survive(from_headers)
        until_uploaded.enter_context(streaming_if_due(opened, sizes, from_headers, progress))
        opened.download()
        check_float_source(opened)
        planned = plan_sizes(opened, sizes, options.chosen_method, progress)
        draft_stages: list[Stage | None] = [None] * len(sizes)
        if ranks.leads:
            _check_edits_survive(planned)
            draft_stages = [
                stack.enter_context(
                    stage_draft_folder(size.output, x.plan, inputs, options.overwrite)
                )
                for size, x in zip(sizes, planned, strict=True)
            ]

        source = source_of(opened, options, calibration, cache)
        with _discarding_on_failure(stages), _suggesting_width(opened, options, sizes):
            results = _run_pipeline(source, planned, stages, options, ranks, progress)
            reports = [
                _finish_size(size, result, draft_stage, options)
                for size, result, draft_stage in zip(planned, results, draft_stages, strict=True)
            ]
        reports = with_all_sizes(reports, [size.output.name for size in sizes])
        if ranks.leads:
            for size, result, report, stage in zip(planned, results, reports, stages, strict=True):
                _seal(size, result, report, stage)
        ranks.gather(None)  # So that every rank ends well only if all of them do.
        if not ranks.leads:
            return reports
        publish([*stages, *filter(None, draft_stages)])
    return upload_converted(opened, sizes, reports, progress) if options.upload_repo else reports


def convert(
    source: PathLike,
    output: PathLike | None,
    bits: int | Sequence[int] | None,
    options: dict[str, Any],
    ranks: Ranks,
    progress: Progress,
) -> list[Report]:
    """Convert a source to each size of `bits`. `options` are the other fields of ConvertOptions."""
    several = isinstance(bits, Sequence)
    if isinstance(bits, Sequence):
        each = options_for_each(bits, options)
    else:
        each = [ConvertOptions(bits=bits, **options)]
    first = each[0]
    estimator = TimeEstimator(progress)
    opened = OpenModel(
        source, estimator, first.trust_remote_code, first.revision, omissions=first.omissions
    )
    if first.adapter is not None:
        opened, each = open_for_merging(opened, each, estimator)
    with ExitStack() as stack:
        reports = _convert(opened, _sizes(opened, each, output, several), ranks, estimator, stack)
    return reports if ranks.leads else [replace(report, output=None) for report in reports]
