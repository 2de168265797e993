"""Finding the grid that weights are already on, as in QAT and ternary models.

Any two values of a group are a whole number of steps apart, so each possible number is tried. The
two closest values give a lower bound on that number, which quickly rules out ordinary weights.
Arrays here are float32 [groups, group size].
"""

import mlx.core as mx
import numpy as np

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.packing import pack
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.search import reciprocal, weighted_search

# The largest relative rounding error of each type.
_BFLOAT16 = 2.0**-8
_FLOAT16 = 2.0**-11
# Within this many steps of zero, a step with a rounding error still gives the right codes.
_SURE_STEPS = 32


def rounding_of(values: mx.array) -> float:
    """Return the rounding error of the coarsest type that the values may have been stored in."""
    return _BFLOAT16 if mx.array_equal(rounded_to(values, mx.bfloat16), values) else _FLOAT16


def _longest_steps(groups: mx.array, rounding: float) -> mx.array:
    """Return an upper bound for each group's step. It is infinite if all the values are equal."""
    ordered = mx.sort(groups, 1)
    below = ordered[:, :-1]
    above = ordered[:, 1:]
    gaps = above - below + 2 * rounding * (mx.abs(above) + mx.abs(below))
    return mx.where(above > below, gaps, mx.inf).min(1)


def may_have_grid(groups: mx.array, top: int) -> mx.array:
    """Return for each group whether a grid of `top` steps could fit it."""
    return groups.max(1) - groups.min(1) <= (top + 1) * _longest_steps(groups, _BFLOAT16)


def _steps_between(
    x: mx.array, start: mx.array, span: mx.array, most: mx.array, rounding: float
) -> mx.array:
    """Find the longest step that fits all of `x`, with at most `most` steps in `span`, or 0."""
    counts = np.array(mx.maximum(mx.floor(span / _longest_steps(x, rounding)), 1))
    limits = np.array(most)
    steps = np.zeros(len(x), np.float32)
    unsolved = np.flatnonzero(counts <= limits)
    while len(unsolved):
        index = mx.array(unsolved, mx.int32)
        values = x[index]
        step = (span[index] / mx.array(counts[unsolved]))[:, None]
        places = (values - start[index, None]) / step
        sizes = mx.abs(values) * (2 * rounding / step)
        tolerance = sizes + mx.minimum(sizes.max(1, keepdims=True), 1 / 8)
        fits = np.array((mx.abs(places - mx.round(places)) <= tolerance).all(1))
        steps[unsolved[fits]] = np.array(step)[fits, 0]
        counts[unsolved] += 1
        unsolved = unsolved[~fits & (counts[unsolved] <= limits[unsolved])]
    return mx.array(steps)


def _refined(groups: mx.array, steps: mx.array) -> mx.array:
    """Refit the steps to the values near zero, which have the smallest rounding errors."""
    places = mx.round(groups * reciprocal(steps)[:, None])
    places = mx.where(mx.abs(places) <= _SURE_STEPS, places, 0)
    squares = mx.square(places).sum(1)
    return mx.where(squares > 0, (places * groups).sum(1) / squares, steps)


def grid_places(groups: mx.array, top: int) -> tuple[mx.array, mx.array]:
    """Return each value's steps above its group's minimum, and which groups have a grid."""
    low = groups.min(1)
    high = groups.max(1)
    rounding = rounding_of(groups)
    span = high - low
    far = mx.maximum(-low, high)
    # Most grids include zero, which is the only value that rounding cannot have moved.
    reach = mx.where(span > 0, mx.minimum((top + 0.5) * far / span, 2 * top), 0)
    steps = _refined(groups, _steps_between(groups, mx.zeros_like(low), far, reach, rounding))
    # Prefer a grid that starts at the minimum only if it is clearly coarser.
    reach = mx.where(steps > 0, 0.8 * span * reciprocal(steps), top * (span > 0))
    others = _steps_between(groups, low, span, reach, rounding)
    slopes = reciprocal(mx.where(others > 0, others, steps))[:, None]
    places = mx.round((groups - mx.where(others > 0, low, 0)[:, None]) * slopes)
    places = places - places.min(1, keepdims=True)
    return places, ((slopes[:, 0] > 0) | (span == 0)) & (places.max(1) <= top)


