"""Stochastic rounding, for an update to weights that are already on the grid they are rounded to.

Rounding to nearest would undo any update of less than half a step. Rounding up with a probability
equal to the fractional part keeps the update on average, and moves only as many weights as needed.
Rows whose update is large enough to survive are rounded as usual, which adds less error.
"""

from dataclasses import replace

import mlx.core as mx

from mlxq.tensor.lazy import LazyTensor, RowReader, stored_codes
from mlxq.tensor.packing import unpack
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.solvers.search import weighted_search

# The root mean square of an update, in steps, of which rounding to nearest keeps 99%.
_SURVIVING_STEPS = 0.5


def _uniform(start: int, shape: tuple[int, ...], seed: int) -> mx.array:
    """Return numbers in [0, 1) that depend only on their place, however the rows are split."""
    rows = mx.arange(start, start + shape[0], dtype=mx.uint32)[:, None]
    x = rows * shape[1] + mx.arange(shape[1], dtype=mx.uint32) + mx.array(seed, mx.uint32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # The finalizer of MurmurHash3.
        x = (x ^ (x >> 16)) * mx.array(factor, mx.uint32)
    return (x >> 8).astype(mx.float32) / (1 << 24)


def _is_small(update: mx.array, steps: mx.array) -> mx.array:
    """Return, for each row, whether rounding to nearest would lose much of its update."""
    sizes = [mx.square(x).mean(-1, keepdims=True) for x in (update, steps)]
    return sizes[0] < _SURVIVING_STEPS**2 * sizes[1]


def with_update_in_floats(base: LazyTensor, merged: LazyTensor, seed: int) -> LazyTensor:
    """Return `merged` with its small updates rounded to the 16-bit type of `base`."""
    limits = mx.finfo(base.dtype)

    def open_() -> RowReader:
        read_base = base.open()
        read_merged = merged.open()

        def read(start: int, stop: int) -> mx.array:
            values = read_merged(start, stop).astype(mx.float32)
            powers = (values.view(mx.uint32) & 0x7F800000).view(mx.float32)
            steps = mx.maximum(powers, 2.0**-14) * limits.eps
            rounded = mx.floor(values / steps)
            rounded += _uniform(start, values.shape, seed) < values / steps - rounded
            update = values - read_base(start, stop)
            return mx.where(_is_small(update, steps) & (update != 0), rounded * steps, values)

        return read

    return replace(merged, open=open_)


def with_update_in_codes(base: LazyTensor, merged: LazyTensor, seed: int) -> LazyTensor:
    """Give `merged` codes in the affine scheme of `base`, on its grids for a small update."""
    assert base.encoding and base.encoding.scheme
    scheme = base.encoding.scheme

    def read(start: int, stop: int) -> QuantizedTensor:
        old = stored_codes(base, start, stop)
        assert old.scales is not None and old.biases is not None
        values = merged.open()(start, stop).astype(mx.float32)
        update = values - old.dequantize()
        steps = mx.repeat(old.scales.astype(mx.float32), scheme.group_size, -1)
        moves = mx.where(steps == 0, 0, update / steps)
        moves = mx.floor(moves + _uniform(start, values.shape, seed))
        codes = mx.clip(unpack(old.codes, scheme.bits, old.shape) + moves, 0, 2**scheme.bits - 1)
        kept = QuantizedTensor.from_codes(codes, old.scales, old.biases, scheme)
        is_small = _is_small(update, steps)
        if is_small.all():
            return kept
        solved = weighted_search(values.astype(base.dtype), scheme)
        parts = {
            name: mx.where(is_small, getattr(kept, name), getattr(solved, name))
            for name in ("codes", "scales", "biases")
        }
        return replace(kept, **parts)

    return replace(merged, encoding=replace(base.encoding, read=read))
