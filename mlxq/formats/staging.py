"""Building a checkpoint beside its destination, and moving it there in one step.

.NAME.mlxq/       locked while a run is alive
    checkpoint/   what becomes NAME
    scratch/      files that only this run needs
    replaced/     the earlier NAME, for the instant between two renames
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlxq.formats.companions import is_companion
from mlxq.formats.folder import Folder
from mlxq.formats.source import CONFIG, LAYERS
from mlxq.runtime.errors import OutputError, RankError
from mlxq.runtime.wording import size_text, some_of

REPORT = "mlxq_report.json"
_OWN_ENDINGS = (".safetensors", ".safetensors.index.json", CONFIG, "README.md")


def _foreign_files(output: Path) -> list[str]:
    """What speaks against `output` being a checkpoint and nothing more."""
    names = Folder(output).names + [f"{e.name}/" for e in output.glob(".*") if e.is_dir()]
    if not {CONFIG, LAYERS} & {*names} or not any(name.endswith(".safetensors") for name in names):
        return [entry.name for entry in output.iterdir()]
    written_here = REPORT in names or LAYERS in names
    return [
        name
        for name in names
        if not is_companion(name)
        and name != ".cache/"
        and ("/" in name or not (written_here or name.endswith(_OWN_ENDINGS)))
    ]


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


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Stage:
    """Made by `staging`."""

    def __init__(self, output: Path, inputs: list[Path], overwrite: bool) -> None:
        self.output, self._inputs, self._overwrite = output, inputs, overwrite
        self.root = output.with_name(f".{output.name}.mlxq")
        self.checkpoint = self.root / "checkpoint"
        self.scratch = self.root / "scratch"
        self._replaced = self.root / "replaced"

    def check_output(self) -> None:
        check_output(self.output, self._inputs, self._overwrite)

    def clear(self) -> None:
        """Forget what an earlier run left."""
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        self.checkpoint.mkdir()

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            yield Path(name)

    def check_space(self, needed: int) -> None:
        taken = sum(512 * file.stat().st_blocks for file in self.checkpoint.glob("*"))
        if needed > (free := shutil.disk_usage(self.root).free + taken):
            raise OutputError(
                f"{self.output} needs {size_text(needed)} of disk space, and {size_text(free)} "
                "is free; make room or choose another output"
            )

    def publish(self) -> None:
        # Without this, a power cut could leave the new name on files that were never stored.
        for path in [*self.checkpoint.rglob("*"), self.checkpoint]:
            flush(path)
        self.check_output()
        if self.output.exists():
            self.output.rename(self._replaced)
        self.checkpoint.rename(self.output)

    def tidy(self) -> None:
        """Undo a replacement that was cut off half way, and drop what is of no further use."""
        if self._replaced.exists() and self.checkpoint.exists() and not self.output.exists():
            self._replaced.rename(self.output)
        for folder in (self._replaced, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)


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
    """A failure leaves nothing behind. An interrupt leaves the staged files, to resume from."""
    stage = Stage(output.resolve(), inputs, overwrite)
    try:
        stage.check_output()
        with _locked(stage):
            interrupted = False
            try:
                stage.tidy()
                stage.check_output()
                stage.checkpoint.mkdir(exist_ok=True)
                stage.scratch.mkdir()
                yield stage
            except (KeyboardInterrupt, RankError):
                interrupted = True
                raise
            finally:
                stage.tidy()
                if not interrupted:
                    shutil.rmtree(stage.root, ignore_errors=True)
    except OSError as error:
        raise OutputError(f"cannot write {output}: {error.strerror or error}") from error
