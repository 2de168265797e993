"""Stock rounding to a checkpoint's own schemes, which a calibrated method has to beat."""

import math
from dataclasses import replace

import mlx.core as mx

from mlxq.methods.method import Method
from mlxq.methods.table import DEFAULT
from mlxq.model.engine.model import LazyModel
from mlxq.quality.metrics import Metrics, main_loss
from mlxq.runtime import Progress, QuantizationError
from mlxq.source.binding import BoundModel
from mlxq.tasks.task import EvaluationRequest
from mlxq.tensor.checks import cast
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.ranged import round_to_nearest

# As shares of rounding's loss. The smoke check is rough, so only a much lower loss skips the full
# evaluation.
_CLEARLY_BETTER = 0.75
_CLEARLY_WORSE = 1.5
_STANDARD_ERRORS = 2


class WorseThanRounding(QuantizationError):
    """The result is a valid checkpoint, so it stays staged for a run with `--no-check`."""


def stock_rounding(source: LazyModel, checkpoint: LazyModel) -> LazyModel:
    """Return what `mlx_lm.convert` would make of the source, with the checkpoint's types."""

    def rounded(weight: LazyTensor, scheme: Scheme, dtype: mx.Dtype) -> LazyTensor:
        return weight.map(lambda rows, _: round_to_nearest(rows.astype(dtype), scheme).dequantize())

    tensors = dict(source.tensors)
    for name in source.tensors.keys() & checkpoint.tensors.keys():
        original, stored = source.tensors[name], checkpoint.tensors[name]
        if stored.encoding and stored.encoding.scheme:
            tensors[name] = rounded(original, stored.encoding.scheme, stored.dtype)
        elif is_float(original.dtype) and is_float(stored.dtype):
            tensors[name] = cast(name, original, stored.dtype)
    return replace(source, tensors=tensors)


def refuse_if_worse_than_rounding(
    source: BoundModel,
    method: Method,
    models: tuple[LazyModel, LazyModel],
    checks: tuple[Metrics, Metrics],
    progress: Progress,
) -> None:
    """Raise WorseThanRounding if a result loses clearly more than rounding does.

    Args:
        models, checks: The result and its `stock_rounding`, and their smoke checks. If those are
            inconclusive, a full evaluation decides.
    """
    rough, rough_baseline = (main_loss(check)[1] for check in checks)
    if rough <= _CLEARLY_BETTER * rough_baseline:
        return
    metrics = source.task.evaluate(source.model, list(models), EvaluationRequest(progress))
    (measure, loss, error), (_, baseline, baseline_error) = map(main_loss, metrics)
    noise = _STANDARD_ERRORS * math.hypot(error or 0, baseline_error or 0)
    is_worse = loss > _CLEARLY_WORSE * baseline and loss - baseline > noise
    if is_worse or (math.isfinite(baseline) and not math.isfinite(loss)):
        raise WorseThanRounding(
            f"{method.name} does worse on this model than rounding to nearest: its {measure} is "
            f"{loss:.3g}, and rounding's {baseline:.3g}, so nothing was published; use --method "
            f"{DEFAULT.name} or other --calibration, or add --no-check to keep this result"
        )
