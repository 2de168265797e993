"""Giving the other ranks what the leader kept of an interrupted run."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mlxq.formats.tensor_files import read_bytes
from mlxq.output.shards import ShardWriter
from mlxq.runtime.ranks import Ranks

_BYTES_AT_ONCE = 1 << 26


def _from_leader(
    ranks: Ranks, file: Path, start: int, size: int
) -> Iterable[tuple[int, np.ndarray]]:
    for offset in range(0, size, _BYTES_AT_ONCE):
        count = min(_BYTES_AT_ONCE, size - offset) if ranks.leads else 0
        own = read_bytes(file, start + offset, count) if count else np.empty(0, np.uint8)
        yield offset, ranks.gather_bytes(own)[0]


def share_tensors(ranks: Ranks, writer: ShardWriter, folder: Path, names: Iterable[str]) -> None:
    """From the leader's shards into everyone's."""
    for name in names if ranks.size > 1 else ():
        (file, start), size = writer.layout.places[name], writer.layout.specs[name].nbytes
        for offset, data in _from_leader(ranks, folder / file, start, size):
            if not ranks.leads:
                writer.write_bytes(name, offset, data)


def share_file(ranks: Ranks, file: Path) -> None:
    """If the leader has it."""
    size = ranks.from_leader(file.stat().st_size if file.exists() else 0) if ranks.size > 1 else 0
    for _, data in _from_leader(ranks, file, 0, size):
        if not ranks.leads:
            with file.open("ab") as own:
                own.write(data.data)
