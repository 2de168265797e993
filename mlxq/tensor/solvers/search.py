"""The search for each group's scale and bias, weighted by how much each column matters.

The objective is that of llama.cpp's importance matrix: the sum of importance * error² in a group,
where a column's importance is the mean square of its input. From a few clipped ranges, the search
alternates between assigning codes and fitting the grid to them by least squares. Unlike llama.cpp,
it fits to the rounded scales that will be stored, undoes part of the fit's shrinkage, and keeps
stock MLX's grid wherever that is better.

Arrays here are [group size, groups], so sums run along the first axis and scales broadcast along
the last. That is the only layout that MLX's CPU kernels vectorise. Few functions are compiled,
because on a CPU each new kernel is built by a C++ compiler on first use.
"""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.balance import balanced
from mlxq.tensor.solvers.microscaled import scale_search
from mlxq.tensor.transposing import groups_first, groups_last

Grid = tuple[mx.array, mx.array]
# The starting grids, as (steps of the range that are clipped, the share clipped at the bottom). Two
# more starts would take 25% longer, for 2% less error.
_STARTS = ((0.75, 0.15), (0.75, 0.85))
# Coarse grids benefit from more clipping. Fine grids benefit from a lucky fit, so they get more
# starts.
_FINE_STARTS = ((0.5, 0.0), (0.5, 1.0), (-0.2, 0.5), (1.0, 0.5))
_STARTS_BY_BITS = {
    2: ((1.8, 0.4), (1.8, 0.6)),
    3: ((1.1, 0.3), (1.1, 0.7)),
    5: _FINE_STARTS,
    6: _FINE_STARTS,
}
# The share of the shrinkage to undo. Undoing it adds noise, and undoing all of it makes a model 1
# or 2% worse.
_UNSHRINK = 0.5


def _whole_steps(halves: mx.array, half_top: mx.array) -> mx.array:
    return (mx.abs(halves) + half_top + 0.5 - mx.abs(halves - half_top)).astype(mx.int32)


def half_step_codes(halves: mx.array, half_top: mx.array) -> mx.array:
    """Return clip(round(2 * halves), 0, 2 * half_top), computed four times faster on a CPU."""
    return _whole_steps(halves, half_top).astype(mx.float32)


@mx.compile
def _codes(x: mx.array, slope: mx.array, offset: mx.array, half_top: mx.array) -> mx.array:
    return _whole_steps(x * slope + offset, half_top).astype(mx.int16)


def _by_quarters(term: Callable[..., mx.array], *arrays: mx.array) -> mx.array:
    """Sum `term` along the first axis.

    When compiled, one kernel computes and adds the four quarters, which avoids most memory traffic.
    With eight parts, a CPU no longer vectorises it.
    """
    a, b, c, d = map(term, *(mx.split(array, 4) for array in arrays))
    return ((a + b) + (c + d)).sum(0)


@mx.compile
def _dot(weights: mx.array, values: mx.array) -> mx.array:
    return _by_quarters(mx.multiply, weights, values)


@mx.compile
def _dot_square(weights: mx.array, values: mx.array) -> mx.array:
    return _by_quarters(lambda weight, value: weight * value * value, weights, values)


@mx.compile
def _squared_gaps(
    codes: mx.array, scale: mx.array, bias: mx.array, x: mx.array, weights: mx.array
) -> mx.array:
    gaps = codes * scale + bias - x
    return weights * gaps * gaps


def reciprocal(scales: mx.array) -> mx.array:
    """Return 1 / scales, and 0 for a scale of 0."""
    return mx.where(mx.abs(scales) > 1e-30, 1 / scales, 0.0)


def stock_grid(low: mx.array, high: mx.array, top: int, dtype: mx.Dtype) -> Grid:
    """Return `mx.quantize`'s grid, which starts at the end farther from zero and includes zero."""
    from_low = -low > high
    edge = mx.where(from_low, low, high)
    step = mx.maximum((high - low) / top, 1e-7)
    step = mx.where(from_low, step, -step)
    steps = mx.round(edge / step)
    scale = mx.where(steps != 0, edge / steps, step)
    bias = mx.where(steps != 0, edge, 0.0)
    return rounded_to(scale, dtype), rounded_to(bias, dtype)


def _by_group(weight: mx.array, size: int, importance: mx.array) -> Grid:
    """Return the values by group, and each value's weight in its group's error."""
    shares = importance.reshape(-1, size).T
    weights = mx.tile(mx.contiguous(shares / shares.sum(0)), (1, len(weight)))
    return groups_last(weight.reshape(-1, size)).astype(mx.float32), weights


class Groups(NamedTuple):
    """The groups of some rows, centred on their weighted means.

    Searches at any width share them.
    """

    x: mx.array
    weights: mx.array
    weighted_x: mx.array
    low: mx.array
    high: mx.array
    mean: mx.array
    variance: mx.array

    @classmethod
    def of(cls, weight: mx.array, size: int, importance: mx.array) -> "Groups":
        x, weights = _by_group(weight, size, importance)
        mean = _dot(weights, x)
        centred = x - mean
        weighted = weights * centred
        return cls(centred, weights, weighted, x.min(0), x.max(0), mean, _dot(weighted, centred))


