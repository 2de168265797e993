import threading

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlxq.storage.hub.spool import RemoteTensor, Spool

SIZE = 1000
NAMES = [f"layers.{block}.{kind}" for block in range(12) for kind in ("a", "b", "unused")]
TENSORS = {name: RemoteTensor(name, "file", SIZE * i, SIZE) for i, name in enumerate(sorted(NAMES))}
CONTENT = np.random.default_rng(0).bytes(SIZE * len(NAMES))


def spool_of(room, folder, asked):
    def fetch(_, offset, count):
        asked.append((offset, count, threading.current_thread().name))
        return bytearray(CONTENT[offset : offset + count])

    return Spool(list(TENSORS.values()), fetch, room, folder)


reads = st.tuples(st.sampled_from(NAMES), st.integers(0, SIZE), st.integers(0, SIZE))


@given(room=st.integers(400, 20 * SIZE), reads=st.lists(reads, max_size=30))
def test_any_reads_give_the_files_bytes_within_the_room(tmp_path, room, reads):
    spool = spool_of(room, tmp_path, [])
    for name, *ends in reads:
        start, stop = sorted(ends)
        first = TENSORS[name].offset
        data = spool.read(TENSORS[name], start, stop - start)
        assert data.tobytes() == CONTENT[first + start : first + stop]
        assert sum(piece.nbytes for piece in spool._pieces.values()) <= room
    spool.close()


def test_it_fetches_the_next_tensors_ahead_and_each_byte_once(tmp_path):
    asked = []
    spool = spool_of(8 * SIZE, tmp_path, asked)
    order = [TENSORS[f"layers.{block}.{kind}"] for block in range(12) for kind in "ba"]
    for number, tensor in enumerate(order):
        assert spool.has(tensor, 0) == (number >= 2)
        spool.read(tensor, 0, SIZE)
    spool.close()
    assert sorted(offset for offset, _, _ in asked) == sorted(tensor.offset for tensor in order)
