"""The float types that a checkpoint can hold."""

import mlx.core as mx
import numpy as np

FLOATS = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def is_float(dtype: mx.Dtype) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))


def rounded_to(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """The float32 values that `x` will have once it is stored as `dtype`."""
    return x.astype(dtype).astype(mx.float32)


def raw_bytes(array: mx.array) -> np.ndarray:
    """An array's bytes. A contiguous one costs no copy, and no trip through a stream."""
    mx.eval(array)  # numpy would evaluate it without letting other threads run.
    if not memoryview(array).c_contiguous:
        mx.eval(array := mx.contiguous(array))
    return np.frombuffer(array, np.uint8)
