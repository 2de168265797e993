"""The verification stage: a stock library's view of source and result, and each layer's error."""

from mlxq.calibration.statistics import Statistics
from mlxq.conversion.result import Tuned, Verified
from mlxq.conversion.sinks.sink import Sink
from mlxq.conversion.source import ModelSource
from mlxq.conversion.stages.fine_tune import check_fine_tune_is_kept
from mlxq.methods.driver import by_layer, planned_tensors
from mlxq.methods.method import Method
from mlxq.plan.plan import Plan
from mlxq.quality.agreement import NotLoadable
from mlxq.quality.layers import layer_errors
from mlxq.quality.report import LayerReport, layer_reports, worst_first
from mlxq.runtime import Progress, some_of
from mlxq.source.stock_checks import verify_reading
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name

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
        check_fine_tune_is_kept(source.opened, expected, plan, method)
    return Verified(errors, exact, stock)
