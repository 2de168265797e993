"""The evaluation that gives an uploaded card its figures."""

import copy
import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.evaluation.baseline import stock_rounding
from mlxq.evaluation.saving import saved_with
from mlxq.evaluation.scoring import open_checkpoints
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.methods.table import METHODS, RTN
from mlxq.model.arch.unused import Omissions
from mlxq.model.engine.model import LazyModel
from mlxq.quality.behaviour import PROBES_KEY, TASKS_KEY, ProbeResults
from mlxq.quality.metrics import BY_REPLY, Metrics, has_loss, main_metric
from mlxq.quality.probes.comparing import not_applicable
from mlxq.quality.report import PLACEHOLDER, Report, figure
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.runtime.arguments import PathLike
from mlxq.source.binding import BoundModel, download_and_bind
from mlxq.source.opening import OpenedSource, open_model
from mlxq.source.same_source import difference_from_source
from mlxq.storage.formats.source import REPORT
from mlxq.tasks.task import EvaluationRequest

# What a card shows of stock rounding, besides its main metric.
_BESIDE = ("top1", "ppl", BY_REPLY, PROBES_KEY)


def refuse_scoring_on_calibration(data: Path | None, calibration: Path | None) -> None:
    """Refuse to score on the calibration data, which would understate the loss."""
    if not (data and calibration and calibration.exists()):
        return
    if data.samefile(calibration) or filecmp.cmp(data, calibration, shallow=False):
        raise OptionError(f"{data} is the calibration data; score the card on other data")


def _differs_from_stock(report: Report) -> bool:
    method = METHODS.get(report.settings.get("method", ""), RTN)
    return bool(method.needs) or report.distillation is not None


def _probes(
    source: BoundModel, models: list[LazyModel], report: Report, request: EvaluationRequest
) -> list[ProbeResults]:
    if report.check and not report.check.get("source_works", True):
        return [not_applicable("the source does not predict text") for _ in models]
    return source.task.probe(source.model, models, request)


def _reusable(report: Report, request: EvaluationRequest) -> Metrics:
    """Return the saved evaluation if it is on the built-in data, like the one that is wanted."""
    saved = report.evaluation or {}
    return copy.deepcopy(saved) if has_loss(saved) and not (request.data or "data" in saved) else {}


def _lacks_probes(metrics: Metrics, source: OpenedSource, request: EvaluationRequest) -> bool:
    return request.probes and source.task.distills and PROBES_KEY not in metrics


def _is_complete(report: Report, source: OpenedSource, request: EvaluationRequest) -> bool:
    saved = _reusable(report, request)
    parts = [saved, saved.get("stock", {})] if _differs_from_stock(report) else [saved]
    return all(part and not _lacks_probes(part, source, request) for part in parts)


def _evaluate(
    source: BoundModel,
    models: Sequence[LazyModel],
    reports: Sequence[Report],
    request: EvaluationRequest,
    harness: TaskRequest | None,
) -> list[Report]:
    """Measure what the saved evaluations lack, and save them after each part."""
    evaluations = [_reusable(report, request) for report in reports]
    if any(evaluations):
        request.progress.note("Reusing the figures of an earlier evaluation.")
    ours = list(zip(models, evaluations, strict=True))
    compared = [
        pair for pair, report in zip(ours, reports, strict=True) if _differs_from_stock(report)
    ]
    stock = [(stock_rounding(source.model, model), x.get("stock", {})) for model, x in compared]

    with blaming(SourceError, "cannot run the models"):
        if unscored := [(model, metrics) for model, metrics in ours + stock if not metrics]:
            scores = source.task.evaluate(source.model, [x for x, _ in unscored], request)
            for (_, metrics), score in zip(unscored, scores, strict=True):
                metrics |= figure(score) | ({"data": PLACEHOLDER} if request.data else {})
        for number, ((_, metrics), (model, rounded)) in enumerate(
            zip(compared, stock, strict=True)
        ):
            beside = {key: rounded[key] for key in _BESIDE if key in rounded}
            metrics["stock"] = main_metric(rounded) | beside
            stock[number] = model, metrics["stock"]
        saved_with(reports, evaluations)
        if unprobed := [pair for pair in ours + stock if _lacks_probes(pair[1], source, request)]:
            probes = _probes(source, [x for x, _ in unprobed], reports[0], request)
            for (_, metrics), results in zip(unprobed, probes, strict=True):
                metrics[PROBES_KEY] = figure(results)
    if harness:
        saved_with(reports, evaluations)
        folders = [report.output for report in reports if report.output]
        scored_tasks = harness.scores(source, folders, request.progress)
        for metrics, tasks in zip(evaluations, scored_tasks, strict=True):
            metrics[TASKS_KEY] = figure(tasks)
    return saved_with(reports, evaluations)


