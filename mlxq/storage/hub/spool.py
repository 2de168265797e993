"""A size-limited disk cache for a streamed source's tensors, with prefetching.

A model's blocks are all alike, so the order in which one block's tensors are read predicts the
order for the next block. A kind of tensor that has never been read is never prefetched.
"""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import IO

import numpy as np

# Takes a file name, an offset and a count, and returns those bytes.
Fetch = Callable[[str, int, int], bytearray]

_MOST_PIECE_BYTES = 1 << 24
_LEAST_PIECES = 8
# Each piece is an open file, and macOS allows only 256 by default.
_MOST_PIECES = 128
_FETCHING_THREADS = 4


@dataclass(frozen=True)
class RemoteTensor:
    """The location of a tensor in a repo's files."""

    name: str
    file: str
    offset: int
    nbytes: int

    @cached_property
    def kind(self) -> str:
        return re.sub(r"\d+", "*", self.name)

    @cached_property
    def numbers(self) -> list[int]:
        """The numbers in its name: the block's first, and then any others, such as the expert's."""
        return [int(number) for number in re.findall(r"(?<![^.])\d+(?![^.])", self.name)]

    @cached_property
    def stack(self) -> str:
        """The part of its name before the block number."""
        return re.split(r"(?<![^.])\d+(?![^.])", self.name)[0]


@dataclass(eq=False)
class _Piece:
    """Part of a tensor. It is stored in an unnamed file, which disappears even after a kill."""

    nbytes: int
    file: Future[IO[bytes]]
    is_read: bool = False
    readers: int = 0


Key = tuple[RemoteTensor, int]


class Spool:
    """A thread-safe cache of at most `room` bytes, plus any pieces that are in use."""

    def __init__(
        self, tensors: Sequence[RemoteTensor], fetch: Fetch, room: int, folder: Path
    ) -> None:
        self._tensors = tensors
        self._fetch = fetch
        self._room = room
        self._folder = folder
        self._piece_bytes = max(1, min(_MOST_PIECE_BYTES, room // _LEAST_PIECES))
        self._lock = threading.Lock()
        # Ordered from least to most recently used.
        self._pieces: dict[Key, _Piece] = {}
        self._rank_of_kind: dict[str, int] = {}
        self._order: list[RemoteTensor] = []
        self._place: dict[RemoteTensor, int] = {}
        self._queue: SimpleQueue[tuple[Key, _Piece] | None] = SimpleQueue()
        self._threads = 0

    def _size(self, key: Key) -> int:
        tensor, number = key
        return min(self._piece_bytes, tensor.nbytes - number * self._piece_bytes)

    def _fill(self, key: Key, piece: _Piece) -> None:
        """Fetch a piece, unless another thread has started to or it is no longer needed."""
        with self._lock:
            if piece.file.running() or piece.file.done():
                return
            piece.file.set_running_or_notify_cancel()
        tensor, number = key
        try:
            start = tensor.offset + number * self._piece_bytes
            data = self._fetch(tensor.file, start, piece.nbytes)
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            file.write(data)
            file.flush()
            piece.file.set_result(file)
        # Pass any error, including Ctrl-C, to the threads that wait for the piece.
        except BaseException as error:
            piece.file.set_exception(error)

    def _serve(self) -> None:
        while job := self._queue.get():
            self._fill(*job)
            del job

    def _drop(self, key: Key) -> None:
        file = self._pieces.pop(key).file
        if not file.cancel():
            file.add_done_callback(lambda done: done.exception() or done.result().close())

    def _make_room(self, nbytes: int, keep: set[Key]) -> bool:
        """Evict pieces for a new one, starting with those already read. Return whether it fits."""
        held = sum(piece.nbytes for piece in self._pieces.values())
        idle = [key for key, piece in self._pieces.items() if not piece.readers and key not in keep]
        idle.sort(key=lambda key: not self._pieces[key].is_read)
        while held + nbytes > self._room or len(self._pieces) >= _MOST_PIECES:
            if not idle:
                return False
            held -= self._pieces[idle[0]].nbytes
            self._drop(idle.pop(0))
        return True

    def _learn_kind(self, kind: str) -> None:
        ranks = self._rank_of_kind
        ranks[kind] = len(ranks)
        known = [tensor for tensor in self._tensors if tensor.kind in ranks and tensor.nbytes]
        known.sort(key=lambda x: (x.stack, x.numbers[:1], ranks[x.kind], x.numbers[1:]))
        self._order = known
        self._place = {tensor: place for place, tensor in enumerate(known)}

    def _following(self, key: Key) -> Iterator[Key]:
        """Yield the pieces that will probably be read after this one."""
        current, number = key
        first = number + 1
        for place in range(self._place[current], len(self._order)):
            tensor = self._order[place]
            if tensor.stack != current.stack:
                return
            for later in range(first, -(-tensor.nbytes // self._piece_bytes)):
                yield tensor, later
            first = 0

    def _fetch_ahead(self, key: Key) -> None:
        ahead: list[Key] = []
        nbytes = 0
        for later in islice(self._following(key), _MOST_PIECES // 4):
            nbytes += self._size(later)
            if nbytes > self._room / 3:
                break
            ahead.append(later)
        for later in ahead:
            if later in self._pieces:
                continue
            if not self._make_room(self._size(later), keep=set(ahead)):
                return
            self._pieces[later] = _Piece(self._size(later), Future())
            self._queue.put((later, self._pieces[later]))
            if self._threads < _FETCHING_THREADS:
                self._threads += 1
                # Use a daemon thread, so that a hung request does not keep the process alive.
                threading.Thread(target=self._serve, name="mlxq-fetch", daemon=True).start()

    def _take(self, key: Key) -> _Piece:
        """Return the piece, and protect it from eviction until its reader releases it."""
        with self._lock:
            if key[0].kind not in self._rank_of_kind:
                self._learn_kind(key[0].kind)
            piece = self._pieces.pop(key, None)
            if piece is None or (piece.file.done() and piece.file.exception()):
                self._make_room(self._size(key), keep=set())
                piece = _Piece(self._size(key), Future())
            self._pieces[key] = piece
            piece.readers += 1
            if not piece.is_read:
                piece.is_read = True
                self._fetch_ahead(key)
            return piece

    def has(self, tensor: RemoteTensor, start: int) -> bool:
        """Return whether the piece with this byte of the tensor is cached or being fetched."""
        return (tensor, start // self._piece_bytes) in self._pieces

    def read(self, tensor: RemoteTensor, start: int, count: int) -> np.ndarray:
        """Return `count` bytes of a tensor, starting at byte `start`."""
        data = np.empty(count, np.uint8)
        done = 0
        while done < count:
            number, within = divmod(start + done, self._piece_bytes)
            piece = self._take((tensor, number))
            try:
                self._fill((tensor, number), piece)
                part = data[done : done + piece.nbytes - within]
                done += os.preadv(piece.file.result().fileno(), [part.data], within)
            finally:
                with self._lock:
                    piece.readers -= 1
        return data

    def close(self) -> None:
        with self._lock:
            for key in list(self._pieces):
                self._drop(key)
            for _ in range(self._threads):
                self._queue.put(None)