def _stored_grid(
    groups: mx.array, places: mx.array, top: int, dtype: mx.Dtype
) -> tuple[mx.array, mx.array, mx.array]:
    """Return codes, scales and biases, with the code offset that `dtype` stores most accurately."""
    spread = places - places.mean(1, keepdims=True)
    step = (spread * groups).sum(1, keepdims=True) * reciprocal(
        mx.square(spread).sum(1, keepdims=True)
    )
    step = rounded_to(step, dtype)
    last = places.max(1, keepdims=True)
    zero = mx.round((places - groups * reciprocal(step)).mean(1, keepdims=True))
    options = []
    for scale, oriented, oriented_zero in (
        (step, places, zero),
        (-step, last - places, last - zero),
    ):
        # With zero on the middle code, the bias is a power of two times the scale, and so exact.
        for shift in (0, mx.clip((top + 1) // 2 - oriented_zero, 0, top - last)):
            codes = oriented + shift
            bias = rounded_to((groups - codes * scale).mean(1, keepdims=True), dtype)
            error = mx.square(codes * scale + bias - groups).sum(1, keepdims=True)
            options.append((error, codes, scale, bias))
    errors, *parts = (mx.stack(each) for each in zip(*options, strict=True))
    codes, scales, biases = (mx.take_along_axis(x, errors.argmin(0)[None], 0)[0] for x in parts)
    return codes, scales, biases


def _on_mxfp4(weight: mx.array) -> QuantizedTensor:
    """Encode with the smallest power-of-two scale that clips nothing. MXFP4 values stay exact."""
    groups = weight.astype(mx.float32).reshape(-1, 32)
    largest = mx.maximum(mx.abs(groups).max(1, keepdims=True), 2.0**-100)
    exponents = mx.ceil(mx.log2(largest / 6) - 0.01)
    sizes = mx.abs(groups) * mx.power(2.0, -exponents)
    # The magnitudes are 0 to 2 in steps of 0.5, then 3, 4 and 6.
    codes = mx.round(mx.minimum(mx.minimum(2 * sizes, sizes + 2), sizes / 2 + 4))
    codes = (mx.minimum(codes, 7) + 8 * (groups < 0)).astype(mx.uint8).reshape(weight.shape)
    scales = (exponents + 127).astype(mx.uint8).reshape(len(weight), -1)
    return QuantizedTensor(pack(codes, 4), scales, None, Scheme("mxfp4"), weight.shape)


def is_mxfp4(weight: mx.array) -> bool:
    return bool(mx.array_equal(_on_mxfp4(weight).dequantize(), weight.astype(mx.float32)))


def on_given_grid(weight: mx.array, scheme: Scheme) -> QuantizedTensor:
    """Encode a matrix on its groups' existing grids. A group without a grid uses the search."""
    if not scheme.is_integer:
        return _on_mxfp4(weight)
    groups = weight.astype(mx.float32).reshape(-1, scheme.group_size)
    top = 2**scheme.bits - 1
    places, has_grid = grid_places(groups, top)
    parts = _stored_grid(groups, places, top, weight.dtype)
    if not has_grid.all():
        searched = weighted_search(groups.astype(weight.dtype), scheme)
        others = searched.unpack(), searched.scales, searched.biases
        parts = tuple(
            mx.where(has_grid[:, None], *pair) for pair in zip(parts, others, strict=True)
        )
    scales, biases = (x.astype(weight.dtype).reshape(len(weight), -1) for x in parts[1:])
    return QuantizedTensor.from_codes(parts[0].reshape(weight.shape), scales, biases, scheme)
