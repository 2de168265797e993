"""What rounding each layer costs the model's output, from a backward pass.

The output is pulled by random forces whose covariance is the curvature of the loss. An error e in a
weight whose gradient is then g adds (g e)² / 2 to the loss on average, and errors add up.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.engine.backward import Backward, Wanted
from mlxq.engine.gradients import RowGradients
from mlxq.engine.model import LazyModel
from mlxq.quality.divergence import by_positions
from mlxq.quality.layers import read_spans, sample_spans
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# For each column of each layer: the loss, if its weights' errors were as large as their rows.
Sensitivity = Mapping[str, np.ndarray]
# A layer that the text left untouched is not free to ruin: it gets this share of the median.
_FLOOR = 0.1
# Above this many bits, the error falls as the steps do, and need not be tried.
_FINE = 4


def _row_sizes(rows: mx.array) -> mx.array:
    return mx.square(rows).mean(1)


def floored(columns: Sensitivity, model: LazyModel) -> Sensitivity:
    sizes = {path: model.weight(path).size for path in columns}
    reached = [x.sum() / sizes[path] for path, x in columns.items() if x.any()]
    if not reached or not np.isfinite(reached).all():
        raise FloatingPointError("its gradients are zero or not finite")
    floor = _FLOOR * np.median(reached)
    return {p: x + max(0, floor * sizes[p] - x.sum()) / len(x) for p, x in columns.items()}


def measure_sensitivity(
    model: LazyModel,
    paths: Collection[str],
    batches: Sequence[Any],
    jolt: Callable[[mx.array, mx.array], mx.array],
    scratch: Path | None,
    progress: Progress,
) -> Sensitivity:
    """`jolt` is the task's."""
    backward = Backward(model, batches[-1], scratch)

    def measure(number: int) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(number)
        columns = {path: np.zeros(model.weight(path).width) for path in paths}

        def jolted(rows: mx.array) -> mx.array:
            return jolt(
                rows, mx.array(2 * generator.integers(2, size=rows.shape, dtype=np.int8) - 1)
            )

        def pull(output: mx.array) -> mx.array:
            return by_positions(jolted, output) * (output.shape[-1] / output.size) ** 0.5

        def observe(found: RowGradients) -> None:
            squares = _row_sizes(found.values) @ mx.square(found.gradient)
            columns[found.path] += np.asarray(evaluated(squares)) / (2 * len(batches))

        backward(batches[number], pull, Wanted(paths, observe, {}))
        return columns

    progress.stage("Measuring sensitivity", len(batches))
    totals: dict[str, np.ndarray] = {}
    for columns in parallel_map(measure, range(len(evaluated(batches)))):
        totals = {path: totals.get(path, 0) + own for path, own in columns.items()}
        progress.advance()
    return totals


def rounding_losses(
    weight: LazyTensor,
    schemes: Sequence[Scheme],
    columns: np.ndarray,
    solve: Callable[[mx.array, Scheme], QuantizedTensor],
) -> list[float]:
    """What each scheme would cost, by the errors that `solve` leaves in a sample of the rows."""
    rows = evaluated(read_spans(weight.open(), sample_spans(weight)))
    shares = evaluated(1 / mx.maximum(_row_sizes(rows.astype(mx.float32)), 1e-30) / len(rows))

    def loss(scheme: Scheme) -> float:
        errors = shares @ mx.square(solve(rows, scheme).dequantize() - rows)
        return float(np.asarray(evaluated(errors)) @ columns)

    def tried_for(scheme: Scheme) -> Scheme:
        return Scheme.for_mlx(min(scheme.bits, _FINE), scheme.group_size)

    tried = list(dict.fromkeys(map(tried_for, schemes)))
    found = dict(zip(tried, parallel_map(loss, tried), strict=True))
    return [
        found[own := tried_for(s)] * ((2**own.bits - 1) / (2**s.bits - 1)) ** 2 for s in schemes
    ]
