"""The smoke check: a short comparison of each result's outputs with its source's."""

from collections.abc import Sequence
from dataclasses import replace

from mlxq.conversion.result import Result
from mlxq.conversion.sinks.shards import ShardSink
from mlxq.conversion.sinks.sink import Sink
from mlxq.conversion.source import ModelSource
from mlxq.evaluation.baseline import refuse_if_worse_than_rounding, stock_rounding
from mlxq.methods.method import Method
from mlxq.model.engine.head import Recording
from mlxq.model.engine.layers import unreached_parts
from mlxq.model.engine.model import LazyModel
from mlxq.quality.metrics import Metrics, check_text, inputs_of
from mlxq.quality.report import figure, layer_reports, worst_first
from mlxq.runtime import Progress, Silence, SourceError, blaming, some_of
from mlxq.source.open_model import OpenModel
from mlxq.source.stock_checks import verify_reading
from mlxq.storage.formats.folder import Folder
from mlxq.tasks.task import Task

_WORST_LAYERS = 5


def _read_back(sink: Sink, trust_remote_code: bool) -> LazyModel:
    """Open the written files, so that the check judges what a user will load."""
    assert isinstance(sink, ShardSink)
    written = OpenModel(Folder(sink.folder), Silence(), trust_remote_code, as_stock=True)
    verify_reading(written, Silence())
    return written.model


def _compare(
    source: ModelSource, models: list[LazyModel], method: Method, progress: Progress
) -> list[Metrics]:
    opened = source.opened
    assert opened
    if not method.may_be_worse_than_rounding:
        return opened.task.smoke_check(source.model, models, progress)
    baselines = [stock_rounding(opened.model, model) for model in models]
    metrics = opened.task.smoke_check(source.model, models + baselines, progress)
    checks = metrics[: len(models)]
    baseline_checks = metrics[len(models) :]
    for number, model in enumerate(models):
        pair = (model, baselines[number])
        their_checks = (checks[number], baseline_checks[number])
        refuse_if_worse_than_rounding(opened, method, pair, their_checks, progress)
    return checks


def _with_verdict(result: Result, model: LazyModel, check: Metrics, task: Task) -> Result:
    """Warn of damage, and of quantized parts that the check does not reach."""
    assert result.verified
    if check["damaged"]:
        layers = worst_first(layer_reports(result.plan, result.verified.errors))
        worst = ", ".join(layer.path for layer in layers[:_WORST_LAYERS])
        message = (
            f"THE MODEL IS BADLY DAMAGED: {check_text(check)} against its source. The worst layers "
            f"are {worst}."
        )
        if check.get("source_works", True):
            message += " Use more bits or a better --method, or protect them with --layer."
        result.log.warn(message)
    if unmeasured := unreached_parts(model, task.examples(check)):
        check = check | {"unmeasured": unmeasured}
        parts = some_of(unmeasured)
        result.log.warn(f"The check runs {inputs_of(check)}, and misses the quantized {parts}.")
    return replace(result, check=figure(check))


def smoke_check(
    source: ModelSource,
    recording: Recording | None,
    results: list[Result],
    sinks: Sequence[Sink],
    method: Method,
    progress: Progress,
) -> list[Result]:
    """Return the results with their checks. If the model does not run, they get a warning.

    Args:
        recording: The source's run on the task's smoke batches, if it has been taken already.

    Raises:
        WorseThanRounding: The method has done clearly more harm than plain rounding would.
    """
    opened = source.opened
    assert opened
    try:
        with blaming(SourceError, "the model does not run"):
            models = [_read_back(sink, opened.trust_remote_code) for sink in sinks]
            recording = recording or Recording.of(source.model, opened.task.smoke_batches())
            source = replace(source, model=recording.replayed_by(source.model))
            checks = _compare(source, models, method, progress)
            for check, model in zip(checks, models, strict=True):
                check |= opened.task.head_metrics(recording, model)
            return [
                _with_verdict(result, model, check, opened.task)
                for result, model, check in zip(results, models, checks, strict=True)
            ]
    except SourceError as error:
        progress.warn(f"The quality check could not run: {error}")
        return [replace(result, check_failed=True) for result in results]
