"""Building a checkpoint beside its destination, and moving it there in one step.

.NAME.mlxq/          locked while a run is alive
    scratch/         files that only this run needs
    journal.jsonl    which tensors are finished
    checkpoint/      what becomes NAME
    replaced/        the earlier NAME, for the instant between two renames
    job-2/, job-3/   the last three again, for each job that found another's work here
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from mlxq.formats.companions import is_companion
from mlxq.formats.folder import Folder
from mlxq.formats.source import CONFIG, LAYERS, REPORT
from mlxq.output.files import flush
from mlxq.runtime import OutputError, size_text, some_of

JOURNAL = "journal.jsonl"
_OWN_ENDINGS = (".safetensors", ".safetensors.index.json", CONFIG, "README.md")


def _foreign_files(output: Path) -> list[str]:
    """What speaks against `output` being a checkpoint and nothing more."""
    names = Folder(output).names + [f"{e.name}/" for e in output.glob(".*") if e.is_dir()]
    if not {CONFIG, LAYERS} & {*names} or not any(name.endswith(".safetensors") for name in names):
        return [entry.name for entry in output.iterdir() if not entry.name.startswith("._")]
    written_here = REPORT in names or LAYERS in names
    rest = [name for name in names if not is_companion(name) and name != ".cache/"]
    return [n for n in rest if "/" in n or not (written_here or n.endswith(_OWN_ENDINGS))]


def check_output(output: Path, inputs: list[Path], overwrite: bool) -> None:
    """Refuse an output that would destroy something. `inputs` are what the job reads."""
    if not output.exists():
        return
    for path in (each.resolve() for each in inputs):
        if any(folder.exists() and folder.samefile(output) for folder in (path, *path.parents)):
            raise OutputError(f"{output} is or holds the source {path}; choose another output")
    if not output.is_dir():
        raise OutputError(f"{output} already exists and is not a folder; choose another output")
    if not overwrite:
        raise OutputError(f"{output} already exists; choose another output, or pass --overwrite")
    if foreign := _foreign_files(output):
        raise OutputError(
            f"--overwrite replaces only a checkpoint folder, and {output} holds "
            f"{some_of(foreign)}; move that away or choose another output"
        )


def _has_finished_work(folder: Path) -> bool:
    journal = folder / JOURNAL
    return journal.is_file() and journal.read_bytes().count(b"\n") > 1


def _disk_bytes(folder: Path) -> int:
    return sum(512 * file.stat().st_blocks for file in folder.glob("checkpoint/[!.]*"))


class Stage:
    """Made by `staging`. `work` is the folder of this run's job, once that is known."""

    def __init__(self, output: Path, inputs: list[Path], overwrite: bool) -> None:
        self.output, self._inputs, self._overwrite = output, inputs, overwrite
        self.root = output.with_name(f".{output.name}.mlxq")
        self.scratch = self.root / "scratch"
        self.work: Path | None = None

    def file(self, name: str) -> Path:
        assert self.work, "a job must begin or resume first"
        return self.work / name

    @property
    def checkpoint(self) -> Path:
        return self.file("checkpoint")

    def _jobs(self) -> list[Path]:
        return [self.root, *sorted(self.root.glob("job-*"))]

    def earlier_work(self) -> list[Path]:
        return [job for job in self._jobs() if job != self.work and _has_finished_work(job)]

    def begin(self) -> None:
        """Take an empty folder. What other jobs have finished stays until this one is published."""
        folders = (self.root if n == 1 else self.root / f"job-{n}" for n in count(1))
        self.work = next(folder for folder in folders if not _has_finished_work(folder))
        self._clear(self.work)
        self.checkpoint.mkdir(parents=True)

    def _clear(self, job: Path) -> None:
        (job / JOURNAL).unlink(missing_ok=True)
        for entry in job.glob("[!.]*"):
            if entry.is_file():
                entry.unlink()
        shutil.rmtree(job / "checkpoint" if job == self.root else job, ignore_errors=True)

    @contextmanager
    def discarded_on(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kind:
            if self.work:
                self._clear(self.work)
            raise

    def check_output(self) -> None:
        check_output(self.output, self._inputs, self._overwrite)

    def missing(self, needed: int) -> int:
        """Of the bytes that the whole checkpoint needs, those that are not on disk yet."""
        others = map(_disk_bytes, self.earlier_work())
        # Until the job is known, any earlier work may turn out to be its own.
        return max(0, needed - (_disk_bytes(self.work) if self.work else max(others, default=0)))

    def check_space(self, needed: int, scratch: int = 0) -> None:
        free = shutil.disk_usage(self.root).free + needed - self.missing(needed)
        if needed + scratch > free:
            others = self.earlier_work()
            part = f" ({size_text(scratch)} of it for files of the calibration)" * bool(scratch)
            held = f", delete the unfinished work in {self.root}" * bool(others and self.work)
            raise OutputError(
                f"{self.output} needs {size_text(needed + scratch)} of disk space{part}, and "
                f"{size_text(free)} is free; make room{held} or choose another output"
            )

    def store(self) -> None:
        """Without this, a power cut could leave the new name on files that were never stored."""
        for path in [*self.checkpoint.rglob("[!.]*"), self.checkpoint]:
            flush(path)

    def publish(self) -> None:
        self.store()
        self.check_output()
        if self.output.exists():
            self.output.rename(self.file("replaced"))
        self.checkpoint.rename(self.output)
        flush(self.output.parent)
        for job in self._jobs():
            (job / JOURNAL).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Undo a replacement that was cut off half way, and drop what is of no further use."""
        for job in self._jobs():
            replaced, is_staged = job / "replaced", (job / "checkpoint").exists()
            if replaced.exists() and is_staged and not self.output.exists():
                replaced.rename(self.output)
            shutil.rmtree(replaced, ignore_errors=True)
            if not (is_staged and _has_finished_work(job)):
                self._clear(job)
        shutil.rmtree(self.scratch, ignore_errors=True)


@contextmanager
def _locked(stage: Stage) -> Iterator[None]:
    stage.root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(stage.root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run before may have removed the folder between our opening and locking it.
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
def staging(output: Path, inputs: list[Path], overwrite: bool) -> Iterator[Stage]:
    """However the run ends, finished work stays to be resumed, and nothing else does."""
    stage = Stage(output.resolve(), inputs, overwrite)
    try:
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
        kept = "; the same command goes on from there" * bool(stage.earlier_work())
        raise OutputError(f"cannot write {output}: {error.strerror or error}{kept}") from error
