"""The search for each group's scale and bias, weighted by how much each column matters.

Arrays here are [group size, groups]. Sums then run down the first axis and scales broadcast along
the last, which is the one arrangement that MLX's CPU kernels vectorise. Few functions are compiled,
since a CPU builds each new kernel with a C++ compiler on first use.
"""

import mlx.core as mx

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

Grid = tuple[mx.array, mx.array]
# Where the search starts: (steps of the range left off the grid, the share of them at the bottom).
Starts = tuple[tuple[float, float], ...]
QUICK: Starts = ((0.0, 0.5), (0.5, 0.0), (0.5, 1.0), (1.0, 0.5))
THOROUGH: Starts = ((0.0, 0.5), *((c, s) for c in (-0.6, 0.6, 1.4) for s in (0.0, 0.5, 1.0)))


def half_step_codes(halves: mx.array, half_top: mx.array) -> mx.array:
    """clip(round(2 * halves), 0, 2 * half_top), four times as fast on a CPU as that spelling."""
    clipped = mx.abs(halves) - mx.abs(halves - half_top) + half_top
    return (clipped + 0.5).astype(mx.int32).astype(mx.float32)


@mx.compile
def _codes(x: mx.array, slope: mx.array, offset: mx.array, half_top: mx.array) -> mx.array:
    return half_step_codes(x * slope + offset, half_top)


@mx.compile
def _squared_gaps(
    codes: mx.array, scale: mx.array, bias: mx.array, x: mx.array, weights: mx.array
) -> mx.array:
    gaps = codes * scale + bias - x
    return weights * gaps * gaps


def reciprocal(scales: mx.array) -> mx.array:
    return mx.where(mx.abs(scales) > 1e-30, 1 / scales, 0.0)


def nearest_codes(x: mx.array, scales: mx.array, biases: mx.array, top: int) -> mx.array:
    steps = mx.clip((x - biases) * reciprocal(scales), 0, top)
    return (steps + 0.5).astype(mx.uint8)


def stock_grid(low: mx.array, high: mx.array, top: int, dtype: mx.Dtype) -> Grid:
    """The grid of `mx.quantize`: from the end that is farther from zero, with a step on zero."""
    from_low = -low > high
    edge, step = mx.where(from_low, low, high), mx.maximum((high - low) / top, 1e-7)
    step = mx.where(from_low, step, -step)
    steps = mx.round(edge / step)
    scale, bias = mx.where(steps != 0, edge / steps, step), mx.where(steps != 0, edge, 0.0)
    return rounded_to(scale, dtype), rounded_to(bias, dtype)


class _Groups:
    """The groups of some rows, centred on their weighted means."""

    def __init__(self, weight: mx.array, scheme: Scheme, importance: mx.array | None) -> None:
        size, (rows, width) = scheme.group_size, weight.shape
        self.top, self.dtype = 2**scheme.bits - 1, weight.dtype
        self.half_top = mx.array(self.top / 2)
        x = mx.contiguous(weight.reshape(-1, size).T).astype(mx.float32)
        shares = (mx.ones(width) if importance is None else importance).reshape(-1, size).T
        self.weights = mx.tile(mx.contiguous(shares / shares.sum(0)), (1, rows))
        self.low, self.high, self.mean = x.min(0), x.max(0), (self.weights * x).sum(0)
        self.x = x - self.mean

    def _slope_and_offset(self, scale: mx.array, bias: mx.array) -> Grid:
        slope = 0.5 * reciprocal(scale)
        return slope, (self.mean - bias) * slope

    def codes(self, scale: mx.array, bias: mx.array) -> mx.array:
        return _codes(self.x, *self._slope_and_offset(scale, bias), self.half_top)

    def _refit(self, scales: mx.array, biases: mx.array, dtype: mx.Dtype) -> Grid:
        """Assign codes on each of [grids, groups], fit the grid to them, and keep the best fit."""
        moments = []
        for slope, offset in zip(*self._slope_and_offset(scales, biases), strict=True):
            codes = _codes(self.x, slope, offset, self.half_top)
            weighted = self.weights * codes
            moments.append([weighted.sum(0), (weighted * codes).sum(0), (weighted * self.x).sum(0)])
        mean, square, product = (mx.stack(each) for each in zip(*moments, strict=True))
        variance = square - mean * mean
        scales = mx.where(variance > 1e-6, product / variance, scales)
        if len(scales) > 1:
            best = (scales * product).argmax(0, keepdims=True)  # The variance that it explains.
            scales, mean = (mx.take_along_axis(x, best, 0) for x in (scales, mean))
        scales = rounded_to(scales, dtype)
        return scales, rounded_to(self.mean - scales * mean, dtype)

    def _error(self, scale: mx.array, bias: mx.array) -> mx.array:
        codes = self.codes(scale, bias)
        return _squared_gaps(codes, scale, bias - self.mean, self.x, self.weights).sum(0)

    def best_grid(self, starts: Starts) -> Grid:
        cuts, below = mx.array(starts).T[..., None]
        steps = (self.high - self.low) / (self.top + cuts)
        grid = self._refit(steps, self.low + steps * (cuts * below), mx.float32)
        grid = self._refit(*grid, self.dtype)
        found = grid[0][0], grid[1][0]
        stock = stock_grid(self.low, self.high, self.top, self.dtype)
        better = self._error(*found) < self._error(*stock)
        return mx.where(better, found[0], stock[0]), mx.where(better, found[1], stock[1])


def search_grid(
    weight: mx.array, scheme: Scheme, importance: mx.array | None = None, starts: Starts = QUICK
) -> Grid:
    """float32 scales and biases [rows, groups] that `weight`'s dtype holds exactly.

    `importance` has a positive number for each column. Stock MLX's grid is among the candidates,
    so no group has a larger weighted error than stock gives it.
    """
    scales, biases = _Groups(weight, scheme, importance).best_grid(starts)
    return scales.reshape(len(weight), -1), biases.reshape(len(weight), -1)


def weighted_search(
    weight: mx.array, scheme: Scheme, importance: mx.array | None = None
) -> QuantizedTensor:
    """A matrix rounded onto the grid of `search_grid`."""
    groups = _Groups(weight, scheme, importance)
    grid = groups.best_grid(QUICK)
    codes = groups.codes(*grid).astype(mx.uint8)
    # Very far outside a grid, the quick clip can overshoot.
    codes = mx.contiguous(mx.minimum(codes, groups.top).T).reshape(weight.shape)
    scales, biases = (x.astype(weight.dtype).reshape(len(weight), -1) for x in grid)
    return QuantizedTensor.from_codes(codes, scales, biases, scheme)
