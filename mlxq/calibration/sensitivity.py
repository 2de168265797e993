"""Measuring how much rounding each layer affects the model's output, for a size budget.

To second order, an error e in the weights adds eᵀFe / 2 to the KL divergence, where F is the Fisher
information. As in SqueezeLLM (Kim et al., 2023, arXiv:2306.07629), F is taken as diagonal, and
estimated from squared gradients. There are two differences. The gradients come from a random
cotangent whose covariance is the output's Fisher information, so no labels are needed. And they are
summed over each column, so that each layer needs only one vector, [width].
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.model.engine.backward import Backward, GradientRequest
from mlxq.model.engine.gradients import RowGradients
from mlxq.model.engine.model import LazyModel
from mlxq.quality.divergence import map_positions
from mlxq.quality.layers import read_spans, sample_spans
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# For each column of each layer: the loss if each weight's error were the RMS of its row.
Sensitivity = Mapping[str, np.ndarray]
# Takes rows of the output and random signs of that shape. See `Task.fisher_probe`.
FisherProbe = Callable[[mx.array, mx.array], mx.array]

# A layer that the text did not exercise may still matter, so it gets at least this share of the
# median.
_FLOOR = 0.1
# Above this many bits, the error falls with the square of the step, so it is extrapolated.
_MOST_TRIED_BITS = 4


def _mean_squares(rows: mx.array) -> mx.array:
    return mx.square(rows).mean(1)


def random_signs(generator: np.random.Generator, shape: Sequence[int]) -> mx.array:
    return mx.array(2 * generator.integers(2, size=shape, dtype=np.int8) - 1)


def floored(sensitivity: Sensitivity, model: LazyModel) -> Sensitivity:
    """Raise each layer's sensitivity per weight to at least a share of the median layer's.

    Raises:
        FloatingPointError: All the gradients are zero, or some are not finite.
    """
    sizes = {path: model.weight(path).size for path in sensitivity}
    reached = [x.sum() / sizes[path] for path, x in sensitivity.items() if x.any()]
    if not reached or not np.isfinite(reached).all():
        raise FloatingPointError("its gradients are zero or not finite")
    floor = _FLOOR * np.median(reached)
    raised = {}
    for path, columns in sensitivity.items():
        lacking = max(0, floor * sizes[path] - columns.sum())
        raised[path] = columns + lacking / len(columns)
    return raised


def measure_sensitivity(
    model: LazyModel,
    paths: Collection[str],
    batches: Sequence[Any],
    fisher_probe: FisherProbe,
    scratch: Path | None,
    progress: Progress,
) -> Sensitivity:
    """Take one backward pass on each batch, and return the mean sensitivity of these layers.

    Args:
        scratch: A folder for the blocks' inputs, which otherwise stay in memory.
    """
    backward = Backward(model, batches[-1], scratch)

    def measure(number: int) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(number)
        sums = {path: np.zeros(model.weight(path).width) for path in paths}

        def probe(rows: mx.array) -> mx.array:
            return fisher_probe(rows, random_signs(generator, rows.shape))

        def cotangent(output: mx.array) -> mx.array:
            return map_positions(probe, output) * (output.shape[-1] / output.size) ** 0.5

        def observe(rows: RowGradients) -> None:
            squares = _mean_squares(rows.values) @ mx.square(rows.gradient)
            sums[rows.path] += np.asarray(evaluated(squares)) / (2 * len(batches))

        backward(batches[number], cotangent, GradientRequest(paths, observe, {}))
        return sums

    progress.stage("Measuring sensitivity", len(batches))
    mx.eval(batches)
    totals: dict[str, np.ndarray] = {}
    for sums in parallel_map(measure, range(len(batches))):
        totals = {path: totals.get(path, 0) + columns for path, columns in sums.items()}
        progress.advance()
    return totals


def rounding_losses(
    weight: LazyTensor,
    schemes: Sequence[Scheme],
    columns: np.ndarray,
    solve: Callable[[mx.array, Scheme], QuantizedTensor],
) -> list[float]:
    """Estimate a layer's loss in each scheme, from the errors of `solve` on a sample of rows.

    Args:
        columns: The layer's sensitivity.
    """
    rows = evaluated(read_spans(weight.open(), sample_spans(weight)))
    row_squares = mx.maximum(_mean_squares(rows.astype(mx.float32)), 1e-30)
    row_weights = evaluated(1 / row_squares / len(rows))

    def loss(scheme: Scheme) -> float:
        errors = row_weights @ mx.square(solve(rows, scheme).dequantize() - rows)
        return float(np.asarray(evaluated(errors)) @ columns)

    stand_ins = [Scheme.for_mlx(min(x.bits, _MOST_TRIED_BITS), x.group_size) for x in schemes]
    tried = list(dict.fromkeys(stand_ins))
    measured = dict(zip(tried, parallel_map(loss, tried), strict=True))
    losses = []
    for scheme, stand_in in zip(schemes, stand_ins, strict=True):
        step_ratio = (2**stand_in.bits - 1) / (2**scheme.bits - 1)
        losses.append(measured[stand_in] * step_ratio**2)
    return losses
