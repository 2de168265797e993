"""Computing a block's grid from its range, and codes from values. All of it can be compiled."""

import mlx.core as mx

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.scheme import Scheme

SMALLEST_NORMAL = 2.0**-126
_SMALLEST_FLOAT16 = 2.0**-24


def usable_scales(scales: mx.array) -> mx.array:
    return mx.where(mx.isfinite(scales) & (scales >= SMALLEST_NORMAL), scales, SMALLEST_NORMAL)


def middle_code(scheme: Scheme) -> int:
    """Return the code of zero in a symmetric scheme, counted from the type's smallest value."""
    least, greatest = scheme.range
    return int(-least or greatest // 2)


def zero_codes(low: mx.array, scales: mx.array, scheme: Scheme) -> mx.array:
    if scheme.symmetric:
        return mx.full(scales.shape, middle_code(scheme), mx.float32)
    return mx.clip(mx.round(-mx.minimum(low, 0) / scales), 0, 2**scheme.bits - 1)


def grid_for(
    low: mx.array, high: mx.array, scheme: Scheme, dtype: mx.Dtype = mx.float32
) -> tuple[mx.array, mx.array]:
    """Return scales and biases that are exact in `dtype`. Each range is widened to include zero."""
    low = mx.minimum(low, 0)
    high = mx.maximum(high, 0)
    top = 2**scheme.bits - 1
    scales = mx.maximum(-low, high) / (top // 2) if scheme.symmetric else high / top - low / top
    scales = usable_scales(scales)
    zeros = zero_codes(low, scales, scheme)
    # Both ends of the grid must be finite.
    scales = mx.minimum(scales, 0.999 * mx.finfo(dtype).max / mx.maximum(zeros, top - zeros))
    if dtype == mx.float16:
        scales = mx.maximum(scales, _SMALLEST_FLOAT16)
    # A GPU may flush the smallest float16 values to zero.
    scales = usable_scales(rounded_to(scales, dtype))
    return scales, rounded_to(-zeros * scales, dtype)


def codes_on(x: mx.array, scales: mx.array, biases: mx.array, scheme: Scheme) -> mx.array:
    """Return float32 codes that count up from zero."""
    return mx.clip(mx.round(x / scales - biases / scales), 0, 2**scheme.bits - 1)


def values_on(codes: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    # Halve the values if their range exceeds the largest float. Tiny scales are not halved, because
    # they would become subnormal.
    part = mx.where(mx.abs(scales) > 1, 0.5, 1.0).astype(scales.dtype)
    return (codes * (scales * part) + biases * part) / part


def snapped(x: mx.array, low: mx.array, high: mx.array, scheme: Scheme) -> mx.array:
    """Quantize `x` within a range, and dequantize it again."""
    scales, biases = grid_for(low, high, scheme)
    return values_on(codes_on(x.astype(mx.float32), scales, biases, scheme), scales, biases)
