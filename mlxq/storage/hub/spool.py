"""A bounded disk cache of a streamed model's pieces, with prefetching.

Entering a block prefetches the rest of it. Coming from a neighbouring block also prefetches the
block on its other side. A piece is never prefetched until a tensor of one of its kinds is read.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from mlxq.storage.hub.pieces import Group, Piece, RemoteTensor, divide, piece_bytes
from mlxq.storage.hub.ranges import REQUESTS_AT_ONCE, ByteRange
from mlxq.storage.hub.scratch_file import Extent, ScratchFile

# Passes the bytes of a range to a function, in order.
Fetch = Callable[[ByteRange, Callable[[bytes], object]], None]

_PAGES_IN_A_PIECE = 1024


@dataclass(eq=False)
class _Cached:
    done: Future[None] = field(default_factory=Future)
    extent: Extent = field(default_factory=Extent)
    readers: int = 0


class Spool:
    """A thread-safe cache of at most `room` bytes, plus any pieces that are in use."""

    def __init__(
        self, tensors: Sequence[RemoteTensor], fetch: Fetch, room: int, folder: Path
    ) -> None:
        self._pieces = sorted(divide(tensors, room), key=lambda piece: piece.place)
        self._starts = [(piece.place.file, piece.place.start) for piece in self._pieces]
        self._fetch = fetch
        self._room = room
        self._file = ScratchFile(folder, max(1, piece_bytes(room) // _PAGES_IN_A_PIECE))
        self._lock = threading.Lock()
        # Ordered from least to most recently used.
        self._cached: dict[Piece, _Cached] = {}
        self._held_bytes = 0
        self._kinds_read: set[str] = set()
        # The group that is being read, and the one before it.
        self._current: Group | None = None
        self._previous: Group | None = None
        self._queue: SimpleQueue[tuple[Piece, _Cached] | None] = SimpleQueue()
        for _ in range(REQUESTS_AT_ONCE):
            # Use daemon threads, so that a hung request does not keep the process alive.
            threading.Thread(target=self._serve, name="mlxq-fetch", daemon=True).start()

    def _piece_at(self, file: str, position: int) -> Piece:
        return self._pieces[bisect_right(self._starts, (file, position)) - 1]

    def _size(self, piece: Piece) -> int:
        return self._file.bytes_for(piece.place.nbytes)

    def _fill(self, piece: Piece, cached: _Cached) -> None:
        """Fetch a piece, unless another thread has started to or it is no longer needed."""
        with self._lock:
            if cached.done.running() or cached.done.done():
                return
            cached.done.set_running_or_notify_cancel()
        try:
            self._fetch(piece.place, lambda chunk: self._file.append(cached.extent, chunk))
            cached.done.set_result(None)
        # Pass any error, including Ctrl-C, to the threads that wait for the piece.
        except BaseException as error:
            cached.done.set_exception(error)

    def _serve(self) -> None:
        while job := self._queue.get():
            self._fill(*job)

    def _add(self, piece: Piece) -> _Cached:
        self._held_bytes += self._size(piece)
        self._cached[piece] = _Cached()
        return self._cached[piece]

    def _drop(self, piece: Piece) -> None:
        self._held_bytes -= self._size(piece)
        cached = self._cached.pop(piece)
        if not cached.done.cancel():
            cached.done.add_done_callback(lambda _: self._file.free(cached.extent))

    def _make_room(self, piece: Piece, is_spared: Callable[[Piece], bool]) -> bool:
        """Evict the least recently used pieces for a new one. Return whether it fits."""
        while self._held_bytes + self._size(piece) > self._room:
            idle = (x for x, cached in self._cached.items() if not (cached.readers or is_spared(x)))
            oldest = next(idle, None)
            if oldest is None:
                return False
            self._drop(oldest)
        return True

    def _prefetch(self, pieces: Sequence[Piece], is_spared: Callable[[Piece], bool]) -> None:
        for piece in pieces:
            if piece not in self._cached and piece.kinds & self._kinds_read:
                if not self._make_room(piece, is_spared):
                    return
                self._queue.put((piece, self._add(piece)))

    def _prefetch_within(self, piece: Piece) -> None:
        """Prefetch the next pieces of a group that is too large to be held whole."""
        later = piece.group.pieces[piece.group.pieces.index(piece) + 1 :]
        sizes = takewhile(lambda total: total <= self._room / 2, accumulate(map(self._size, later)))
        ahead = later[: len(list(sizes))]
        self._prefetch(ahead, set(ahead).__contains__)

    def _prefetch_around(self, group: Group) -> None:
        self._prefetch(group.pieces, lambda piece: piece.group is group)
        if self._previous in group.neighbours:
            in_use = group, *group.neighbours
            for beyond in group.neighbours:
                if beyond is not self._previous:
                    self._prefetch(beyond.pieces, lambda piece: piece.group in in_use)

    def _take(self, piece: Piece, kind: str) -> _Cached:
        """Return the piece's entry, and protect it from eviction until its reader releases it."""
        with self._lock:
            cached = self._cached.get(piece)
            if cached and cached.done.done() and cached.done.exception():
                self._drop(piece)
            if piece in self._cached:
                cached = self._cached[piece] = self._cached.pop(piece)
            else:
                if not self._make_room(piece, lambda other: other.group is piece.group):
                    self._make_room(piece, lambda _: False)
                cached = self._add(piece)
            cached.readers += 1

            group = piece.group
            is_new_group = group is not self._current and not self._is_finishing(group, cached)
            if is_new_group:
                self._previous, self._current = self._current, group
            is_new_kind = kind not in self._kinds_read
            self._kinds_read.add(kind)
            if group.nbytes > self._room:
                self._prefetch_within(piece)
            elif is_new_group or is_new_kind:
                self._prefetch_around(group)
            return cached

    def _is_finishing(self, group: Group, cached: _Cached) -> bool:
        """Whether this is a late read of the previous group, and not a change of direction."""
        return group is self._previous and cached.done.done()

    def is_near(self, wanted: ByteRange) -> bool:
        """Whether a range is cached, being fetched, or in the group that is being read."""
        piece = self._piece_at(wanted.file, wanted.start)
        return piece in self._cached or piece.group is self._current

    def read(self, wanted: ByteRange, kind: str) -> np.ndarray:
        """Return some bytes of a tensor of this kind."""
        data = np.empty(wanted.nbytes, np.uint8)
        position = wanted.start
        while position < wanted.stop:
            piece = self._piece_at(wanted.file, position)
            stop = min(wanted.stop, piece.place.stop)
            cached = self._take(piece, kind)
            try:
                self._fill(piece, cached)
                cached.done.result()
                part = data[position - wanted.start : stop - wanted.start]
                self._file.read_into(part, cached.extent, position - piece.place.start)
            finally:
                with self._lock:
                    cached.readers -= 1
            position = stop
        return data

    def close(self) -> None:
        with self._lock:
            for piece in list(self._cached):
                self._drop(piece)
            for _ in range(REQUESTS_AT_ONCE):
                self._queue.put(None)
        self._file.close()
