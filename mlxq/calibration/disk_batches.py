"""Storing batches of images or audio on disk, because each takes megabytes."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Any


class DiskBatches(Sequence):
    """A sequence that stores its items in a temporary file, and reads an item on each access."""

    def __init__(self, batches: Iterable[Any]) -> None:
        # The file has no name, so nothing else can write to it. It is deleted with this object.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, int]] = []
        for batch in batches:
            offset = self._file.tell()
            size = self._file.write(pickle.dumps(batch))
            self._places.append((offset, size))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        offset, size = self._places[index]
        return pickle.loads(os.pread(self._file.fileno(), size, offset))