def _opened(source: BoundModel, reports: Sequence[Report], progress: Progress) -> list[BoundModel]:
    return open_checkpoints(source, [x.output for x in reports if x.output], progress)


def with_evaluations(
    source: BoundModel,
    reports: Sequence[Report],
    request: EvaluationRequest,
    harness: TaskRequest | None,
) -> list[Report]:
    """Evaluate the sizes of a conversion, and save the figures in their reports."""
    if not harness and all(_is_complete(report, source, request) for report in reports):
        return list(reports)
    if not (source.source.is_downloaded or source.model.is_remote):
        source = download_and_bind(source, request.progress)
    models = [result.model for result in _opened(source, reports, request.progress)]
    return _evaluate(source, models, reports, request, harness)


def _with_siblings(report: Report) -> list[Report]:
    """Return the report, and those of its family's other sizes that are still next to it."""
    assert report.output
    others = [report.output.with_name(Path(size["name"]).name) for size in report.sizes or ()]
    reports = [Report.load(x) for x in others if x != report.output and (x / REPORT).exists()]
    listed = [(size["name"], size["bytes"]) for size in report.sizes or ()]
    return [report, *(x for x in reports if x.output and (x.output.name, x.output_bytes) in listed)]


def open_source_of(
    report: Report, source: PathLike, trust_remote_code: bool, progress: Progress
) -> OpenedSource:
    """Open the model that the user gave as a checkpoint's source, as the conversion opened it."""
    if "adapter" in report.settings:
        raise OptionError(f"{report.output} has an adapter merged in, so no --source can match it")
    is_recorded = (
        report.source.lower() in str(source).lower() and not Path(source).expanduser().exists()
    )
    revision = report.source_commit if is_recorded else None
    omissions = Omissions(bool(report.settings.get("text_only")), tolerated=True)
    return open_model(source, progress, trust_remote_code, revision, omissions=omissions)


def evaluate_later(
    opened: OpenedSource,
    given: Sequence[Report],
    request: EvaluationRequest,
    harness: TaskRequest | None,
) -> None:
    """Evaluate checkpoints and their other sizes, after checking that `opened` is their source."""
    progress = request.progress
    reports = list({x.output: x for report in given for x in _with_siblings(report)}.values())
    source = download_and_bind(opened, progress)
    results = _opened(source, reports, progress)
    for result, size_report in zip(results, reports, strict=True):
        if difference := difference_from_source(source, result, size_report, progress):
            raise SourceError(
                f"{source.folder} is not the source of {result.folder}: {difference}; give "
                f"--source the model that it was converted from, {size_report.source}"
            )
    models = [result.model for result in results]
    for number, report in enumerate(reports):
        if report.check is None and any(report.output == x.output for x in given):
            with blaming(SourceError, "cannot run the models"):
                [check] = source.task.smoke_check(source.model, [models[number]], progress)
            reports[number] = replace(report, check=figure(check))
    _evaluate(source, models, reports, request, harness)
