"""The search for each group's scale and bias, weighted by how much each column matters.

Arrays here are [group size, groups]. Sums then run down the first axis and scales broadcast along
the last, which is the one arrangement that MLX's CPU kernels vectorise.
"""

import mlx.core as mx

from mlxq.solvers.nearest import round_to_nearest
from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# Where the search starts: (steps of the range left off the grid, the share of them at the bottom).
Starts = tuple[tuple[float, float], ...]
QUICK: Starts = ((-0.5, 0.5), (0.0, 0.5), (0.5, 0.5), (1.0, 0.5), (1.6, 0.5))
THOROUGH: Starts = ((0.0, 0.5), *((c, s) for c in (-0.6, 0.6, 1.4) for s in (0.0, 0.5, 1.0)))
_REFITS = 2


def half_step_codes(halves: mx.array, half_top: mx.array) -> mx.array:
    """clip(round(2 * halves), 0, 2 * half_top), four times as fast on a CPU as that spelling."""
    clipped = mx.abs(halves) - mx.abs(halves - half_top) + half_top
    return (clipped + 0.5).astype(mx.int32).astype(mx.float32)


@mx.compile
def _code_moments(
    x: mx.array, weights: mx.array, slope: mx.array, offset: mx.array, half_top: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    codes = half_step_codes(x * slope + offset, half_top)
    weighted = weights * codes
    return weighted.sum(0), (weighted * codes).sum(0), (weighted * x).sum(0)


def reciprocal(scales: mx.array) -> mx.array:
    return mx.where(mx.abs(scales) > 1e-30, 1 / scales, 0.0)


def nearest_codes(x: mx.array, scales: mx.array, biases: mx.array, top: int) -> mx.array:
    steps = mx.clip((x - biases) * reciprocal(scales), 0, top)
    return (steps + 0.5).astype(mx.uint8)


class _Groups:
    """Groups of weights, centred on their weighted means."""

    def __init__(self, x: mx.array, weights: mx.array, top: int) -> None:
        self.weights, self.half_top = weights, mx.array(top / 2)
        self.mean = (weights * x).sum(0)
        self.x = x - self.mean

    def refit(
        self, scale: mx.array, bias: mx.array, dtype: mx.Dtype = mx.float32
    ) -> tuple[mx.array, mx.array, mx.array]:
        """Assign codes, then fit the grid to them. Also returns the variance that it explains."""
        slope = 0.5 * reciprocal(scale)
        offset = (self.mean - bias) * slope
        mean, square, product = _code_moments(self.x, self.weights, slope, offset, self.half_top)
        variance = square - mean * mean
        scale = rounded_to(mx.where(variance > 1e-6, product / variance, scale), dtype)
        bias = rounded_to(self.mean - scale * mean, dtype)
        return scale, bias, scale * product

    def error(self, scale: mx.array, bias: mx.array) -> mx.array:
        slope, shift = 0.5 * reciprocal(scale), self.mean - bias
        return _error(self.x, self.weights, slope, shift, scale, self.half_top)


@mx.compile
def _error(
    x: mx.array,
    weights: mx.array,
    slope: mx.array,
    shift: mx.array,
    scale: mx.array,
    half_top: mx.array,
) -> mx.array:
    x = x + shift
    return (weights * mx.square(half_step_codes(x * slope, half_top) * scale - x)).sum(0)


def search_grid(
    weight: mx.array, scheme: Scheme, importance: mx.array | None = None, starts: Starts = QUICK
) -> tuple[mx.array, mx.array]:
    """float32 scales and biases [rows, groups] that `weight`'s dtype holds exactly.

    `importance` has a positive number for each column. Stock MLX's grid is among the candidates,
    so no group has a larger weighted error than stock gives it.
    """
    size, top = scheme.group_size, 2**scheme.bits - 1
    rows, width = weight.shape
    x = mx.contiguous(weight.reshape(-1, size).T).astype(mx.float32)
    shares = (mx.ones(width) if importance is None else importance).reshape(-1, size).T
    shares = mx.contiguous(shares / shares.sum(0))
    groups = _Groups(x, mx.tile(shares, (1, rows)), top)

    low, high = x.min(0), x.max(0)
    best = None
    for cut, below in starts:
        step = (high - low) / (top + cut)
        fit = groups.refit(step, low + step * (cut * below))
        if best is not None:
            better = fit[2] > best[2]
            fit = tuple(mx.where(better, new, old) for new, old in zip(fit, best, strict=True))
        best = fit
    assert best is not None
    scale, bias, _ = best
    for _ in range(_REFITS):
        scale, bias, _ = groups.refit(scale, bias, weight.dtype)

    stock = round_to_nearest(weight, scheme).to_mlx()
    stock_scale, stock_bias = (stock[k].astype(mx.float32).flatten() for k in ("scales", "biases"))
    better = groups.error(scale, bias) < groups.error(stock_scale, stock_bias)
    return (
        mx.where(better, scale, stock_scale).reshape(rows, -1),
        mx.where(better, bias, stock_bias).reshape(rows, -1),
    )


def weighted_search(
    weight: mx.array, scheme: Scheme, importance: mx.array | None = None
) -> QuantizedTensor:
    """A matrix rounded onto the grid of `search_grid`."""
    scales, biases = search_grid(weight, scheme, importance)
    x = weight.astype(mx.float32).reshape(*scales.shape, -1)
    codes = nearest_codes(x, scales[..., None], biases[..., None], 2**scheme.bits - 1)
    return QuantizedTensor.from_codes(
        codes.reshape(weight.shape),
        scales.astype(weight.dtype),
        biases.astype(weight.dtype),
        scheme,
    )
