"""Lazy tensors that raise an error for NaN or infinity when read. `mx.quantize` would hide them."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxq.runtime import QuantizationError
from mlxq.tensor.dtypes import dtype_name, is_float, raw_bytes
from mlxq.tensor.lazy import LazyTensor, StoredRows, stored_codes
from mlxq.tensor.quantized import QuantizedTensor

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


def _are_finite(data: np.ndarray, dtype: mx.Dtype) -> bool:
    """Check the bytes of some values."""
    infinity = _INFINITY_BITS.get(dtype_name(dtype))
    if infinity is None:
        return True
    # Viewed as integers, the largest signed and unsigned values give the extremes of each sign. On
    # a CPU this is thirty times faster than mx.isfinite, and every weight is checked here.
    bits = data.view(f"u{dtype.size}")
    sign = 1 << 8 * dtype.size - 1
    return bool(bits.view(f"i{dtype.size}").max() < infinity and bits.max() < sign + infinity)


def is_finite(x: mx.array | None) -> bool:
    return x is None or not (x.size and is_float(x.dtype)) or _are_finite(raw_bytes(x), x.dtype)


def _checked_as_stored(stored: StoredRows, complaint: str) -> StoredRows:
    def fill(rows: np.ndarray, start: int) -> None:
        stored.fill(rows, start)
        if not _are_finite(rows, stored.dtype):
            raise QuantizationError(complaint)

    return replace(stored, fill=fill)


def _guarded(tensor: LazyTensor, dtype: mx.Dtype | None, complaint: str) -> LazyTensor:
    def check(x: mx.array, _: int = 0) -> mx.array:
        if dtype is not None and x.dtype == dtype:
            return x
        x = x if dtype is None else x.astype(dtype)
        # An infinite scalar is a clipping bound that is disabled, as in Gemma 4's towers.
        if not is_finite(x) and (tensor.shape or mx.isnan(x).any()):
            raise QuantizationError(complaint)
        return x

    def read_codes(start: int, stop: int) -> QuantizedTensor:
        rows = stored_codes(tensor, start, stop)
        if rows.biases is None:
            return rows
        return replace(rows, scales=check(rows.scales), biases=check(rows.biases))

    encoding = tensor.encoding
    if tensor.stored and tensor.shape and not encoding and (dtype is None or dtype == tensor.dtype):
        stored = (
            tensor.stored if dtype is not None else _checked_as_stored(tensor.stored, complaint)
        )
        return replace(tensor, open=stored)
    if encoding and encoding.read:
        encoding = replace(encoding, read=read_codes)
    return replace(tensor.map(check), dtype=dtype or tensor.dtype, encoding=encoding)


def checked(name: str, tensor: LazyTensor) -> LazyTensor:
    return _guarded(tensor, None, f"{name} holds NaN or infinity; the source model is damaged")


def cast(name: str, tensor: LazyTensor, dtype: mx.Dtype) -> LazyTensor:
    return _guarded(tensor, dtype, f"{name} overflows {dtype_name(dtype)}; use --dtype bfloat16")
