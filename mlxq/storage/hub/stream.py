"""Reading a repo's tensors from the Hub, with only a small part of them on disk."""

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mlxq.storage.formats.tensor_files import read_bytes
from mlxq.storage.hub.spool import Fetch, RemoteTensor, Spool

# A partial read of up to this size is treated as a sample, and triggers no prefetching.
_SAMPLE_BYTES = 1 << 16
# Tensors up to this size, such as norms, are kept. Every pass reads them, and a stock loader may
# inspect them.
_KEPT_BYTES = 1 << 20
_MOST_SHARE_ON_DISK = 1 / 5
_BLOCKS_ON_DISK = 3


def spool_bytes(tensors: Sequence[RemoteTensor]) -> int:
    """Return the spool's size: a few blocks plus the largest tensor, and at most a fifth."""
    blocks: Counter[object] = Counter()
    for tensor in tensors:
        if tensor.numbers:
            blocks[tensor.stack, tensor.numbers[0]] += tensor.nbytes
    sizes = [tensor.nbytes for tensor in tensors]
    wanted = _BLOCKS_ON_DISK * max(blocks.values(), default=0) + max(sizes, default=0)
    return min(wanted, int(_MOST_SHARE_ON_DISK * sum(sizes)))


class Stream:
    """Streams the files that are not in the Hub client's cache. That cache is never modified.

    Bulk reads go through a spool. Data that is kept is stored at its original offset in a sparse
    copy of its file, which can be given to a stock loader.

    Args:
        sizes: The size of each file.
        folder: The folder for the spool's files.

    Attributes:
        fetched: The number of bytes fetched so far.
    """

    def __init__(
        self,
        fetch: Fetch,
        sizes: Mapping[str, int],
        tensors: Sequence[RemoteTensor],
        room: int,
        folder: Path,
    ) -> None:
        self.fetched = 0
        self._fetch_range = fetch
        self._sizes = sizes
        self._tensors = {
            (tensor.file, tensor.offset): tensor for tensor in tensors if tensor.nbytes
        }
        self._spool = Spool(tensors, self.fetch, room, folder)
        # Use the system's temporary folder, because the output's volume may not support sparse
        # files.
        self._copies = tempfile.TemporaryDirectory(prefix="mlxq-")
        self._kept: set[tuple[str, int, int]] = set()
        self._keeps_all = False
        self._lock = threading.Lock()

    def fetch(self, name: str, offset: int, count: int) -> bytearray:
        data = self._fetch_range(name, offset, count)
        with self._lock:
            self.fetched += count
        return data

    def sparse_copy(self, name: str) -> Path:
        """Return a file of the full size, in which only the ranges that were kept are valid."""
        path = Path(self._copies.name, name)
        with self._lock:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                os.truncate(path, self._sizes[name])
        return path

    def keep(self, name: str, offset: int, count: int) -> np.ndarray:
        """Return a range of a file, and store it in the file's sparse copy."""
        path = self.sparse_copy(name)
        if (name, offset, count) not in self._kept:
            data = self.fetch(name, offset, count)
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(data)
            self._kept.add((name, offset, count))
        return read_bytes(path, offset, count)

    @contextmanager
    def keeping_reads(self) -> Iterator[None]:
        self._keeps_all = True
        try:
            yield
        finally:
            self._keeps_all = False

    def read(self, name: str, offset: int, is_matrix: bool, start: int, count: int) -> np.ndarray:
        """Return `count` bytes from byte `start` of the tensor at `offset` in a file."""
        if not count:
            return np.empty(0, np.uint8)
        tensor = self._tensors[name, offset]
        is_small = count == tensor.nbytes <= _KEPT_BYTES and not is_matrix
        if self._keeps_all or is_small or (name, offset + start, count) in self._kept:
            return self.keep(name, offset + start, count)
        is_sample = count < tensor.nbytes and count <= _SAMPLE_BYTES
        if is_sample and not self._spool.has(tensor, start):
            return np.frombuffer(self.fetch(name, offset + start, count), np.uint8)
        return self._spool.read(tensor, start, count)

    def close(self) -> None:
        self._spool.close()
        self._copies.cleanup()
