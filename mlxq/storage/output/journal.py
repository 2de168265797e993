"""Recording which tensors of a staged checkpoint are on disk, so that a later run can resume."""

import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.runtime import Progress
from mlxq.storage.output.files import flush, put_in_place
from mlxq.storage.output.shards import shards_in
from mlxq.storage.output.staging import JOURNAL, Stage
from mlxq.storage.output.swapping import CHECKPOINT

VERSION = 1
_SECONDS_BETWEEN_ENTRIES = 0.5


class Journal:
    """The first line identifies the job, and each other line names a finished tensor."""

    def __init__(self, stage: Stage, worker: ThreadPoolExecutor) -> None:
        self.path = stage.file(JOURNAL)
        self.done: set[str] = set()
        self._folder = stage.checkpoint
        self._worker = worker
        self._unsaved: list[str] = []
        self._saving: Future[None] | None = None
        self._saved_at = 0.0

    def add(self, name: str) -> None:
        self._unsaved.append(name)
        idle = self._saving is None or self._saving.done()
        if idle and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_ENTRIES:
            self.save()

    def save(self) -> None:
        if self._saving:
            self._saving.result()
        self._saving = self._worker.submit(self._append, self._unsaved)
        self._unsaved = []
        self._saved_at = time.monotonic()

    def _append(self, names: list[str]) -> None:
        # Flush the data first, so that even after a power cut no entry refers to missing data.
        for shard in shards_in(self._folder):
            flush(shard)
        with self.path.open("a") as file:
            file.writelines(json.dumps(name) + "\n" for name in names)

    def wait(self) -> None:
        self.save()
        assert self._saving
        self._saving.result()


def _read(path: Path) -> list:
    lines = []
    with suppress(OSError, ValueError):  # A kill can cut the last line short.
        for line in path.read_text().splitlines():
            lines.append(json.loads(line))
    return lines


def _take_up(
    stage: Stage, headers: Sequence[dict[str, object]], shard_sizes: dict[str, int]
) -> tuple[set[str], str]:
    """Find the job's folder in the stage. Return the finished tensors, or why there are none."""
    header = headers[0]
    why = ""
    for folder in stage.earlier_work():
        earlier, *names = _read(folder / JOURNAL) or [None]
        sizes_on_disk = {file.name: file.stat().st_size for file in shards_in(folder / CHECKPOINT)}
        if earlier in headers and sizes_on_disk == shard_sizes:
            stage.work = folder
            return set(names), ""
        if isinstance(earlier, dict):
            what = next(
                (key for key in header | earlier if earlier.get(key) != header.get(key)),
                "staged files",
            )
            why = f"the {what} changed since the interrupted run"
    stage.begin()
    return set(), why


@contextmanager
def journal(
    stage: Stage,
    jobs: Sequence[dict[str, str]],
    shard_sizes: dict[str, int],
    progress: Progress,
) -> Iterator[Journal]:
    """Resume if the staged files are from the same job. Messages name the key that differs.

    Args:
        jobs: The job's identity, followed by the forms that earlier releases gave it.
    """
    headers = [{"version": VERSION, **job} for job in jobs]
    done, why_not = _take_up(stage, headers, shard_sizes)
    if done:
        progress.note(f"Resuming an interrupted run: {len(done)} tensors are done.")
    elif why_not:
        progress.note(
            f"Starting afresh: {why_not}. The earlier work is kept until this run finishes."
        )
    with ThreadPoolExecutor(1) as worker:
        result = Journal(stage, worker)
        result.done = done
        fresh = stage.scratch / "journal"
        fresh.write_text("".join(json.dumps(line) + "\n" for line in (headers[0], *done)))
        put_in_place(fresh, result.path)
        try:
            yield result
        finally:
            result.wait()
