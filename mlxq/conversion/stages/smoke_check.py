"""The smoke check: a short comparison of each result's outputs with its source's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.conversion.result import Result
from mlxq.conversion.sizes import Size
from mlxq.evaluation.baseline import refuse_if_worse_than_rounding, stock_rounding
from mlxq.model.engine.head import Recording
from mlxq.model.engine.layers import unreached_parts
from mlxq.model.engine.model import LazyModel
from mlxq.quality.behaviour import SOURCE_CALLS_TOOL
from mlxq.quality.metrics import Metrics, check_text, inputs_of
from mlxq.quality.report import figure, layer_reports, worst_first
from mlxq.runtime import Progress, Silence, SourceError, blaming, some_of
from mlxq.source.binding import BoundModel, bind_model
from mlxq.source.opening import open_model
from mlxq.source.stock_checks import verify_reading
from mlxq.storage.formats.folder import Folder
from mlxq.tasks.task import Task

_WORST_LAYERS = 5


def _read_back(folder: Path, trust_remote_code: bool) -> LazyModel:
    """Open the written files, so that the check judges what a user will load."""
    opened = open_model(Folder(folder), Silence(), trust_remote_code, as_stock=True)
    written = bind_model(opened, Silence())
    verify_reading(written, Silence())
    return written.model


def _compare(
    bound: BoundModel,
    source: LazyModel,
    models: list[LazyModel],
    sizes: Sequence[Size],
    progress: Progress,
) -> list[Metrics]:
    """Score each model, and refuse one whose method did clearly worse than rounding."""
    at_risk = [n for n, size in enumerate(sizes) if size.method.may_be_worse_than_rounding]
    baselines = [stock_rounding(bound.model, models[n]) for n in at_risk]
    metrics = bound.task.smoke_check(source, models + baselines, progress)
    for n, baseline, check in zip(at_risk, baselines, metrics[len(models) :], strict=True):
        pair = models[n], baseline
        refuse_if_worse_than_rounding(bound, sizes[n].method, pair, (metrics[n], check), progress)
    return metrics[: len(models)]


def _with_verdict(result: Result, model: LazyModel, check: Metrics, task: Task) -> Result:
    """Warn of damage, and of quantized parts that the check does not reach."""
    if check["damaged"]:
        layers = worst_first(layer_reports(result.plan, result.errors))
        worst = ", ".join(layer.path for layer in layers[:_WORST_LAYERS])
        message = (
            f"THE MODEL IS BADLY DAMAGED: {check_text(check)} against its source. The worst layers "
            f"are {worst}."
        )
        if check.get("source_works", True):
            message += " Use more bits or a better --method, or protect them with --layer."
        result.log.warn(message)
    elif check.get(SOURCE_CALLS_TOOL):
        result.log.warn(
            "The result gets the check's tool call wrong, while its source gets it right. Run "
            "`mlxq evaluate --probes` to test more calls, or use more bits."
        )
    if unmeasured := unreached_parts(model, task.examples(check)):
        check = check | {"unmeasured": unmeasured}
        parts = some_of(unmeasured)
        result.log.warn(f"The check runs {inputs_of(check)}, and misses the quantized {parts}.")
    return replace(result, check=figure(check))


def smoke_check(
    bound: BoundModel,
    sizes: Sequence[Size],
    folders: Sequence[Path],
    results: list[Result],
    recording: Recording | None,
    progress: Progress,
) -> list[Result]:
    """Return the results with their checks. If the model does not run, mark them as unchecked.

    Args:
        folders: Where each result is staged.
        recording: The source's outputs for the smoke batches, if they are already known.

    Raises:
        WorseThanRounding: The method lost clearly more than rounding to nearest would.
    """
    try:
        with blaming(SourceError, "the model does not run"):
            models = [_read_back(folder, bound.trust_remote_code) for folder in folders]
            recording = recording or Recording.of(bound.model, bound.task.smoke_batches(), progress)
            checks = _compare(bound, recording.replayed_by(bound.model), models, sizes, progress)
            for check, model in zip(checks, models, strict=True):
                check |= bound.task.head_metrics(recording, model)
                if check.get("source_works", True):
                    check |= bound.task.tool_call_metrics(bound.model, model, progress)
            return [
                _with_verdict(result, model, check, bound.task)
                for result, model, check in zip(results, models, checks, strict=True)
            ]
    except SourceError as error:
        progress.warn(f"The quality check could not run: {error}")
        return [replace(result, check_failed=True) for result in results]
