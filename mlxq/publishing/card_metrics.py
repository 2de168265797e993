"""The evaluation that gives an uploaded card its figures."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.evaluation.baseline import stock_rounding
from mlxq.evaluation.scoring import open_checkpoints
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.methods.table import METHODS, RTN
from mlxq.model.arch.unused import Omissions
from mlxq.model.engine.model import LazyModel
from mlxq.quality.behaviour import PROBES_KEY, TASKS_KEY, ProbeResults
from mlxq.quality.metrics import BY_REPLY, Metrics, main_metric
from mlxq.quality.probes.comparing import not_applicable
from mlxq.quality.report import PLACEHOLDER, Report, figure
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.runtime.arguments import PathLike
from mlxq.source.binding import BoundModel, download_and_bind
from mlxq.source.opening import OpenedSource, open_model
from mlxq.source.same_source import difference_from_source
from mlxq.storage.formats.source import REPORT
from mlxq.storage.output.files import write_whole
from mlxq.tasks.task import EvaluationRequest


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


def _evaluations(
    source: BoundModel,
    models: list[LazyModel],
    reports: Sequence[Report],
    request: EvaluationRequest,
    harness: TaskRequest | None,
) -> list[Metrics]:
    compared = [n for n, report in enumerate(reports) if _differs_from_stock(report)]
    baselines = [stock_rounding(source.model, models[n]) for n in compared]
    with blaming(SourceError, "cannot run the models"):
        scores = source.task.evaluate(source.model, models + baselines, request)
        if source.task.distills:
            probes = _probes(source, models + baselines, reports[0], request)
            scores = [x | {PROBES_KEY: each} for x, each in zip(scores, probes, strict=True)]
    for number, stock in zip(compared, scores[len(reports) :], strict=True):
        beside = {key: stock[key] for key in ("top1", "ppl", BY_REPLY, PROBES_KEY) if key in stock}
        scores[number]["stock"] = main_metric(stock) | beside
    if harness:
        folders = [report.output for report in reports if report.output]
        for metrics, tasks in zip(
            scores, harness.scores(source, folders, request.progress), strict=False
        ):
            metrics[TASKS_KEY] = tasks
    own_data = {"data": PLACEHOLDER} if request.data else {}
    return [figure(metrics) | own_data for metrics in scores[: len(reports)]]


def _saved_with(reports: Sequence[Report], evaluations: Sequence[Metrics]) -> list[Report]:
    """Save the evaluations in the reports. A size that was not evaluated now loses its old one."""
    by_size = {x.output_bytes: metrics for x, metrics in zip(reports, evaluations, strict=True)}
    results = []
    for report, metrics in zip(reports, evaluations, strict=True):
        assert report.output
        sizes = [size | {"evaluation": by_size.get(size["bytes"])} for size in report.sizes or ()]
        results.append(replace(report, evaluation=metrics, sizes=sizes or None))
        write_whole(report.output / REPORT, results[-1].to_json())
    return results


def _opened(source: BoundModel, reports: Sequence[Report], progress: Progress) -> list[BoundModel]:
    return open_checkpoints(source, [x.output for x in reports if x.output], progress)


def with_evaluations(
    source: BoundModel,
    reports: Sequence[Report],
    request: EvaluationRequest,
    harness: TaskRequest | None,
) -> list[Report]:
    """Evaluate the sizes that a run has just written, and save the figures in their reports."""
    models = [result.model for result in _opened(source, reports, request.progress)]
    return _saved_with(reports, _evaluations(source, models, reports, request, harness))


def _with_siblings(report: Report) -> list[Report]:
    """Return the report, and those of the run's other sizes that are still next to it."""
    assert report.output
    others = [report.output.with_name(Path(size["name"]).name) for size in report.sizes or ()]
    reports = [Report.load(x) for x in others if x != report.output and (x / REPORT).exists()]
    return [report, *(other for other in reports if other.sizes == report.sizes)]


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
    opened: OpenedSource, report: Report, request: EvaluationRequest, harness: TaskRequest | None
) -> None:
    """Evaluate a checkpoint and its other sizes, after checking that `opened` is their source."""
    progress = request.progress
    reports = _with_siblings(report)
    source = download_and_bind(opened, progress)
    results = _opened(source, reports, progress)
    for result, size_report in zip(results, reports, strict=True):
        if difference := difference_from_source(source, result, size_report, progress):
            raise SourceError(
                f"{source.folder} is not the source of {result.folder}: {difference}; give "
                f"--source the model that it was converted from, {size_report.source}"
            )
    models = [result.model for result in results]
    if report.check is None:
        with blaming(SourceError, "cannot run the models"):
            [check] = source.task.smoke_check(source.model, models[:1], progress)
        reports[0] = replace(report, check=figure(check))
    _saved_with(reports, _evaluations(source, models, reports, request, harness))
