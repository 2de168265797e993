"""Tensors that several readers go through in step, and that are read once for all of them."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlxq.runtime.streams import evaluated, paced, stream_count
from mlxq.tensor.lazy import LazyTensor, RowReader

Once = Callable[[Hashable, Callable[[], Any]], Any]


@dataclass
class _Entry:
    readers: int
    value: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Recent:
    """A value stays until all the readers have had it, or until `most` others have come."""

    def __init__(self, readers: int, most: int) -> None:
        self._readers, self._most = readers, most
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry(self._readers))
            entry.readers -= 1
            if not entry.readers or len(self._entries) > self._most:
                del self._entries[next(iter(self._entries)) if entry.readers else key]
        with entry.lock:
            if entry.value is None:
                entry.value = make()
        return entry.value


def once_for(readers: int) -> Once:
    """For arrays that each reader would compute from the same rows."""
    recent = _Recent(readers, stream_count() + 2)
    return lambda key, make: recent.get(key, lambda: paced(make()))


def shared(tensors: Mapping[str, LazyTensor], readers: int) -> dict[str, LazyTensor]:
    """A reader that falls far behind, or asks for other rows, only reads them again."""
    opened, rows = _Recent(readers, 2), _Recent(readers, 4 * (stream_count() + 2))

    def sharing(name: str, tensor: LazyTensor) -> LazyTensor:
        def open_() -> RowReader:
            read = opened.get(name, tensor.open)
            return lambda *span: rows.get((name, span), lambda: evaluated(read(*span)))

        return replace(tensor, open=open_)

    return {name: sharing(name, tensor) for name, tensor in tensors.items()}
