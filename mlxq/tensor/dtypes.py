"""The float types that a checkpoint can hold."""

import copyreg
from typing import Any

import mlx.core as mx
import numpy as np

FLOATS = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _named(name: str) -> mx.Dtype:
    return getattr(mx, "bool_" if name == "bool" else name)


# Make dtypes picklable, so that a module that stores one, such as Whisper, can be copied.
copyreg.pickle(mx.Dtype, lambda dtype: (_named, (dtype_name(dtype),)))


def is_float(dtype: mx.Dtype) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))


def as_array(x: Any) -> mx.array:
    """Convert a user's array. float64 is narrowed on the CPU, because GPUs do not support it."""
    x = x if isinstance(x, mx.array) else mx.array(x)
    return x.astype(mx.float32, stream=mx.cpu) if x.dtype == mx.float64 else x


def rounded_to(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Return the float32 values that `x` will have once it is stored as `dtype`."""
    return x.astype(dtype).astype(mx.float32)


def raw_bytes(array: mx.array) -> np.ndarray:
    """Return an array's bytes. For a contiguous array, this needs no copy and no MLX operation."""
    mx.eval(array)  # numpy would evaluate it while holding the GIL.
    if not memoryview(array).c_contiguous:
        array = mx.contiguous(array)
        mx.eval(array)
    return np.frombuffer(array, np.uint8)
