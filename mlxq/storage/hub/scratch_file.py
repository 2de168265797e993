"""Storing fetched bytes in a file that has no name, and so disappears even after a kill."""

import os
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass
class Extent:
    """The pages that hold one run of bytes, and how many of those bytes have been written."""

    pages: list[int] = field(default_factory=list)
    nbytes: int = 0


class ScratchFile:
    """A thread-safe store that reuses freed pages, so it needs no holes to stay small."""

    def __init__(self, folder: Path, page_bytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._page_bytes = page_bytes
        self._page_count = 0
        self._free: list[int] = []
        self._lock = threading.Lock()

    def bytes_for(self, nbytes: int) -> int:
        return -(-nbytes // self._page_bytes) * self._page_bytes

    def _place(self, extent: Extent, position: int) -> tuple[int, int]:
        """Return the offset in the file of an extent's byte, and the bytes left in its page."""
        number, within = divmod(position, self._page_bytes)
        return extent.pages[number] * self._page_bytes + within, self._page_bytes - within

    def append(self, extent: Extent, data: bytes) -> None:
        rest = memoryview(data)
        with self._lock:
            while rest:
                if extent.nbytes == len(extent.pages) * self._page_bytes:
                    if not self._free:
                        self._free.append(self._page_count)
                        self._page_count += 1
                    extent.pages.append(self._free.pop())
                offset, room = self._place(extent, extent.nbytes)
                written = os.pwrite(self._file.fileno(), rest[:room], offset)
                extent.nbytes += written
                rest = rest[written:]

    def read_into(self, data: np.ndarray, extent: Extent, start: int) -> None:
        done = 0
        while done < len(data):
            offset, room = self._place(extent, start + done)
            done += os.preadv(self._file.fileno(), [data[done : done + room].data], offset)

    def free(self, extent: Extent) -> None:
        with self._lock:
            self._free += extent.pages

    def close(self) -> None:
        with self._lock:
            self._file.close()
