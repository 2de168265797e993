"""The verification stage: checks by the stock library, and each layer's error."""

from mlxq.calibration.feed import LayerFeed
from mlxq.conversion.result import Tuned
from mlxq.conversion.stages.quantize import Target
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.method import Method
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.quality.agreement import NotLoadable
from mlxq.quality.layers import LayerError, layer_errors
from mlxq.quality.report import LayerReport, layer_reports, worst_first
from mlxq.runtime import Progress, some_of
from mlxq.source.binding import BoundModel
from mlxq.source.stock_checks import verify_reading
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name

# A normal layer has an SQNR of about 6 dB per bit, minus 4. A layer far below that is reported.
_DB_FOR_A_BIT = 6
_SLACK_DB = 10
_MOST_EXPECTED_DB = 30


def verify_source(bound: BoundModel, progress: Progress) -> int | None:
    """Return how many of the source's tensors the stock library confirms, without any adapter.

    If the library cannot read the source's format, give a note and return None.
    """
    try:
        return verify_reading(bound.base, progress)
    except NotLoadable as error:
        library = bound.task.library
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
            "weights may be too small for its scales; give them another scheme with --layer."
        )


def expected_tensors(
    model: LazyModel, target: Target, tuned: Tuned | None = None
) -> dict[str, LazyTensor]:
    """Return the tensors that a loader should get from a filled target."""
    expected = planned_tensors(model, target.plan)
    if tuned:
        expected |= {k: LazyTensor.of(x) for k, x in tuned.tensors.items() if k in expected}
    return expected | {parameter_name(path): x for path, x in target.sink.layers().items()}


def measure_layers(
    model: LazyModel, target: Target, method: Method, feed: LayerFeed, exact: bool = False
) -> dict[str, LayerError]:
    """Measure each quantized layer against the source, and warn of any that is ruined.

    Args:
        exact: Measure all the rows instead of a sample.
    """
    plan = target.plan
    originals = by_layer(model.tensors, plan)
    importance = feed.statistics.importance
    errors = layer_errors(
        originals, target.sink.layers(), importance, exact, target.log, feed.samples
    )
    _warn_of_ruined_layers(layer_reports(plan, errors), plan, method, target.log)
    return errors
