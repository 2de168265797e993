"""Replacing several outputs with their staged folders, either all or none.

Every old output is moved aside before the first new one is moved in, so old and new outputs are
never mixed. A record in each stage's root lets the next run finish or undo an interrupted swap.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlxq.storage.formats.text import check_version, json_bytes, read_json_object
from mlxq.storage.output.files import flush, write_whole

VERSION = 1
_RECORD = "swapping.json"
CHECKPOINT = "checkpoint"
REPLACED = "replaced"


def root_for(output: Path) -> Path:
    """Return the folder in which an output is staged."""
    return output.with_name(f".{output.name}.mlxq")


@dataclass(frozen=True)
class Swap:
    """One replacement.

    `job` is the folder with the new checkpoint, unless the output is `removed`.
    """

    output: Path
    job: Path
    removed: bool = False

    @property
    def record(self) -> Path:
        return root_for(self.output) / _RECORD

    @property
    def is_in_place(self) -> bool:
        return not self.removed and not (self.job / CHECKPOINT).exists()

    def move_aside(self) -> None:
        if self.output.exists():
            self.output.rename(self.job / REPLACED)

    def move_in(self) -> None:
        if not (self.removed or self.is_in_place or self.output.exists()):
            (self.job / CHECKPOINT).rename(self.output)

    def take_out(self) -> None:
        if self.is_in_place:
            self.output.rename(self.job / CHECKPOINT)

    def put_back(self) -> None:
        if (self.job / REPLACED).exists() and not self.output.exists():
            (self.job / REPLACED).rename(self.output)


def _write_record(record: Path, swaps: Sequence[Swap]) -> None:
    """Record a swap with relative paths, which stay valid if the parent folder is moved."""
    entries = [
        {
            "output": os.path.relpath(swap.output, record.parent),
            "job": os.path.relpath(swap.job, record.parent),
            "removed": swap.removed,
        }
        for swap in swaps
    ]
    write_whole(record, json_bytes({"version": VERSION, "swaps": entries}))
    flush(record.parent)


def _read_record(record: Path) -> list[Swap]:
    if not record.exists():
        return []
    saved = read_json_object(record)
    check_version(saved, VERSION, record)

    def absolute(path: str) -> Path:
        return Path(os.path.normpath(record.parent / path))

    return [Swap(absolute(x["output"]), absolute(x["job"]), x["removed"]) for x in saved["swaps"]]


def _close(swaps: Sequence[Swap]) -> None:
    for folder in {swap.output.parent for swap in swaps}:
        flush(folder)
    for swap in swaps:
        swap.record.unlink(missing_ok=True)


def swap_together(swaps: Sequence[Swap]) -> None:
    """Rename all the folders. If this fails or is interrupted, every output is restored."""
    try:
        for swap in swaps:
            _write_record(swap.record, swaps)
        for swap in swaps:
            swap.move_aside()
        for swap in swaps:
            swap.move_in()
    except BaseException:
        with suppress(OSError):  # If this fails too, the records remain for `recover`.
            for swap in swaps:
                swap.take_out()
            for swap in swaps:
                swap.put_back()
            _close(swaps)
        raise
    _close(swaps)


def recover(output: Path) -> None:
    """Finish an interrupted swap if it had started moving folders in. Otherwise undo it."""
    record = root_for(output) / _RECORD
    swaps = _read_record(record)
    # If any record is missing, the swap had either not started moving folders or had finished.
    if swaps and all(_read_record(swap.record) == swaps for swap in swaps):
        goes_on = any(swap.is_in_place for swap in swaps)
        for swap in swaps:
            if goes_on:
                swap.move_in()
            else:
                swap.put_back()
        _close(swaps)
    record.unlink(missing_ok=True)
