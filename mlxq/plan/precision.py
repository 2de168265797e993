"""The one float type of the output. Mixing types would promote every activation to float32."""

from collections import Counter
from collections.abc import Iterable, Iterator

import mlx.core as mx

from mlxq.runtime.streams import parallel_map
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor, RowReader

# A quarter of float16's range: sums of these values must fit too.
NEAR_OVERFLOW = 16_000.0


def stored_dtype(tensors: Iterable[LazyTensor]) -> mx.Dtype:
    """Return the source's 16-bit type. float32 means that it has none, so one must be chosen."""
    sizes: Counter[mx.Dtype] = Counter()
    for tensor in tensors:
        # float32 is only what codes are read as, where their source names no type.
        if tensor.encoding is None or tensor.dtype != mx.float32:
            sizes[tensor.dtype] += tensor.size
    # float16 lacks bfloat16's range, so any bfloat16 at all decides.
    if sizes[mx.bfloat16]:
        return mx.bfloat16
    return mx.float16 if sizes[mx.float16] > sizes[mx.float32] else mx.float32


def largest_weight(tensors: Iterable[LazyTensor]) -> float:
    def runs() -> Iterator[tuple[RowReader, tuple[int, int]]]:
        for tensor in tensors:
            # A lone number is a bound, which infinity turns off. Casting checks it.
            if is_float(tensor.dtype) and tensor.size and tensor.shape:
                read = tensor.open()
                yield from ((read, span) for span in tensor.spans())

    return max(parallel_map(lambda run: mx.abs(run[0](*run[1])).max().item(), runs()), default=0.0)
