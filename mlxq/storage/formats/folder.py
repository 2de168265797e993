"""The files of a model, whether on disk or still on the Hub."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from mlxq.runtime import SourceError
from mlxq.storage.formats.tensor_files import (
    ByteReader,
    Entry,
    read_bytes,
    read_header,
    read_metadata,
)
from mlxq.storage.formats.text import read_json_object

_LFS_POINTER = b"version https://git-lfs"


class Folder:
    """A folder on disk.

    Attributes:
        chosen: The weights file that the user named, if any.
        scratch: The folder for temporary copies of its files, instead of the system's.
    """

    repo_id: str | None = None
    commit: str | None = None
    scratch: Path | None = None

    def __init__(self, root: Path, chosen: str | None = None) -> None:
        self.root = root
        self.chosen = chosen

    def __str__(self) -> str:
        return self.repo_id or str(self.root)

    @property
    def address(self) -> str:
        """The path or Hub URL that leads to exactly these files, and to the chosen one."""
        if not self.repo_id:
            return str(self.root / (self.chosen or ""))
        if self.chosen:
            return f"{self.repo_id}/blob/{self.commit}/{quote(self.chosen)}"
        return f"{self.repo_id}/tree/{self.commit}"

    @property
    def cached_repo_id(self) -> str | None:
        """The repo id, if this folder is a snapshot in the Hub client's cache."""
        entry = self.root.parent.parent.name
        is_snapshot = self.root.parent.name == "snapshots" and entry.startswith("models--")
        return entry.removeprefix("models--").replace("--", "/") if is_snapshot else None

    @property
    def name(self) -> str:
        """The model's name, without its path."""
        return (self.cached_repo_id or self.root.name).rpartition("/")[2]

    @cached_property
    def names(self) -> list[str]:
        """Files at the top and one level down, as relative paths."""
        try:
            top = [entry for entry in self.root.iterdir() if not entry.name.startswith(".")]
        except OSError as error:
            raise SourceError(f"cannot read {self.root}: {error.strerror}") from None
        paths = [*top, *(path for entry in top if entry.is_dir() for path in entry.glob("[!.]*"))]
        return sorted(p.relative_to(self.root).as_posix() for p in paths if not p.is_dir())

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that these files are on disk."""

    def fetch_headers(self, names: Iterable[str]) -> None:
        """Fetch the headers of these safetensors files together, if they are not on disk."""

    def stamp(self, name: str) -> object:
        """Return a value that changes when a file does, without reading the file."""
        stat = self.path(name).stat()
        return stat.st_size, stat.st_mtime_ns

    def size(self, name: str) -> int:
        return self.path(name).stat().st_size

    def path(self, name: str) -> Path:
        """Return the path of a file. Refuse a broken link or an LFS pointer."""
        self.fetch([name])
        path = self.root / name
        if path.is_symlink() and not path.exists():
            target = os.readlink(path)
            raise SourceError(f"{path} is a link to {target}, which is missing; download it again")
        if not path.is_file():
            raise SourceError(f"{path} is missing; download it again")
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise SourceError(f"cannot read {path}: {error.strerror}") from None
        if start == _LFS_POINTER:
            raise SourceError(f"{path} is a git-lfs pointer; run `git lfs pull` in {self.root}")
        return path

    def json(self, name: str) -> dict[str, Any]:
        return read_json_object(self.path(name))

    def header(self, name: str) -> dict[str, Entry]:
        return read_header(self.path(name))

    def metadata(self, name: str) -> dict[str, str]:
        """Return the metadata in the header of a safetensors file."""
        return read_metadata(self.path(name))

    def sha256(self, name: str) -> str:
        with self.path(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_streamed(self, name: str) -> bool:
        """Return whether a file's tensors are fetched on demand instead of being stored on disk."""
        return False

    def reader(self, name: str, offset: int, nbytes: int) -> ByteReader | None:
        """Return a reader for the tensor at this offset, if the file is not on disk."""
        return None

    def keeping_reads(self) -> AbstractContextManager[None]:
        """Within this context, reads of streamed files are kept on disk and prefetch nothing."""
        return nullcontext()

    def put_stock_copy(self, name: str, path: Path) -> None:
        """Give a stock loader a file at `path`. For a streamed file, it has the kept reads."""
        path.symlink_to(self.path(name).absolute())

    def part(self, name: str, offset: int, count: int) -> np.ndarray:
        """Read some bytes of a file, without downloading the rest."""
        return read_bytes(self.path(name), offset, count)

    @contextmanager
    def beginning(self, name: str, count: int) -> Iterator[Path]:
        """Give a file of the full size in which at least the first `count` bytes are valid."""
        yield self.path(name)
