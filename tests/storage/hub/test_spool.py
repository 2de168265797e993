"""The spool and the kept ranges, over bytes in memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq.storage.hub.kept_ranges import KeptRanges, in_requests
from mlxq.storage.hub.pieces import RemoteTensor
from mlxq.storage.hub.ranges import ByteRange
from mlxq.storage.hub.spool import Spool
from mlxq.tensor.names import kind_of

SIZE = 1000
EXPERTS = [f"experts.{expert}.{kind}" for expert in range(4) for kind in "ab"]
NAMES = [f"layers.{block}.{part}" for block in range(12) for part in EXPERTS] + ["tower.0.a"]
PLACES = {name: ByteRange("file", SIZE * i, SIZE * (i + 1)) for i, name in enumerate(sorted(NAMES))}
BLOCK = SIZE * len(EXPERTS)
CONTENT = np.random.default_rng(0).bytes(SIZE * len(NAMES))


def fetcher(asked):
    def fetch(wanted, write):
        asked.append(wanted)
        middle = (wanted.start + wanted.stop) // 2
        write(CONTENT[wanted.start : middle])
        write(CONTENT[middle : wanted.stop])

    return fetch


def spool_of(room, folder, asked):
    return Spool([RemoteTensor(*item) for item in PLACES.items()], fetcher(asked), room, folder)


def names_in(block):
    """One kind of every expert at a time, as a model reads them."""
    return [f"layers.{block}.experts.{expert}.{kind}" for kind in "ba" for expert in range(4)]


reads = st.tuples(st.sampled_from(NAMES), st.integers(0, SIZE), st.integers(0, SIZE))


@given(room=st.integers(400, 4 * BLOCK), reads=st.lists(reads, max_size=30))
def test_any_reads_give_the_files_bytes_within_the_room(tmp_path, room, reads):
    spool = spool_of(room, tmp_path, [])
    for name, *ends in reads:
        start, stop = (PLACES[name].start + end for end in sorted(ends))
        data = spool.read(ByteRange("file", start, stop), kind_of(name))
        assert data.tobytes() == CONTENT[start:stop]
        assert sum(piece.place.nbytes for piece in spool._cached) <= room
    spool.close()


@pytest.mark.parametrize("blocks", [range(12), range(11, -1, -1)], ids=["forward", "backward"])
def test_the_next_block_is_fetched_ahead_in_few_requests(tmp_path, blocks):
    asked = []
    spool = spool_of(4 * BLOCK, tmp_path, asked)
    for number, block in enumerate(blocks):
        assert spool.is_near(PLACES[names_in(block)[0]]) == (number >= 2)
        for name in names_in(block):
            spool.read(PLACES[name], kind_of(name))
    spool.close()
    assert [each.nbytes for each in asked] == [BLOCK] * 12


@pytest.mark.parametrize("room", [BLOCK // 4, BLOCK - 1, BLOCK * 5 // 4, 2 * BLOCK])
def test_each_byte_is_fetched_once_however_little_room_there_is(tmp_path, room):
    asked = []
    spool = spool_of(room, tmp_path, asked)
    for name in [name for block in range(12) for name in names_in(block)]:
        spool.read(PLACES[name], kind_of(name))
    spool.close()
    assert sum(each.nbytes for each in asked) == 12 * BLOCK


ranges = st.builds(
    lambda start, count: ByteRange("file", start, start + count),
    st.integers(0, 3 * SIZE),
    st.integers(1, SIZE),
)


@given(
    bulk=st.lists(ranges, max_size=8),
    later=st.lists(ranges, max_size=8),
    waste=st.integers(0, SIZE),
)
def test_kept_ranges_read_back_without_another_request(tmp_path, bulk, later, waste):
    asked = []
    kept = KeptRanges(fetcher(asked), tmp_path)
    kept.add_in_bulk(bulk, SIZE, waste)
    needed = {byte for each in bulk for byte in range(each.start, each.stop)}
    assert sum(each.nbytes for each in asked) <= len(needed) + waste
    for each in later:
        kept.add(each)
    for each in [*bulk, *later]:
        assert kept.read(each).tobytes() == CONTENT[each.start : each.stop]
        needed.update(range(each.start, each.stop))
    parts = kept.parts_of(ByteRange("file", 0, len(CONTENT)))
    assert {byte for each in parts for byte in range(each.start, each.stop)} == needed
    assert kept.read(ByteRange("other", 0, 1)) is None
    kept.close()


def test_the_shortest_gaps_are_bridged_first():
    wanted = [ByteRange("file", start, start + 1) for start in (0, 101, 112, 1000)]
    assert [len(parts) for parts in in_requests(wanted, 2000, 50)] == [1, 2, 1]
    assert [len(parts) for parts in in_requests(wanted, 2000, 1000)] == [4]
    assert [len(parts) for parts in in_requests(wanted, 200, 1000)] == [3, 1]
