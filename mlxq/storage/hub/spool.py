"""A bounded store on disk for a streamed source's tensors, which fetches ahead of their reader.

A model's blocks are alike. So the order in which the tensors of one block are read predicts that of
the next, and a tensor of a kind that has never been read is never fetched.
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

# A file's name, an offset and a count -> those bytes.
Fetch = Callable[[str, int, int], bytearray]

_MOST_PIECE_BYTES = 1 << 24
_LEAST_PIECES = 8
# Each is an open file. A Mac allows 256 of those by default.
_MOST_PIECES = 128
_FETCHING_THREADS = 4


@dataclass(frozen=True)
class RemoteTensor:
    """Where a tensor lies in a repo's files."""

    name: str
    file: str
    offset: int
    nbytes: int

    @cached_property
    def kind(self) -> str:
        return re.sub(r"\d+", "*", self.name)

    @cached_property
    def numbers(self) -> list[int]:
        """Its block's number, and then any others, such as its expert's."""
        return [int(number) for number in re.findall(r"(?<![^.])\d+(?![^.])", self.name)]

    @cached_property
    def stack(self) -> str:
        """What its name has before its block's number."""
        return re.split(r"(?<![^.])\d+(?![^.])", self.name)[0]


@dataclass(eq=False)
class _Piece:
    """Part of a tensor. Its file has no name, and so is gone after a kill too."""

    nbytes: int
    file: Future[IO[bytes]]
    is_read: bool = False
    readers: int = 0


Key = tuple[RemoteTensor, int]


class Spool:
    """Any thread may read. It holds `room` bytes, and beyond that only pieces that are in use."""

    def __init__(
        self, tensors: Sequence[RemoteTensor], fetch: Fetch, room: int, folder: Path
    ) -> None:
        self._tensors = tensors
        self._fetch = fetch
        self._room = room
        self._folder = folder
        self._piece_bytes = max(1, min(_MOST_PIECE_BYTES, room // _LEAST_PIECES))
        self._lock = threading.Lock()
        # From the least recently used to the most.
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
        """Fetch a piece, unless another thread has begun to or it is no longer wanted."""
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
        except BaseException as error:  # Whoever waits for the piece gets it, Ctrl-C too.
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
        """Drop pieces for a new one, first those that have been read. Tell whether it fits."""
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
                # A daemon, so that a request that hangs does not keep the process from ending.
                threading.Thread(target=self._serve, name="mlxq-fetch", daemon=True).start()

    def _take(self, key: Key) -> _Piece:
        """Return the piece, which then stays until its reader lets go of it."""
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
        """Tell whether the piece with this byte of the tensor is here or on its way."""
        return (tensor, start // self._piece_bytes) in self._pieces

    def read(self, tensor: RemoteTensor, start: int, count: int) -> np.ndarray:
        """Return `count` bytes of a tensor, from its byte `start`."""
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
