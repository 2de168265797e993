"""A whole conversion, from the options to the upload."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.calibration.feed import LayerFeed
from mlxq.conversion.adapter_merging import check_float_source, open_for_merging
from mlxq.conversion.costs import estimate_costs
from mlxq.conversion.family import Family
from mlxq.conversion.inputs import Inputs, read_inputs
from mlxq.conversion.outputs import Output, publish_folders, reserve_folders, writing
from mlxq.conversion.planning import Planned, download, preview, size_suffix
from mlxq.conversion.report import short_digest
from mlxq.conversion.result import Result
from mlxq.conversion.sizes import Size, leading, resolve_sizes
from mlxq.conversion.stages.allocate import allocate, guess_allocation
from mlxq.conversion.stages.calibrate import calibrate
from mlxq.conversion.stages.distill import distill
from mlxq.conversion.stages.fine_tune import check_fine_tune_is_kept
from mlxq.conversion.stages.quantize import Target, quantize
from mlxq.conversion.stages.smoke_check import smoke_check
from mlxq.conversion.stages.verify import expected_tensors, measure_layers, verify_source
from mlxq.conversion.streaming import streaming_if_due
from mlxq.conversion.upload_repo import plan_before_converting, upload_converted
from mlxq.quality.report import Report
from mlxq.runtime import Progress, SourceError
from mlxq.runtime.arguments import PathLike
from mlxq.runtime.clock import TimeEstimator
from mlxq.runtime.progress import branches
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel
from mlxq.source.opening import OpenedSource, open_model


def convert(
    source: PathLike,
    output: PathLike | None,
    bits: int | Sequence[int | str] | None,
    options: dict[str, Any],
    ranks: Ranks,
    receiver: Progress,
) -> list[Report]:
    """Convert a source to each size of `bits`, and return their reports.

    Every rank takes the same steps. Only the leader verifies, publishes and uploads.

    Args:
        options: The other fields of `ConvertOptions`.
    """
    progress = TimeEstimator(receiver)

    # Resolve the options, open the source and plan. No weights are downloaded yet.
    is_family = isinstance(bits, Sequence)
    opened, sizes = _open(source, resolve_sizes(bits, options), progress)
    bound, planned = preview(opened, _with_outputs(opened, sizes, output, is_family), progress)
    sizes = [each.size for each in planned]
    given = leading(sizes).options
    inputs = read_inputs(bound, sizes, ranks, progress)
    if given.dry_run:
        reports = _dry_run(bound, inputs, planned, ranks, progress)
        return reports if ranks.leads else _without_outputs(reports)
    family = Family()
    if is_family and ranks.leads:
        family = Family.find(planned, short_digest(inputs.calibration.given), progress)
    if given.upload_repo and ranks.leads:
        plan_before_converting(planned, progress)
    kept = ranks.from_leader([folder.name for folder in family.finished])
    missing = [each for each in planned if each.size.output.name not in kept]

    with ExitStack() as streaming:
        made: list[Report] = []
        if missing:
            bound, made = _make(bound, inputs, missing, family, streaming, ranks, progress)
        if not ranks.leads:
            return _without_outputs(made)
        by_folder = {report.output: report for report in (*made, *family.update(made, progress))}
        reports = [by_folder[size.output] for size in sizes]
        if given.upload_repo:
            return upload_converted(bound, sizes, reports, progress)
        return reports


def _make(
    bound: BoundModel,
    inputs: Inputs,
    planned: list[Planned],
    family: Family,
    streaming: ExitStack,
    ranks: Ranks,
    progress: TimeEstimator,
) -> tuple[BoundModel, list[Report]]:
    """Write these sizes. Return the source, which is readable until `streaming` ends."""
    sizes = [each.size for each in planned]
    lead = leading(sizes)
    with ExitStack() as staging:
        stages = reserve_folders(bound, planned, ranks, staging)
        scratch = stages[0].scratch
        streaming.enter_context(streaming_if_due(bound, planned, scratch, progress))
        bound, planned = download(bound, planned, progress)
        check_float_source(bound)
        outputs = staging.enter_context(writing(bound, inputs.calibration, planned, stages, ranks))
        source_tensors = verify_source(bound, progress) if ranks.leads else None

        # Calibrate, allocate and quantize. All the sizes share this work.
        checks = lead.checks and bound.task.runs_alone
        calibrated = calibrate(bound, inputs, planned, scratch, ranks, progress, checks)
        feed = calibrated.feed
        plans = allocate(bound, inputs, planned, calibrated, scratch, ranks, progress)
        logs = branches(progress, [size.output.name for size in sizes])
        targets = [
            Target(plan, out.sink, log, size.options.distill)
            for plan, out, log, size in zip(plans, outputs, logs, sizes, strict=True)
        ]
        shares = quantize(bound.model, targets, lead.method, feed, ranks)

        # Distill and verify each size.
        results = []
        for size, out, target, share in zip(sizes, outputs, targets, shares, strict=True):
            plan, log = target.plan, target.log
            tuned = None
            if size.options.distill:
                data = calibrated.calibration
                tuned = distill(bound.model, data, size, plan, out.sink, ranks, log)
            result = Result(plan, log, share, source_tensors, tuned)
            results.append(_verify(bound, out, target, feed, result) if ranks.leads else result)
        if checks and ranks.leads:
            folders = [out.sink.folder for out in outputs]
            results = smoke_check(bound, sizes, folders, results, feed.recording, progress)

        # Report, and move the folders into place.
        digest = short_digest(inputs.calibration.given)
        reports = [
            replace(out.report(result), calibration_digest=digest)
            for out, result in zip(outputs, results, strict=True)
        ]
        reports = family.with_table(reports)
        publish_folders(outputs, results, reports, ranks)
    return bound, reports


def _open(
    source: PathLike, sizes: list[Size], progress: Progress
) -> tuple[OpenedSource, list[Size]]:
    """Open the source. With an adapter, its float source and settings may take its place."""
    options = sizes[0].options
    opened = open_model(
        source, progress, options.trust_remote_code, options.revision, omissions=sizes[0].omissions
    )
    return (opened, sizes) if options.adapter is None else open_for_merging(opened, sizes, progress)


def _with_outputs(
    opened: OpenedSource, sizes: Sequence[Size], output: PathLike | None, in_folder: bool
) -> list[Size]:
    """Give each size its folder: `output` itself, or one inside it if `in_folder` is set."""
    named = []
    for size in sizes:
        name = f"{(opened.trained_on or opened).source.name}-{size_suffix(opened, size)}"
        folder = Path(output or "", name) if in_folder else Path(output or name)
        named.append(replace(size, output=folder.expanduser().absolute()))
    return named


def _without_outputs(reports: Sequence[Report]) -> list[Report]:
    return [replace(report, output=None) for report in reports]


def _dry_run(
    bound: BoundModel, inputs: Inputs, planned: Sequence[Planned], ranks: Ranks, progress: Progress
) -> list[Report]:
    costs = None
    try:
        costs = estimate_costs(bound, inputs.calibration, planned, ranks)
    except SourceError as error:
        progress.note(f"The costs are not known, since mlxq {error}.")
    reports = []
    for each in planned:
        plan = guess_allocation(each.budget, progress) if each.budget else each.plan
        reports.append(replace(each.reporter.report(Result(plan, progress)), costs=costs))
    if not planned[0].size.options.upload_repo:
        return reports
    uploads = plan_before_converting(planned, progress)
    return [replace(report, upload=x) for report, x in zip(reports, uploads, strict=True)]


def _verify(
    bound: BoundModel, output: Output, target: Target, feed: LayerFeed, result: Result
) -> Result:
    """Have the stock library load a size, and measure its layers against the source."""
    size = output.planned.size
    expected = expected_tensors(bound.model, target, result.tuned)
    stock = output.sink.verify(expected, target.log)
    errors = measure_layers(bound.model, target, size.method, feed, size.options.exact_errors)
    check_fine_tune_is_kept(bound, expected, target.plan, size.method)
    return replace(result, errors=errors, stock=stock)
