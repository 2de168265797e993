"""Reading a lazy tensor once for several readers: held whole, or shared row by row."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from mlxq.runtime.streams import bulk_elements, evaluated, paced, stream_count
from mlxq.tensor.lazy import LazyTensor, RowReader

Once = Callable[[Hashable, Callable[[], Any]], Any]


@dataclass
class _Entry:
    readers: int
    value: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Recent:
    """A cache that drops a value once all readers have fetched it, or `most` newer values exist."""

    def __init__(self, readers: int, most: int) -> None:
        self._readers = readers
        self._most = most
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry(self._readers))
            entry.readers -= 1
            if not entry.readers:
                del self._entries[key]
            elif len(self._entries) > self._most:
                oldest = next(iter(self._entries))
                del self._entries[oldest]
        with entry.lock:
            if entry.value is None:
                entry.value = make()
        return entry.value


def once_for(readers: int) -> Once:
    """Return a cache for arrays that each reader would compute from the same rows."""
    recent = _Recent(readers, stream_count() + 2)
    return lambda key, make: recent.get(key, lambda: paced(make()))


def shared(tensors: Mapping[str, LazyTensor], readers: int) -> dict[str, LazyTensor]:
    """Cache reads among readers.

    A reader that lags far behind or asks for other rows reads again.
    """
    opened = _Recent(readers, 2)
    rows = _Recent(readers, 4 * (stream_count() + 2))

    def sharing(name: str, tensor: LazyTensor) -> LazyTensor:
        def open_() -> RowReader:
            read = opened.get(name, tensor.open)
            return lambda *span: rows.get((name, span), lambda: evaluated(read(*span)))

        return replace(tensor, open=open_)

    return {name: sharing(name, tensor) for name, tensor in tensors.items()}


def held_bytes(tensor: LazyTensor) -> int:
    """Return the memory that the tensor's values take. Codes are read as float32."""
    return tensor.size * (mx.float32 if tensor.encoding else tensor.dtype).size


def held(tensor: LazyTensor) -> LazyTensor:
    """Read the tensor into memory. It is kept as runs of rows, to avoid a second full copy."""
    spans = list(tensor.spans(bulk_elements()))
    runs = list(tensor.map_spans(lambda _, rows: evaluated(rows), spans))
    starts = [start for start, _ in spans]

    def read(start: int, stop: int) -> mx.array:
        numbers = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        parts = [runs[n][max(start - starts[n], 0) : stop - starts[n]] for n in numbers]
        return mx.concatenate(parts) if len(parts) > 1 else parts[0]

    return replace(tensor, open=lambda: read)
