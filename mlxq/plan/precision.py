"""Choosing the output's float type. Mixed types would promote every activation to float32."""

from collections import Counter
from collections.abc import Iterable, Iterator

import mlx.core as mx

from mlxq.runtime.streams import parallel_map
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor, RowReader

# A quarter of float16's maximum, to leave room for sums of these values.
NEAR_OVERFLOW = 16_000.0


def stored_dtype(tensors: Iterable[LazyTensor]) -> mx.Dtype:
    """Return the source's 16-bit type, or float32 if it has none and one must be chosen."""
    sizes: Counter[mx.Dtype] = Counter()
    for tensor in tensors:
        # Codes are read as float32 if their source names no type, so they do not count.
        if tensor.encoding is None or tensor.dtype != mx.float32:
            sizes[tensor.dtype] += tensor.size
    # float16 lacks bfloat16's range, so a single bfloat16 tensor decides the type.
    if sizes[mx.bfloat16]:
        return mx.bfloat16
    return mx.float16 if sizes[mx.float16] > sizes[mx.float32] else mx.float32


def largest_weight(tensors: Iterable[LazyTensor]) -> float:
    def runs() -> Iterator[tuple[RowReader, tuple[int, int]]]:
        for tensor in tensors:
            # A scalar is a clipping bound, and infinity disables it. It is checked when it is cast.
            if is_float(tensor.dtype) and tensor.size and tensor.shape:
                read = tensor.open()
                yield from ((read, span) for span in tensor.spans())

    return max(parallel_map(lambda run: mx.abs(run[0](*run[1])).max().item(), runs()), default=0.0)
