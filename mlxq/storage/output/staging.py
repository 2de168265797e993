"""Building a checkpoint next to its destination, and then moving it there atomically.

.NAME.mlxq/          locked while a run is alive
    scratch/         files that only this run needs
    journal.jsonl    which tensors are finished
    checkpoint/      what becomes NAME
    replaced/        the earlier NAME, for the instant between two renames
    job-2/, job-3/   the last three again, for each job that found another's work here
    swapping.json    the folders that are being renamed together
"""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from mlxq.runtime import OutputError, size_text
from mlxq.storage.formats.checkpoint_files import with_files
from mlxq.storage.formats.edits import read_settings
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.manifest import MANIFEST, Manifest
from mlxq.storage.output.files import flush
from mlxq.storage.output.overwriting import (
    carry_card,
    check_edits_survive,
    check_output,
    files_within,
)
from mlxq.storage.output.swapping import (
    CHECKPOINT,
    REPLACED,
    Swap,
    recover,
    root_for,
    swap_together,
)

JOURNAL = "journal.jsonl"


def _has_finished_work(folder: Path) -> bool:
    journal = folder / JOURNAL
    return journal.is_file() and journal.read_bytes().count(b"\n") > 1


def _disk_bytes(folder: Path) -> int:
    return sum(512 * file.stat().st_blocks for file in (folder / CHECKPOINT).glob("[!.]*"))


class Stage:
    """The folder in which one output is built. `staging` creates it.

    Attributes:
        work: The folder of this run's job, once it is known.
        removes: The output is to be removed instead of replaced.
    """

    def __init__(self, output: Path, inputs: list[Path], overwrite: bool, removes: bool) -> None:
        self.output = output
        self._inputs = inputs
        self._overwrite = overwrite
        self.removes = removes
        self.root = root_for(output)
        self.scratch = self.root / "scratch"
        self.work: Path | None = None

    def file(self, name: str) -> Path:
        assert self.work, "a job must begin or resume first"
        return self.work / name

    @property
    def checkpoint(self) -> Path:
        return self.file(CHECKPOINT)

    def _jobs(self) -> list[Path]:
        return [self.root, *sorted(self.root.glob("job-*"))]

    def earlier_work(self) -> list[Path]:
        return [job for job in self._jobs() if job != self.work and _has_finished_work(job)]

    def begin(self) -> None:
        """Start in an empty folder.

        Other jobs' finished work is kept until this job is published.
        """
        folders = (self.root if n == 1 else self.root / f"job-{n}" for n in count(1))
        self.work = next(folder for folder in folders if not _has_finished_work(folder))
        self._clear(self.work)
        self.checkpoint.mkdir(parents=True)

    def _clear(self, job: Path) -> None:
        (job / JOURNAL).unlink(missing_ok=True)
        for entry in job.glob("[!.]*"):
            if entry.is_file():
                entry.unlink()
        shutil.rmtree(job / CHECKPOINT if job == self.root else job, ignore_errors=True)

    def discard(self) -> None:
        """Drop the work of this run's job."""
        if self.work:
            self._clear(self.work)

    def check_output(self) -> None:
        check_output(self.output, self._inputs, self._overwrite, keeps_card=not self.removes)

    def missing(self, needed: int) -> int:
        """Return how many of the checkpoint's `needed` bytes are not on disk yet."""
        others = map(_disk_bytes, self.earlier_work())
        # Until the job is known, assume that any earlier work could be resumed.
        return max(0, needed - (_disk_bytes(self.work) if self.work else max(others, default=0)))

    def check_space(self, needed: int, scratch: int = 0) -> None:
        free = shutil.disk_usage(self.root).free + needed - self.missing(needed)
        if needed + scratch > free:
            part = f" ({size_text(scratch)} of it for temporary files)" if scratch else ""
            held = ""
            if self.work and self.earlier_work():
                held = f", delete the unfinished work in {self.root}"
            raise OutputError(
                f"{self.output} needs {size_text(needed + scratch)} of disk space{part}, and "
                f"{size_text(free)} is free; make room{held} or choose another output"
            )

    def seal(self, manifest: Manifest) -> None:
        """List the finished checkpoint's files in its manifest, and flush them to disk."""
        names = [name for name in files_within(self.checkpoint) if not name.startswith(".")]
        listed = with_files(manifest, names, lambda name: (self.checkpoint / name).read_bytes())
        (self.checkpoint / MANIFEST).write_bytes(listed.to_bytes())
        # Otherwise a power cut could leave the final name pointing to files that were never
        # written.
        for path in [*self.checkpoint.rglob("[!.]*"), self.checkpoint]:
            flush(path)

    def swap(self) -> Swap:
        assert self.work or self.removes, "a job must begin or resume first"
        return Swap(self.output, self.work or self.root, self.removes)

    def forget_jobs(self) -> None:
        for job in self._jobs():
            (job / JOURNAL).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Finish or undo an interrupted replacement, and delete files that are no longer needed."""
        recover(self.output)
        for job in self._jobs():
            is_staged = (job / CHECKPOINT).exists()
            if is_staged:  # mlxq 0.1.0 kept no record of its swap.
                Swap(self.output, job).put_back()
            shutil.rmtree(job / REPLACED, ignore_errors=True)
            if not (is_staged and _has_finished_work(job)):
                self._clear(job)
        shutil.rmtree(self.scratch, ignore_errors=True)


def publish(stages: Sequence[Stage]) -> None:
    """Move every sealed stage to its output, or else leave all the outputs unchanged."""
    for stage in stages:
        stage.check_output()
        if not stage.removes:
            check_edits_survive(stage.output, read_settings(Folder(stage.checkpoint)), None)
    for stage in stages:
        if not stage.removes:
            carry_card(stage.output, stage.checkpoint)
    swap_together([stage.swap() for stage in stages])
    for stage in stages:
        stage.forget_jobs()


@contextmanager
def _locked(stage: Stage) -> Iterator[None]:
    stage.root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(stage.root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous run may have removed the folder between our opening it and locking it.
            won = os.path.samestat(os.fstat(descriptor), stage.root.stat())
        except (BlockingIOError, FileNotFoundError):
            won = False
        if not won:
            raise OutputError(
                f"another run is writing {stage.output}; wait for it, or choose another output"
            )
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staging(
    output: Path, inputs: list[Path], overwrite: bool, removes: bool = False
) -> Iterator[Stage]:
    """Lock and give a stage. However the run ends, only finished work is kept for resuming."""
    stage = Stage(output.resolve(), inputs, overwrite, removes)
    try:
        # Otherwise the output may belong to an interrupted swap that has to be finished first.
        if not stage.root.exists():
            stage.check_output()
        with _locked(stage):
            try:
                stage.tidy()
                stage.check_output()
                stage.scratch.mkdir()
                yield stage
            finally:
                stage.tidy()
                stage.work = None
                if not stage.earlier_work():
                    shutil.rmtree(stage.root, ignore_errors=True)
    except OSError as error:
        kept = "; run the same command to resume" if stage.earlier_work() else ""
        raise OutputError(f"cannot write {output}: {error.strerror or error}{kept}") from error
