"""A repo on the Hub as a folder, whose files are downloaded or streamed on demand."""

import hashlib
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import HfApi, RepoFile, hf_hub_download, snapshot_download
from huggingface_hub.utils import tqdm

from mlxq.runtime import HubError, Progress
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.hollow_files import write_hollow
from mlxq.storage.formats.source import CONFIG
from mlxq.storage.formats.tensor_files import ByteReader, Entry
from mlxq.storage.hub.failures import beneath, hub_request, in_time, status_of
from mlxq.storage.hub.headers import RemoteHeader, read_remote_header
from mlxq.storage.hub.pieces import RemoteTensor
from mlxq.storage.hub.ranges import ByteRange, RemoteFiles, concurrently
from mlxq.storage.hub.stream import Stream

WEIGHTS = (".safetensors", ".gguf")
# A stream keeps the tensors up to this size that were read while planning, such as the norms.
_SMALL_BYTES = 1 << 20


class _Bar(tqdm):
    """The client's progress bar, with a lock for threads alone.

    tqdm's own lock is for processes too, which makes macOS start `sys.executable` to track it.
    """

    _lock = threading.RLock()


class NoBar(_Bar):
    """A silent replacement for the Hub client's progress bar, for small files."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class HubFolder(Folder):
    """A repo at one commit. The local cache has the files that have been fetched so far.

    Until a file is downloaded or streamed, its tensors read as zeros. Those reads are noted, so
    that a stream can fetch them in bulk when it starts.
    """

    repo_id: str
    commit: str

    def __init__(
        self, repo_id: str, revision: str | None, chosen: str | None, progress: Progress
    ) -> None:
        self.repo_id = repo_id
        self._headers: dict[str, RemoteHeader] = {}
        self._hashes: dict[str, str] = {}
        self._blob_ids: dict[str, str] = {}
        self._parts: dict[ByteRange, bytearray] = {}
        self._noted: set[ByteRange] = set()
        self._keeps_reads = False
        self._stream: Stream | None = None
        super().__init__(self._snapshot(revision), chosen)
        self.commit = self.root.name
        self._remote = RemoteFiles(repo_id, self.commit, progress)

    def _snapshot(self, revision: str | None) -> Path:
        """Return the revision's folder in the cache, after downloading any config."""
        download = partial(snapshot_download, self.repo_id, revision=revision, tqdm_class=NoBar)
        try:
            with hub_request("download", self.repo_id):
                return Path(in_time(lambda: download(allow_patterns=[CONFIG])))
        except HubError as error:
            if status_of(beneath(error.__cause__)) != 404:
                raise
        # A mirror's API may name a newer commit than the one whose files it serves.
        return self._download(CONFIG, revision).parent

    def _download(self, name: str, revision: str | None) -> Path:
        bar = _Bar if name.endswith(WEIGHTS) else NoBar
        with hub_request("download", self.repo_id):
            return Path(hf_hub_download(self.repo_id, name, revision=revision, tqdm_class=bar))

    def _listed_sizes(self) -> dict[str, int]:
        tree = HfApi().list_repo_tree(self.repo_id, revision=self.commit, recursive=True)
        files = [file for file in tree if isinstance(file, RepoFile)]
        self._hashes = {file.path: file.lfs.sha256 for file in files if file.lfs}
        self._blob_ids = {file.path: file.blob_id for file in files}
        return {file.path: file.size for file in files}

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """The size of every file. Offline, the cached files are used if they include weights."""
        try:
            with hub_request("list the files of", self.repo_id):
                return in_time(self._listed_sizes)
        except HubError as error:
            cached = Folder(self.root)
            offline = status_of(error.__cause__) is None and self.root.exists()
            if not offline or not any(name.endswith(WEIGHTS) for name in cached.names):
                raise
            return {name: cached.size(name) for name in cached.names}

    @cached_property
    def names(self) -> list[str]:
        return sorted(name for name in self._sizes if "/." not in f"/{name}")

    def size(self, name: str) -> int:
        return self._sizes[name]

    def stamp(self, name: str) -> str:
        # Offline, the name of a cached file's blob is the same hash.
        listed = self.size(name) and self._hashes.get(name, self._blob_ids.get(name))
        return listed or (self.root / name).resolve().name

    def fetch(self, names: Iterable[str]) -> None:
        missing = [name for name in names if not (self._is_cached(name) or self.is_streamed(name))]
        concurrently(lambda name: self._download(name, self.commit), missing)

    def _is_cached(self, name: str) -> bool:
        return (self.root / name).exists()

    def _remote_header(self, name: str) -> RemoteHeader:
        if name not in self._headers:
            size = self.size(name)
            self._headers[name] = read_remote_header(self._remote, name, size, self.repo_id)
        return self._headers[name]

    def fetch_headers(self, names: Iterable[str]) -> None:
        concurrently(self._remote_header, [name for name in names if not self._is_cached(name)])

    def header(self, name: str) -> dict[str, Entry]:
        if self._is_cached(name) and not self.is_streamed(name):
            return super().header(name)
        return {
            key: replace(entry, reader=self.reader(name, entry.offset, entry.nbytes))
            for key, entry in self._remote_header(name).entries.items()
        }

    def metadata(self, name: str) -> dict[str, str]:
        if self._is_cached(name):
            return super().metadata(name)
        return self._remote_header(name).metadata

    def is_streamed(self, name: str) -> bool:
        return self._stream is not None and name in self._stream.files

    def reader(self, name: str, offset: int, nbytes: int) -> ByteReader | None:
        stream = self._stream if self.is_streamed(name) else None
        if not (nbytes and (stream or not self._is_cached(name))):
            return None
        tensor = ByteRange(name, offset, offset + nbytes)

        def read(start: int, count: int) -> np.ndarray:
            wanted = ByteRange(name, offset + start, offset + start + count)
            if stream and count:
                return stream.read(tensor, wanted, self._keeps_reads)
            if count and (self._keeps_reads or count == nbytes <= _SMALL_BYTES):
                self._noted.add(wanted)
            return np.zeros(count, np.uint8)

        return read

    @contextmanager
    def streaming(
        self, tensors: Sequence[RemoteTensor], room: int, scratch: Path
    ) -> Iterator[Stream]:
        """Within this context, stream these tensors, keeping up to `room` bytes in `scratch`."""
        self._stream = Stream(self._remote, tensors, self._noted, room, scratch)
        self.scratch = scratch
        try:
            self._stream.start()
            yield self._stream
        finally:
            self._stream.close()
            self._stream = self.scratch = None

    @contextmanager
    def keeping_reads(self) -> Iterator[None]:
        before, self._keeps_reads = self._keeps_reads, True
        try:
            yield
        finally:
            self._keeps_reads = before

    def put_stock_copy(self, name: str, path: Path) -> None:
        stream = self._stream
        if not (stream and self.is_streamed(name)):
            return super().put_stock_copy(name, path)
        header = self._remote_header(name)
        places = {
            k: ByteRange(name, x.offset, x.offset + x.nbytes) for k, x in header.entries.items()
        }
        parts = {key: stream.kept_parts(x) for key, x in places.items() if stream.has_kept(x)}
        return write_hollow(path, header.stored, parts)

    def sha256(self, name: str) -> str:
        if not (self._stream and self.is_streamed(name)):
            return super().sha256(name)
        if name not in self._hashes:
            hashed = hashlib.sha256()
            self._stream.fetch(ByteRange(name, 0, self.size(name)), hashed.update)
            self._hashes[name] = hashed.hexdigest()
        return self._hashes[name]

    def part(self, name: str, offset: int, count: int) -> np.ndarray:
        if self._is_cached(name):
            return super().part(name, offset, count)
        wanted = ByteRange(name, offset, offset + count)
        if wanted not in self._parts:
            self._parts[wanted] = self._remote.read(wanted)
        return np.frombuffer(self._parts[wanted], np.uint8)

    @contextmanager
    def beginning(self, name: str, count: int) -> Iterator[Path]:
        if self._is_cached(name):
            yield self.path(name)
            return
        with tempfile.NamedTemporaryFile() as file:
            self._remote.fetch(ByteRange(name, 0, min(count, self.size(name))), file.write)
            file.truncate(self.size(name))
            file.flush()
            yield Path(file.name)
