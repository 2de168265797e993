"""How much of an adapter's update is left in weights after they have been rounded."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxq.quality.layers import Spans, read_spans, sample_spans
from mlxq.tensor.lazy import LazyTensor

_STANDARD_ERRORS = 3
# An update within this angle of its row, in radians, only rescales that row.
_PARALLEL = 1e-3


class Versions(NamedTuple):
    """One weight before the merge, after it, and after rounding."""

    base: LazyTensor
    merged: LazyTensor
    rounded: LazyTensor


def _sums(base: mx.array, merged: mx.array, rounded: mx.array) -> mx.array:
    """Return the rounding error along the update, its variance, and the update's squared length.

    The part of the update that only rescales a row is left out. A range search shrinks every row a
    little, which would count as the loss of such an update, however large that is.
    """
    update = merged - base
    squares = mx.maximum(mx.square(base).sum(-1, keepdims=True), 1e-30)
    across = update - base * (update * base).sum(-1, keepdims=True) / squares
    across_energy, energy = (mx.square(x).sum(-1, keepdims=True) for x in (across, update))
    across = mx.where(across_energy > _PARALLEL**2 * energy, across, 0.0)
    errors = (rounded - merged) * across
    return mx.stack([errors.sum(), mx.square(errors).sum(), mx.square(across).sum()])


def _share(
    weights: Sequence[Versions], parts: Callable[[LazyTensor], Iterable[Spans]]
) -> tuple[float, float]:
    """Return the share that is left in these parts of the weights, and its standard error."""
    totals = mx.zeros(3)
    for versions in weights:
        readers = [tensor.open() for tensor in versions]
        for spans in parts(versions.base):
            totals += _sums(*(read_spans(read, spans).astype(mx.float32) for read in readers))
            mx.eval(totals)
    error, variance, length = totals.tolist()
    return (1 + error / length, math.sqrt(variance) / length) if length else (1.0, 0.0)


def share_left(weights: Sequence[Versions], enough: float) -> float:
    """Return how far the rounded weights have moved along the update: 1 is all the way.

    It is measured on a sample of rows, and on all of them if the sample leaves in doubt whether it
    is `enough`.
    """
    share, error = _share(weights, lambda weight: [sample_spans(weight)])
    if abs(share - enough) > _STANDARD_ERRORS * error:
        return share
    return _share(weights, lambda weight: ([span] for span in weight.spans()))[0]
