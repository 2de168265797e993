"""Reading a repo's tensors from the Hub, with only a small part of them on disk."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from mlxq.storage.hub.kept_ranges import KeptRanges
from mlxq.storage.hub.pieces import RemoteTensor, piece_bytes
from mlxq.storage.hub.ranges import ByteRange, RemoteFiles
from mlxq.storage.hub.spool import Spool
from mlxq.tensor.names import kind_of

# A partial read of up to this size is treated as a sample, and triggers no prefetching.
_SAMPLE_BYTES = 1 << 16
# The share of the model that may be fetched only to join small ranges into fewer requests.
_MOST_WASTED_SHARE = 1 / 25
_LEAST_SKIPPED_SHARE = 1 / 16


class Stream:
    """Streams the files that are not in the Hub client's cache. That cache is never modified.

    Args:
        scattered: The ranges that will be read out of order. `start` fetches them.
        room: The disk space for the spool.
        folder: The folder for the scratch files.

    Attributes:
        fetched: The number of bytes fetched so far.
    """

    def __init__(
        self,
        remote: RemoteFiles,
        tensors: Sequence[RemoteTensor],
        scattered: Collection[ByteRange],
        room: int,
        folder: Path,
    ) -> None:
        self.fetched = 0
        self.files = {tensor.place.file for tensor in tensors}
        self._remote = remote
        self._nbytes = sum(tensor.place.nbytes for tensor in tensors)
        self._kinds = {tensor.place: kind_of(tensor.name) for tensor in tensors}
        self._scattered = {each for each in scattered if each.file in self.files}
        # Leaving a tensor out splits a piece in two, which only pays for a large one.
        self._piece_bytes = piece_bytes(room)
        least = _LEAST_SKIPPED_SHARE * self._piece_bytes
        skipped = {each for each in self._scattered if each.nbytes > least}
        self._spool = Spool(
            [x for x in tensors if x.place not in skipped], self.fetch, room, folder
        )
        self._kept = KeptRanges(self.fetch, folder)
        self._lock = threading.Lock()

    def fetch(self, wanted: ByteRange, write: Callable[[bytes], object]) -> None:
        def counting(chunk: bytes) -> None:
            write(chunk)
            with self._lock:
                self.fetched += len(chunk)

        self._remote.fetch(wanted, counting)

    def start(self) -> None:
        """Fetch the scattered ranges in bulk, and keep them on disk."""
        most_wasted = int(_MOST_WASTED_SHARE * self._nbytes)
        # These requests are held in memory, several at a time.
        self._kept.add_in_bulk(self._scattered, self._piece_bytes // 2, most_wasted)

    def kept_parts(self, tensor: ByteRange) -> Iterator[tuple[int, bytes]]:
        """Yield the kept runs of a tensor's bytes, with their offsets in the tensor."""
        for part in self._kept.parts_of(tensor):
            yield part.start - tensor.start, self.read(tensor, part, keeps=True).tobytes()

    def has_kept(self, tensor: ByteRange) -> bool:
        return any(self._kept.parts_of(tensor))

    def read(self, tensor: ByteRange, wanted: ByteRange, keeps: bool) -> np.ndarray:
        """Return some bytes of a tensor. If `keeps` is set, they stay on disk."""
        if keeps:
            self._kept.add(wanted)
        if (kept := self._kept.read(wanted)) is not None:
            return kept
        is_sample = wanted != tensor and wanted.nbytes <= _SAMPLE_BYTES
        if is_sample and not self._spool.is_near(wanted):
            data = bytearray()
            self.fetch(wanted, data.extend)
            return np.frombuffer(data, np.uint8)
        return self._spool.read(wanted, self._kinds[tensor])

    def close(self) -> None:
        self._remote.cancel()
        self._spool.close()
        self._kept.close()
