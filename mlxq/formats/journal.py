"""Which tensors of a staged checkpoint are safely on disk, so that a later run can go on."""

import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.formats.staging import Stage, flush
from mlxq.runtime.progress import Progress

VERSION = 1
_SECONDS_BETWEEN_ENTRIES = 0.5
_NOT_RESUMABLE = "several ranks cannot resume gptq or distillation"


class Journal:
    """The first line identifies the job, and each other line names a finished tensor."""

    def __init__(self, stage: Stage, worker: ThreadPoolExecutor) -> None:
        self.path = stage.root / "journal.jsonl"
        self.done: set[str] = set()
        self._folder, self._worker = stage.checkpoint, worker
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
        self._unsaved, self._saved_at = [], time.monotonic()

    def _append(self, names: list[str]) -> None:
        # The data goes first: an entry must never outlive it, even in a power cut.
        for shard in self._folder.glob("*.safetensors"):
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


def forget_progress(stage: Stage) -> None:
    """Call this before changing tensors that the journal lists as finished."""
    (stage.root / "journal.jsonl").unlink(missing_ok=True)


@contextmanager
def journal(
    stage: Stage,
    job: dict[str, str],
    shard_sizes: dict[str, int],
    progress: Progress,
    resumable: bool,
) -> Iterator[Journal]:
    """Resume if the staged files come from the same `job`. Its keys name what may have changed."""
    with ThreadPoolExecutor(1) as worker:
        result = Journal(stage, worker)
        header = {"version": VERSION, **job}
        earlier, *names = _read(result.path) or [None]
        found = {file.name: file.stat().st_size for file in stage.checkpoint.glob("*.safetensors")}
        if resumable and earlier == header and found == shard_sizes:
            result.done = set(names)
            progress.note(f"Resuming an interrupted run: {len(result.done)} tensors are done.")
        else:
            if isinstance(earlier, dict):
                changed = [key for key in header if earlier.get(key) != header[key]]
                what = changed[0] if changed else "staged files"
                why = f"the {what} changed since the interrupted run"
                progress.note(f"Starting afresh: {why if resumable else _NOT_RESUMABLE}.")
            forget_progress(stage)
            stage.clear()
        fresh = stage.scratch / "journal"
        fresh.write_text("".join(json.dumps(line) + "\n" for line in (header, *result.done)))
        os.replace(fresh, result.path)
        try:
            yield result
        finally:
            result.wait()
