"""Searches for each block's best range. They loop over candidates, and vectorise over values."""

import mlx.core as mx
import numpy as np

from mlxq.tensor.grids import snapped
from mlxq.tensor.scheme import Scheme

_SHRINKS = np.geomspace(1, 0.02, 40)[1:].tolist()
_NUDGES = (0.6, 0.75, 0.87, 0.94, 0.98, 1.02, 1.06, 1.15, 1.35, 1.7, 2.5)
_BINS = 2048
_THRESHOLDS = 64


def least_error_ranges(blocks: mx.array, scheme: Scheme) -> tuple[mx.array, mx.array]:
    """Find the range with the lowest squared error.

    Shrink both ends, then adjust each separately.
    """
    unit = mx.maximum(mx.abs(blocks).max(-1, keepdims=True), 1e-30)
    x = blocks / unit
    full = mx.stack([x.min(-1, keepdims=True), x.max(-1, keepdims=True)])

    def error(ends: mx.array) -> mx.array:
        return mx.square(snapped(x, ends[0], ends[1], scheme) - x).sum(-1, keepdims=True)

    best = full
    least = error(full)
    stages = ([(s, s) for s in _SHRINKS], [(s, 1) for s in _NUDGES], [(1, s) for s in _NUDGES])
    for stage in stages:
        start = best
        for factors in stage:
            ends = mx.clip(start * mx.array(factors)[:, None, None], full[0], full[1])
            errors = error(ends)
            best = mx.where(errors < least, ends, best)
            least = mx.minimum(errors, least)
    low, high = (best * unit)[..., 0]
    return low, high


def _divergence(histogram: mx.array, kept: int, levels: int) -> mx.array:
    """Return the KL between the histogram clipped to `kept` bins and its `levels`-level version."""
    inside = histogram[:, :kept]
    clipped = inside.at[:, -1].add(histogram[:, kept:].sum(-1))
    used = (clipped > 0).astype(mx.float32)
    edges = mx.array(-(-np.arange(levels + 1) * kept // levels))

    def level_sums(x: mx.array) -> mx.array:
        running = mx.pad(mx.cumsum(x, -1), [(0, 0), (1, 0)])[:, edges]
        return running[:, 1:] - running[:, :-1]

    merged = level_sums(inside) / mx.maximum(level_sums(used), 1)
    expanded = merged[:, mx.arange(kept) * levels // kept] * used
    # Do not renormalise after clipping, so that a range that drops most of the mass is penalised.
    ratio = mx.maximum(clipped, 1e-4) / mx.maximum(expanded, 1e-4)
    return (clipped * mx.log(ratio)).sum(-1)


def least_divergence_ranges(blocks: mx.array, scheme: Scheme) -> tuple[mx.array, mx.array]:
    """Find one threshold on the magnitude, as TensorRT's entropy calibration does (Migacz, 2017).

    A block too small for a histogram keeps its whole range.
    """
    low = blocks.min(-1)
    high = blocks.max(-1)
    bins = min(_BINS, blocks.shape[-1] // 4)
    levels = 2 ** (scheme.bits - 1)
    if bins <= levels:
        return low, high
    peak = mx.maximum(mx.maximum(-low, high), 1e-30)
    places = mx.minimum((mx.abs(blocks) / peak[:, None] * bins).astype(mx.int32), bins - 1)
    # Ignore exact zeros, as after a ReLU, because every range represents them exactly.
    counted = (blocks != 0).astype(mx.float32)
    rows = mx.arange(len(blocks))[:, None]
    histogram = mx.zeros((len(blocks), bins)).at[rows, places].add(counted)
    kept = np.unique(np.geomspace(levels, bins, _THRESHOLDS).round().astype(int))[::-1].tolist()
    best = mx.stack([_divergence(histogram, count, levels) for count in kept]).argmin(0)
    threshold = peak * (mx.array(kept)[best] / bins)
    return mx.clip(low, -threshold, threshold), mx.clip(high, -threshold, threshold)
