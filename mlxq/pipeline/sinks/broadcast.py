"""Sending the other ranks what the leader has kept of an interrupted run."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mlxq.formats.tensor_files import read_bytes
from mlxq.output.shards import ShardWriter
from mlxq.runtime.ranks import Ranks

_BYTES_AT_ONCE = 1 << 26


def _from_leader(
    ranks: Ranks, file: Path, start: int, size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a span of the leader's file in parts, each with its offset within the span."""
    for offset in range(0, size, _BYTES_AT_ONCE):
        data = np.empty(0, np.uint8)
        if ranks.leads:
            data = read_bytes(file, start + offset, min(_BYTES_AT_ONCE, size - offset))
        yield offset, ranks.gather_bytes(data)[0]


def share_tensors(ranks: Ranks, writer: ShardWriter, folder: Path, names: Iterable[str]) -> None:
    """Copy these tensors from the leader's shards into every other rank's."""
    if ranks.size == 1:
        return
    for name in names:
        shard, start = writer.layout.places[name]
        size = writer.layout.specs[name].nbytes
        for offset, data in _from_leader(ranks, folder / shard, start, size):
            if not ranks.leads:
                writer.write_bytes(name, offset, data)


def share_file(ranks: Ranks, file: Path) -> None:
    """Copy a file from the leader to every other rank, if the leader has it."""
    if ranks.size == 1:
        return
    size = ranks.from_leader(file.stat().st_size if file.exists() else 0)
    for _, data in _from_leader(ranks, file, 0, size):
        if not ranks.leads:
            with file.open("ab") as copy:
                copy.write(data.data)
