"""The small parts of a streamed model that stay on disk, since they are read out of order."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

import numpy as np

from mlxq.storage.hub.ranges import ByteRange, concurrently
from mlxq.storage.hub.scratch_file import Extent, ScratchFile
from mlxq.storage.hub.spool import Fetch

_PAGE_BYTES = 1 << 20
# A gap of up to this size costs about as much time as another request.
_LONGEST_GAP = 1 << 22

_start = attrgetter("file", "start")
_stop = attrgetter("file", "stop")


def _merged(ranges: Collection[ByteRange]) -> list[ByteRange]:
    """Sort the ranges, and merge those that overlap."""
    merged: list[ByteRange] = []
    for each in sorted(ranges):
        if merged and merged[-1].file == each.file and each.start < merged[-1].stop:
            last = merged.pop()
            each = ByteRange(each.file, last.start, max(last.stop, each.stop))
        merged.append(each)
    return merged


def in_requests(
    ranges: Collection[ByteRange], most_bytes: int, most_wasted: int
) -> list[list[ByteRange]]:
    """Group ranges into requests, bridging the shortest gaps up to a total of `most_wasted`."""
    merged = _merged(ranges)
    gaps = {b: b.start - a.stop for a, b in pairwise(merged) if a.file == b.file}
    bridged = set()
    for after in sorted(gaps, key=gaps.__getitem__):
        most_wasted -= gaps[after]
        if gaps[after] > _LONGEST_GAP or most_wasted < 0:
            break
        bridged.add(after)
    requests: list[list[ByteRange]] = []
    for each in merged:
        if each not in bridged or each.stop - requests[-1][0].start > most_bytes:
            requests.append([])
        requests[-1].append(each)
    return requests


class KeptRanges:
    """A thread-safe store of ranges, packed one after another in a scratch file."""

    def __init__(self, fetch: Fetch, folder: Path) -> None:
        self._fetch = fetch
        self._file = ScratchFile(folder, _PAGE_BYTES)
        self._extent = Extent()
        # In order, with none inside another. Each has its position in the extent.
        self._ranges: list[ByteRange] = []
        self._positions: dict[ByteRange, int] = {}
        self._lock = threading.Lock()

    def _holding(self, wanted: ByteRange) -> ByteRange | None:
        count = bisect_right(self._ranges, _start(wanted), key=_start)
        last = self._ranges[count - 1] if count else None
        return last if last and last.file == wanted.file and last.stop >= wanted.stop else None

    def _store(self, place: ByteRange, data: bytes) -> None:
        with self._lock:
            if self._holding(place):
                return
            self._positions[place] = self._extent.nbytes
            self._file.append(self._extent, data)
            # It replaces the ranges that lie inside it.
            first = bisect_left(self._ranges, _start(place), key=_start)
            last = bisect_right(self._ranges, _stop(place), key=_stop)
            self._ranges[first:last] = [place]

    def _fetch_together(self, parts: list[ByteRange]) -> None:
        first = parts[0]
        data = bytearray()
        self._fetch(ByteRange(first.file, first.start, parts[-1].stop), data.extend)
        for part in parts:
            self._store(part, bytes(data[part.start - first.start : part.stop - first.start]))

    def add(self, wanted: ByteRange) -> None:
        with self._lock:
            is_missing = self._holding(wanted) is None
        if is_missing:
            self._fetch_together([wanted])

    def add_in_bulk(self, ranges: Collection[ByteRange], most_bytes: int, most_wasted: int) -> None:
        concurrently(self._fetch_together, in_requests(ranges, most_bytes, most_wasted))

    def read(self, wanted: ByteRange) -> np.ndarray | None:
        with self._lock:
            place = self._holding(wanted)
        if place is None:
            return None
        data = np.empty(wanted.nbytes, np.uint8)
        self._file.read_into(
            data, self._extent, self._positions[place] + wanted.start - place.start
        )
        return data

    def parts_of(self, wanted: ByteRange) -> Iterator[ByteRange]:
        """Yield the parts of a range that are kept."""
        at = bisect_right(self._ranges, _start(wanted), key=_stop)
        while at < len(self._ranges):
            place = self._ranges[at]
            if place.file != wanted.file or place.start >= wanted.stop:
                return
            yield ByteRange(
                place.file, max(place.start, wanted.start), min(place.stop, wanted.stop)
            )
            at += 1

    def close(self) -> None:
        self._file.close()