class _Search:
    """The search over some groups at one bit width, with scales and biases stored as `dtype`."""

    def __init__(self, groups: Groups, bits: int, dtype: mx.Dtype) -> None:
        self.x = groups.x
        self.weights = groups.weights
        self.weighted_x = groups.weighted_x
        self.low = groups.low
        self.high = groups.high
        self.mean = groups.mean
        self.variance = groups.variance
        self.top = 2**bits - 1
        self.dtype = dtype
        self.half_top = mx.array(self.top / 2)
        self.starts = _STARTS_BY_BITS.get(bits, _STARTS)

    def _slope_and_offset(self, scale: mx.array, bias: mx.array) -> Grid:
        slope = 0.5 * reciprocal(scale)
        return slope, (self.mean - bias) * slope

    def codes(self, scale: mx.array, bias: mx.array) -> mx.array:
        return _codes(self.x, *self._slope_and_offset(scale, bias), self.half_top)

    def _refit(self, scales: mx.array, biases: mx.array, dtype: mx.Dtype) -> Grid:
        """For each candidate [grids, groups], assign codes and refit the grid.

        Keep the best fit.
        """
        moments = []
        for slope, offset in zip(*self._slope_and_offset(scales, biases), strict=True):
            codes = _codes(self.x, slope, offset, self.half_top)
            mean = _dot(self.weights, codes)
            square = _dot_square(self.weights, codes)
            moments.append((mean, square, _dot(self.weighted_x, codes)))
        mean, square, product = (mx.stack(each) for each in zip(*moments, strict=True))
        variance = square - mean * mean
        scales = mx.where(variance > 1e-6, product / variance, scales)
        if len(scales) > 1:
            # The variance that each fit explains.
            best = (scales * product).argmax(0, keepdims=True)
            scales, mean = (mx.take_along_axis(x, best, 0) for x in (scales, mean))
        scales = rounded_to(scales, dtype)
        return scales, rounded_to(self.mean - scales * mean, dtype)

    def _error(self, codes: mx.array, scale: mx.array, bias: mx.array) -> mx.array:
        return _squared_gaps(codes, scale, bias - self.mean, self.x, self.weights).sum(0)

    def _unshrunk(self, codes: mx.array, scale: mx.array, bias: mx.array) -> Grid:
        """Stretch the grid, because a least-squares fit shrinks every group slightly.

        With correlated inputs, this shrinkage accumulates, whereas random errors cancel.
        """
        product = _dot(self.weighted_x, codes)
        shrunk = mx.where(scale * product > 0, self.variance / (scale * product) - 1, 0.0)
        stretched = rounded_to(scale * (1 + _UNSHRINK * shrunk), self.dtype)
        middle = (self.mean - bias) * reciprocal(scale)
        return stretched, rounded_to(bias - (stretched - scale) * middle, self.dtype)

    def solve(self) -> tuple[mx.array, mx.array, mx.array]:
        """Return the codes, scales and biases."""
        cuts, below = mx.array(self.starts).T[..., None]
        steps = (self.high - self.low) / (self.top + cuts)
        scales, biases = self._refit(steps, self.low + steps * (cuts * below), mx.float32)
        scales, biases = self._refit(scales, biases, self.dtype)
        scale = scales[0]
        bias = biases[0]
        codes = self.codes(scale, bias)
        scale, bias = self._unshrunk(codes, scale, bias)

        stock_scale, stock_bias = stock_grid(self.low, self.high, self.top, self.dtype)
        stock_codes = self.codes(stock_scale, stock_bias)
        better = self._error(codes, scale, bias) < self._error(stock_codes, stock_scale, stock_bias)
        codes = stock_codes + (codes - stock_codes) * better  # A CPU does not vectorise `where`.
        return codes, mx.where(better, scale, stock_scale), mx.where(better, bias, stock_bias)


def weighted_search(
    weight: mx.array,
    scheme: Scheme,
    importance: mx.array | None = None,
    directions: mx.array | None = None,
    grouped: Callable[[mx.array, int, mx.array], Groups] = Groups.of,
) -> QuantizedTensor:
    """Quantize a matrix. No group has a larger weighted error than on stock MLX's grid.

    Args:
        weight: [rows, width].
        importance: [width], positive. By default, all columns have equal weight.
        directions: [k, width]. The search accepts a little more weighted error to reduce the error
            along these directions.
        grouped: Returns the weight's `Groups`, which may be cached from a search at another width.
    """
    size = scheme.group_size
    (rows, width) = weight.shape
    top = 2**scheme.bits - 1
    importance = mx.ones(width) if importance is None else importance
    if not scheme.is_integer:
        return scale_search(*_by_group(weight, size, importance), scheme, rows)
    codes, *grid = _Search(grouped(weight, size, importance), scheme.bits, weight.dtype).solve()
    # The fast clip can overshoot for values very far outside the grid.
    codes = groups_first(mx.minimum(codes.astype(mx.uint8), top)).reshape(rows, -1, size)
    scales, biases = (each.reshape(rows, -1) for each in grid)
    # At 8 bits, 16-bit scales are too coarse for balancing.
    if directions is not None and scheme.bits < 8:
        scales, biases = balanced(weight, codes, scales, biases, importance, directions, top)
    return QuantizedTensor.from_codes(
        codes.reshape(rows, -1), scales.astype(weight.dtype), biases.astype(weight.dtype), scheme
    )
