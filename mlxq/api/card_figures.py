"""The evaluation that gives an uploaded card its figures."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.api.baseline import stock_rounding
from mlxq.api.evaluate import open_checkpoints
from mlxq.api.open_model import OpenModel
from mlxq.api.options import PathLike
from mlxq.api.same_source import check_same_source
from mlxq.arch.unused import Omissions
from mlxq.engine.model import LazyModel
from mlxq.formats.source import REPORT
from mlxq.methods.table import METHODS, PLAIN
from mlxq.output.files import write_whole
from mlxq.quality.measures import Figures, chief_figures
from mlxq.quality.report import PLACEHOLDER, Report, figure
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.tasks.task import Scoring


def refuse_scoring_on_calibration(data: Path | None, calibration: PathLike | None) -> None:
    """A model loses less on what it was calibrated on, so those figures would mislead."""
    other = Path(calibration).expanduser() if calibration else None
    if not (data and other and other.exists()):
        return
    if data.samefile(other) or filecmp.cmp(data, other, shallow=False):
        raise OptionError(f"{data} is the calibration data; score the card on other data")


def _differs_from_stock(report: Report) -> bool:
    method = METHODS.get(report.settings.get("method", ""), PLAIN)
    return method is not PLAIN or report.distillation is not None


def _evaluations(
    source: OpenModel, models: list[LazyModel], reports: Sequence[Report], scoring: Scoring
) -> list[Figures]:
    compared = [n for n, report in enumerate(reports) if _differs_from_stock(report)]
    baselines = [stock_rounding(source.model, models[n]) for n in compared]
    with blaming(SourceError, "cannot run the models"):
        scores = source.task.evaluate(source.model, models + baselines, scoring)
    for number, stock in zip(compared, scores[len(reports) :], strict=True):
        scores[number]["stock"] = chief_figures(stock)
    own_data = {"data": PLACEHOLDER} if scoring.data else {}
    return [figure(figures) | own_data for figures in scores[: len(reports)]]


def _saved_with(reports: Sequence[Report], evaluations: Sequence[Figures]) -> list[Report]:
    """A size that was not evaluated now loses its figures, which may be of other data."""
    by_size = {x.output_bytes: own for x, own in zip(reports, evaluations, strict=True)}
    results = []
    for report, own in zip(reports, evaluations, strict=True):
        assert report.output
        sizes = [size | {"evaluation": by_size.get(size["bytes"])} for size in report.sizes or ()]
        results.append(replace(report, evaluation=own, sizes=sizes or None))
        write_whole(report.output / REPORT, results[-1].to_json())
    return results


def _opened(source: OpenModel, reports: Sequence[Report], progress: Progress) -> list[OpenModel]:
    return open_checkpoints(source, [x.output for x in reports if x.output], progress)


def with_evaluations(
    source: OpenModel, reports: Sequence[Report], scoring: Scoring
) -> list[Report]:
    """Evaluate the sizes that a run has just written, and save the figures in their reports."""
    models = [result.model for result in _opened(source, reports, scoring.progress)]
    return _saved_with(reports, _evaluations(source, models, reports, scoring))


def _with_siblings(report: Report) -> list[Report]:
    """Return the report, and those of its run's other sizes that still lie beside it."""
    assert report.output
    others = [report.output.with_name(Path(size["name"]).name) for size in report.sizes or ()]
    reports = [Report.load(x) for x in others if x != report.output and (x / REPORT).exists()]
    return [report, *(other for other in reports if other.sizes == report.sizes)]


def open_source_of(
    report: Report, source: PathLike, trust_remote_code: bool, progress: Progress
) -> OpenModel:
    """Open what the user names as a checkpoint's source, as the conversion did."""
    if "adapter" in report.settings:
        raise OptionError(
            f"{report.output} holds an adapter, so no --source is what it was made from"
        )
    is_recorded = (
        report.source.lower() in str(source).lower() and not Path(source).expanduser().exists()
    )
    revision = report.source_commit if is_recorded else None
    omissions = Omissions(bool(report.settings.get("text_only")), tolerated=True)
    return OpenModel(source, progress, trust_remote_code, revision, omissions=omissions)


def evaluate_later(source: OpenModel, report: Report, scoring: Scoring) -> None:
    """Evaluate a checkpoint and its other sizes, once `source` is shown to be theirs."""
    progress, reports = scoring.progress, _with_siblings(report)
    results = _opened(source.download(), reports, progress)
    for result, own in zip(results, reports, strict=True):
        check_same_source(source, result, own, progress)
    models = [result.model for result in results]
    if report.check is None:
        with blaming(SourceError, "cannot run the models"):
            [check] = source.task.smoke_check(source.model, models[:1], progress)
        reports[0] = replace(report, check=figure(check))
    _saved_with(reports, _evaluations(source, models, reports, scoring))
