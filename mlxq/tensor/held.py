"""A lazy tensor that has been read into memory, for work that would else read it several times."""

from bisect import bisect_right
from dataclasses import replace

import mlx.core as mx

from mlxq.runtime.streams import bulk_elements, evaluated, parallel_map
from mlxq.tensor.lazy import LazyTensor


def held_bytes(tensor: LazyTensor) -> int:
    """Return the memory that its values take. Codes are read as float32."""
    return tensor.size * (mx.float32 if tensor.encoding else tensor.dtype).size


def held(tensor: LazyTensor) -> LazyTensor:
    """Read the tensor now. It stays in runs of rows, so that it is never there twice."""
    read_source = tensor.open()
    spans = list(tensor.spans(bulk_elements()))
    runs = list(parallel_map(lambda span: evaluated(read_source(*span)), spans))
    starts = [start for start, _ in spans]

    def read(start: int, stop: int) -> mx.array:
        numbers = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        parts = [runs[n][max(start - starts[n], 0) : stop - starts[n]] for n in numbers]
        return mx.concatenate(parts) if len(parts) > 1 else parts[0]

    return replace(tensor, open=lambda: read)
