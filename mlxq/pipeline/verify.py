"""The verification stage: a stock library's view of source and result, and each layer's error."""

from collections.abc import Mapping

import mlx.core as mx

from mlxq.calibration.statistics import Statistics
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.method import Method
from mlxq.pipeline.open_model import OpenModel
from mlxq.pipeline.result import Tuned, Verified
from mlxq.pipeline.sinks.sink import Sink
from mlxq.pipeline.source import ModelSource
from mlxq.pipeline.stock_checks import verify_reading
from mlxq.plan.plan import Plan
from mlxq.quality.agreement import NotLoadable
from mlxq.quality.layers import layer_errors, read_spans, sample_spans
from mlxq.quality.report import LayerReport, layer_reports, worst_first
from mlxq.runtime import Progress, some_of
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name

_LEAST_SHARE_OF_ADAPTER = 0.8
# A sound layer keeps about 6 dB for each bit, less 4. It is reported if it falls further short.
_DB_FOR_A_BIT = 6
_SLACK_DB = 10
_MOST_EXPECTED_DB = 30


def verify_source(source: ModelSource, progress: Progress) -> int | None:
    """Return how many of the source's tensors the stock library reads as mlxq does.

    An adapter is left out. The result is None, with a note, where the library cannot judge.
    """
    if source.opened is None:
        return None
    try:
        return verify_reading(source.opened.base, progress)
    except NotLoadable as error:
        library = source.opened.task.library
        progress.note(f"The source is not compared with {library}'s view of it: {error}.")
        return None


def _warn_of_ruined_layers(
    layers: list[LayerReport], plan: Plan, method: Method, progress: Progress
) -> None:
    ruined = []
    for layer in worst_first(layers):
        sqnr = max(x for x in (layer.sqnr_db, layer.weighted_sqnr_db) if x is not None)
        expected = min(_DB_FOR_A_BIT * plan.quantized[layer.path].bits, _MOST_EXPECTED_DB)
        if sqnr < max(1, expected - _SLACK_DB - method.loss_db):
            ruined.append(f"{layer.path} ({layer.scheme}, off by {10 ** (-sqnr / 20):.0%})")
    if ruined:
        progress.warn(
            f"These layers lose far more than their scheme should: {some_of(ruined)}. Their "
            "weights may be too small for its scales; give them another with --layer."
        )


def _warn_of_lost_adapter(
    opened: OpenModel, result: Mapping[str, LazyTensor], progress: Progress
) -> None:
    """Warn if an adapter's update, being smaller than the base's step, was rounded away."""
    kept = total = 0.0
    for name, base in opened.base.model.tensors.items():
        if name not in result or base.shape != result[name].shape or len(base.shape) < 2:
            continue
        spans = sample_spans(base)
        versions = (base, opened.model.tensors[name], result[name])
        before, merged, final = (read_spans(x.open(), spans).astype(mx.float32) for x in versions)
        update = merged - before
        kept += (update * (final - before)).sum().item()
        total += (update * update).sum().item()
    if kept < _LEAST_SHARE_OF_ADAPTER * total:
        progress.warn(
            f"Rounding erases much of the adapter: {max(kept / total, 0):.0%} of its update is "
            "left. Use more --bits, or merge it into the float model."
        )


def verify_result(
    source: ModelSource,
    plan: Plan,
    sink: Sink,
    tuned: Tuned | None,
    method: Method,
    statistics: Statistics,
    exact: bool,
    progress: Progress,
) -> Verified:
    """Verify what a sink holds, measure each layer against the source, and warn of what is lost.

    Args:
        exact: Measure on all the rows, and not on a sample.
    """
    layers = sink.layers()
    expected = planned_tensors(source.model, plan)
    if tuned:
        expected |= {
            name: LazyTensor.of(x) for name, x in tuned.tensors.items() if name in expected
        }
    expected |= {parameter_name(path): weight for path, weight in layers.items()}
    stock = sink.verify(expected, progress)

    originals = by_layer(source.model.tensors, plan)
    errors = layer_errors(originals, layers, statistics.importance, exact, progress)
    _warn_of_ruined_layers(layer_reports(plan, errors), plan, method, progress)
    if source.opened and source.opened.adapter:
        _warn_of_lost_adapter(source.opened, expected, progress)
    return Verified(errors, exact, stock)
