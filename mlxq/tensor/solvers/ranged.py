"""Quantizing any tensor to any scheme, with ranges from an observer or from the caller."""

import math
from typing import Any

import mlx.core as mx

from mlxq.runtime import OptionError, QuantizationError
from mlxq.runtime.streams import chunk_elements, evaluated
from mlxq.tensor.checks import is_finite
from mlxq.tensor.dtypes import FLOATS, as_array, dtype_name, is_float
from mlxq.tensor.grids import codes_on, grid_for, usable_scales, values_on, zero_codes
from mlxq.tensor.observers.ranges import Observer, fresh_observer
from mlxq.tensor.packing import pack
from mlxq.tensor.quantized import QuantizedTensor, as_block_rows, block_counts, spread
from mlxq.tensor.scheme import Scheme


def round_to_nearest(weight: mx.array, scheme: Scheme) -> QuantizedTensor:
    return QuantizedTensor.from_mlx(scheme, *mx.quantize(weight, **scheme.mlx_arguments()))


def _ranges(
    x: mx.array, scheme: Scheme, observer: Observer, in_runs: bool
) -> tuple[mx.array, mx.array]:
    block = scheme.block_shape(x.shape)
    blocks = as_block_rows(x, block)
    counts = block_counts(x.shape, block)
    step = max(1, chunk_elements() // blocks.shape[1]) if in_runs else len(blocks)
    runs = []
    for start in range(0, len(blocks), step):
        ends = mx.stack(observer.block_ranges(blocks[start : start + step], scheme))
        runs.append(evaluated(ends) if in_runs else ends)
    low, high = mx.concatenate(runs, 1)
    return low.reshape(counts), high.reshape(counts)


def _spread(scheme: Scheme, shape: tuple[int, ...], *grid: mx.array) -> list[mx.array]:
    return [spread(x, scheme.block_shape(shape), shape) for x in grid]


def rounded(x: mx.array, scheme: Scheme, observer: Observer) -> mx.array:
    """Like `quantize_tensor` followed by dequantizing, but lazy, unchecked and in `x`'s type."""
    if scheme.is_cast:
        return x.astype(FLOATS[scheme.dtype]).astype(x.dtype)
    if not scheme.is_integer:
        return round_to_nearest(x, scheme).dequantize(x.dtype)
    values = x.astype(mx.float32)
    grid = grid_for(*_ranges(values, scheme, observer, in_runs=False), scheme, x.dtype)
    scales, biases = _spread(scheme, x.shape, *grid)
    return values_on(codes_on(values, scales, biases, scheme), scales, biases).astype(x.dtype)


def stand_in(
    x: mx.array, scheme: Scheme, low: mx.array | None, high: mx.array | None
) -> QuantizedTensor:
    """Return placeholders with the shapes and types of quantized `x`, for a loader to replace."""
    if scheme.is_cast:
        return QuantizedTensor(x, None, None, scheme, x.shape)
    if not scheme.is_integer:
        return round_to_nearest(x, scheme)
    grid = mx.zeros(block_counts(x.shape, scheme.block_shape(x.shape)), x.dtype)
    codes = pack(mx.zeros(x.shape, mx.uint8), scheme.bits)
    return QuantizedTensor(codes, grid, grid, scheme, x.shape, low, high)


def _per_block(given: Any, name: str, counts: tuple[int, ...]) -> mx.array:
    array = as_array(given)
    given_axes = [size for size in array.shape if size > 1]
    needed_axes = [size for size in counts if size > 1]
    if array.size != math.prod(counts) or (len(given_axes) > 1 and given_axes != needed_axes):
        raise OptionError(
            f"{math.prod(counts)} {name} of shape {counts} are needed, one for each block, and "
            f"{array.size} of shape {array.shape} were given"
        )
    return array.astype(mx.float32).reshape(counts)


def _given_grid(
    scales: Any, zero_points: Any, low: mx.array, scheme: Scheme
) -> tuple[mx.array, mx.array]:
    scales = _per_block(scales, "scales", low.shape)
    if mx.any(mx.isfinite(scales) & (scales <= -(2.0**-126))):
        raise OptionError("scales must not be negative")
    scales = usable_scales(scales)
    zeros = zero_codes(low, scales, scheme)
    if zero_points is not None:
        if scheme.symmetric:
            raise OptionError("a symmetric scheme fixes its zero point; give only scales")
        zeros = _per_block(zero_points, "zero points", low.shape) - scheme.range[0]
        if not mx.all(mx.clip(mx.round(zeros), 0, 2**scheme.bits - 1) == zeros):
            raise OptionError(f"zero points must be integers within {scheme.range}")
    return scales, -zeros * scales


def _without_ranges(x: mx.array, scheme: Scheme) -> QuantizedTensor:
    if scheme.is_cast:
        values = x.astype(FLOATS[scheme.dtype])
        if not is_finite(values):
            raise QuantizationError(f"the tensor overflows {scheme.dtype}")
        return QuantizedTensor(values, None, None, scheme, x.shape)
    if x.ndim < 2 or x.shape[-1] % scheme.group_size:
        raise QuantizationError(f"{scheme} needs rows that are multiples of {scheme.group_size}")
    return round_to_nearest(x, scheme)


def quantize_tensor(
    x: Any,
    scheme: Scheme | str | None = None,
    *,
    observer: str | Observer = "minmax",
    scales: Any = None,
    zero_points: Any = None,
    scale_dtype: mx.Dtype | str = mx.float32,
) -> QuantizedTensor:
    """Quantize an array of any rank.

    Args:
        x: Floats, as an MLX or numpy array or as nested lists.
        scheme: By default, uint4 in groups of 64.
        observer: Chooses each block's range: `minmax`, `percentile`, `moving_average`, `mse`,
            `entropy`, or an `Observer`. An observer that has already seen data gives its range to
            every block.
        scales, zero_points: Your own values, one for each block, to use instead of an observer.
        scale_dtype: The type to store the computed scales in.

    Returns:
        The packed codes with their scales and biases.

    Raises:
        QuantizationError: The array is empty, not floating point or not finite, or its shape does
            not fit the scheme.
        OptionError: The arguments are inconsistent.

    Example:
        >>> q = quantize_tensor(mx.ones((4, 250)), Scheme("int4", "tensor", symmetric=True))
        >>> q.codes.nbytes, q.dequantize()[0, 0].item()
        (500, 1.0)
    """
    x = as_array(x)
    if not isinstance(scheme, Scheme):
        scheme = Scheme(scheme or "uint4")
    if not is_float(x.dtype):
        raise QuantizationError(f"only floats can be quantized, and this is {dtype_name(x.dtype)}")
    if x.size == 0:
        raise QuantizationError("the tensor is empty")
    if not is_finite(x):
        raise QuantizationError("the tensor holds NaN or infinity")
    has_scales = scales is not None
    if (has_scales and not scheme.is_integer) or (zero_points is not None and not has_scales):
        raise OptionError("scales go with integer types only, and zero points only with scales")
    dtype = FLOATS.get(dtype_name(scale_dtype))
    if dtype is None:
        raise OptionError(f"scales cannot be of type {dtype_name(scale_dtype)}")
    if not scheme.is_integer:
        return _without_ranges(x, scheme)

    x = x.astype(mx.float32)
    if isinstance(observer, Observer) and observer.count:
        counts = block_counts(x.shape, scheme.block_shape(x.shape))
        low, high = (mx.full(counts, end, mx.float32) for end in observer.range(scheme))
    else:
        low, high = _ranges(x, scheme, fresh_observer(observer), in_runs=True)
    if scales is None:
        grid = grid_for(low, high, scheme, dtype)
    else:
        grid = _given_grid(scales, zero_points, low, scheme)
        dtype = mx.float32
    on_values = _spread(scheme, x.shape, *grid)
    codes = pack(codes_on(x, on_values[0], on_values[1], scheme).astype(mx.uint8), scheme.bits)
    scales, biases = (array.astype(dtype) for array in grid)
    return QuantizedTensor(codes, scales, biases, scheme, x.shape, low, high)._evaluated()
