"""What a conversion says of its own result: a short comparison with the source, and warnings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxq.api.baseline import refuse_if_worse_than_rounding, stock_rounding
from mlxq.api.checkpoint import written_layers
from mlxq.api.float16 import verify_in_float16
from mlxq.api.job import Job, Part
from mlxq.api.open_model import OpenModel
from mlxq.api.study import tries_float16
from mlxq.api.verification import verify_opening, verify_reading, verify_result
from mlxq.engine.layers import unreached_parts
from mlxq.formats.folder import Folder
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.quality.layers import layer_errors, read_spans, sample_spans
from mlxq.quality.measures import Figures, check_text, inputs_of
from mlxq.quality.report import LayerReport, figure, layer_reports, worst_first
from mlxq.runtime import Progress, Silence, SourceError, blaming, some_of
from mlxq.tensor.lazy import LazyTensor

_LEAST_SHARE_OF_ADAPTER = 0.8


def _judged(job: Job, result: OpenModel, check: Figures, layers: list[LayerReport]) -> Figures:
    progress = job.progress
    unmeasured = unreached_parts(result.model, job.opened.task.examples(check))
    if check["damaged"]:
        worst = ", ".join(layer.path for layer in worst_first(layers)[:5])
        advice = " Use more bits or a better --method, or protect them with --layer."
        progress.warn(
            f"THE MODEL IS BADLY DAMAGED: {check_text(check)} against its source. The worst layers "
            f"are {worst}." + advice * check.get("source_works", True)
        )
    if unmeasured:
        check["unmeasured"] = unmeasured
        parts = some_of(unmeasured)
        progress.warn(f"The check runs {inputs_of(check)}, and misses the quantized {parts}.")
    return {key: figure(value) for key, value in check.items()}


def _compared(parts: Sequence[Part], progress: Progress) -> tuple[list[OpenModel], list[Figures]]:
    """Each result as it is read back from its files, and the figures of its smoke check."""
    opened, method = parts[0].job.opened, parts[0].job.method
    folders = [Folder(part.stage.checkpoint) for part in parts]
    results = [OpenModel(x, Silence(), opened.trust_remote_code, as_stock=True) for x in folders]
    for result in results:
        verify_reading(result, Silence())
    models = [result.model for result in results]
    if not method.may_be_worse_than_rounding:
        return results, opened.task.smoke_check(opened.model, models, progress)
    baselines = [stock_rounding(opened.model, model) for model in models]
    figures = opened.task.smoke_check(opened.model, models + baselines, progress)
    checks, baseline_checks = figures[: len(models)], figures[len(models) :]
    for model, baseline, check, baseline_check in zip(
        models, baselines, checks, baseline_checks, strict=True
    ):
        refuse_if_worse_than_rounding(
            opened, method, (model, baseline), (check, baseline_check), progress
        )
    return results, checks


def smoke_checks(
    parts: Sequence[Part], layers: Sequence[list[LayerReport]], progress: Progress
) -> Sequence[Figures | None]:
    """Reads the written files back, so that it judges what a user will load."""
    if parts[0].job.options.has_smoke_check(len(parts)):
        try:
            with blaming(SourceError, "the model does not run"):
                results, checks = _compared(parts, progress)
                return list(map(_judged, [part.job for part in parts], results, checks, layers))
        except SourceError as error:
            progress.warn(f"The quality check could not run: {error}")
    return [None] * len(parts)


def warn_of_wiped_layers(job: Job, plan: Plan, layers: list[LayerReport]) -> None:
    """A sound layer keeps about 6 dB a bit, less 4."""
    slack = 10 + job.method.loss_db
    wiped = []
    for layer in worst_first(layers):
        kept = max(x for x in (layer.sqnr_db, layer.weighted_sqnr_db) if x is not None)
        if kept < max(1, min(6 * plan.quantized[layer.path].bits, 30) - slack):
            wiped.append(f"{layer.path} ({layer.scheme}, off by {10 ** (-kept / 20):.0%})")
    if wiped:
        job.progress.warn(
            f"These layers lose far more than their scheme should: {some_of(wiped)}. Their weights "
            "may be too small for its scales; give them another with --layer."
        )


def _warn_of_lost_adapter(job: Job, stored: dict[str, LazyTensor]) -> None:
    """An update smaller than a step is rounded away where the base lies on the grid already."""
    opened, kept, total = job.opened, 0.0, 0.0
    for name, base in opened.base.model.tensors.items():
        if name in stored and base.shape == stored[name].shape and len(base.shape) > 1:
            sides = (base, opened.model.tensors[name], stored[name])
            spans = sample_spans(base)
            before, trained, final = (read_spans(t.open(), spans).astype(mx.float32) for t in sides)
            update = trained - before
            kept += (update * (final - before)).sum().item()
            total += (update * update).sum().item()
    if kept < _LEAST_SHARE_OF_ADAPTER * total:
        job.progress.warn(
            f"Rounding erases much of the adapter: {max(kept / total, 0):.0%} of its update is "
            "left. Use more --bits, or merge it into the float model."
        )


def examine(
    job: Job, plan: Plan, tuned: dict[str, mx.array], stage: Stage, confirmed: int | None
) -> dict[str, Any]:
    """Verify and measure the written checkpoint. Returns the report's fields."""
    opened, options, progress = job.opened, job.options, job.progress
    staged = stage.checkpoint
    written, meant = written_layers(staged, plan), planned_tensors(opened.model, plan)
    meant |= {name: LazyTensor.of(array) for name, array in tuned.items() if name in meant}
    meant |= {f"{path}.weight": layer for path, layer in written.items()}
    verified = verify_result(opened.task, staged, meant, progress)
    parts = verify_opening(opened.task, staged, progress)
    if tries_float16(job, plan):
        verify_in_float16(opened.task, replace(opened.model, tensors=meant), progress)
    sources, exact = by_layer(opened.model.tensors, plan), options.exact_errors
    errors = layer_errors(sources, written, job.statistics.importance, exact, progress)
    layers = layer_reports(plan, errors)
    warn_of_wiped_layers(job, plan, layers)
    if opened.adapter:
        _warn_of_lost_adapter(job, meant)
    return {
        "layers": layers,
        "errors_from": ("exact" if exact else "sample") if written else None,
        "verified": {"source": confirmed, "result": verified},
        "opened": parts,
    }
