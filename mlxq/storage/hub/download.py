"""Resolving a path, Hub id or URL to a folder, and downloading its files on demand."""

import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from mlxq.runtime import HubError, OptionError, SourceError
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.source import CONFIG
from mlxq.storage.formats.tensor_files import ByteReader, Entry
from mlxq.storage.hub.failures import beneath, hub_request, in_time, status_of
from mlxq.storage.hub.ranges import fetch_range
from mlxq.storage.hub.spool import RemoteTensor
from mlxq.storage.hub.stream import Stream

_HOST = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/", re.IGNORECASE)
_WITHIN_REPO = re.compile(
    r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<file>.+\.(?:safetensors|gguf|json)))?"
)
_WEIGHTS = (".safetensors", ".gguf")
_FILES_AT_ONCE = 8
_HASHED_AT_ONCE = 1 << 26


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
    """A repo at one commit. The local cache has the files that have been fetched so far."""

    repo_id: str
    commit: str

    def __init__(self, repo_id: str, revision: str | None, chosen: str | None) -> None:
        self.repo_id = repo_id
        self._headers: dict[str, dict[str, Entry]] = {}
        self._metadata: dict[str, dict[str, str]] = {}
        self._hashes: dict[str, str] = {}
        self._streamed: dict[str, int] = {}
        self.stream: Stream | None = None
        super().__init__(self._snapshot(revision), chosen)
        self.commit = self.root.name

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
        bar = _Bar if name.endswith(_WEIGHTS) else NoBar
        with hub_request("download", self.repo_id):
            return Path(hf_hub_download(self.repo_id, name, revision=revision, tqdm_class=bar))

    def _listed_sizes(self) -> dict[str, int]:
        tree = HfApi().list_repo_tree(self.repo_id, revision=self.commit, recursive=True)
        files = [file for file in tree if isinstance(file, RepoFile)]
        self._hashes = {file.path: file.lfs.sha256 for file in files if file.lfs}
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
            if not offline or not any(name.endswith(_WEIGHTS) for name in cached.names):
                raise
            return {name: cached.size(name) for name in cached.names}

    @cached_property
    def names(self) -> list[str]:
        return sorted(name for name in self._sizes if "/." not in f"/{name}")

    def size(self, name: str) -> int:
        return self._sizes[name]

    def fetch(self, names: Iterable[str]) -> None:
        missing = [name for name in names if not (self._is_cached(name) or self.is_streamed(name))]
        pool = ThreadPoolExecutor(_FILES_AT_ONCE)
        try:
            list(pool.map(lambda name: self._download(name, self.commit), missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _is_cached(self, name: str) -> bool:
        return (self.root / name).exists()

    def _remote_header(self, name: str) -> dict[str, Entry]:
        if name not in self._headers:
            with hub_request(f"read the header of {name} in", self.repo_id):
                parse = HfApi().parse_safetensors_file_metadata
                header = parse(self.repo_id, name, revision=self.commit)
            self._metadata[name] = header.metadata
            # The tensors fill the rest of the file after its header.
            ends = [tensor.data_offsets[1] for tensor in header.tensors.values()]
            start = self.size(name) - max(ends, default=0)
            ordered = sorted(header.tensors.items(), key=lambda item: item[1].data_offsets)
            self._headers[name] = {
                key: Entry(tensor.dtype, tuple(tensor.shape), offset=start + tensor.data_offsets[0])
                for key, tensor in ordered
            }
        return self._headers[name]

    def header(self, name: str) -> dict[str, Entry]:
        if self._is_cached(name) and not self.is_streamed(name):
            return super().header(name)
        entries = self._remote_header(name)
        return {
            key: replace(entry, reader=self.reader(name, entry.offset, entry.shape))
            for key, entry in entries.items()
        }

    def metadata(self, name: str) -> dict[str, str]:
        if self._is_cached(name):
            return super().metadata(name)
        self._remote_header(name)
        return self._metadata[name]

    def is_streamed(self, name: str) -> bool:
        return self.stream is not None and name in self._streamed

    def reader(self, name: str, offset: int, shape: tuple[int, ...]) -> ByteReader | None:
        if not (self.stream and self.is_streamed(name)):
            return None
        return partial(self.stream.read, name, offset, len(shape) == 2)

    @contextmanager
    def streaming(
        self, tensors: Sequence[RemoteTensor], room: int, scratch: Path
    ) -> Iterator[Stream]:
        """Within this context, stream these tensors, keeping up to `room` bytes in `scratch`."""
        self._streamed = {tensor.file: self.size(tensor.file) for tensor in tensors}
        fetch = partial(fetch_range, self.repo_id, self.commit)
        self.stream = Stream(fetch, self._streamed, tensors, room, scratch)
        try:
            yield self.stream
        finally:
            self.stream.close()
            self.stream = None

    def keeping_reads(self) -> AbstractContextManager[None]:
        return self.stream.keeping_reads() if self.stream else nullcontext()

    def stock_copy(self, name: str) -> Path:
        if not (self.stream and self.is_streamed(name)):
            return super().stock_copy(name)
        self.stream.keep(name, 0, min(entry.offset for entry in self._remote_header(name).values()))
        return self.stream.sparse_copy(name)

    def sha256(self, name: str) -> str:
        if not (self.stream and self.is_streamed(name)):
            return super().sha256(name)
        if name not in self._hashes:
            hashed = hashlib.sha256()
            for start in range(0, self.size(name), _HASHED_AT_ONCE):
                hashed.update(
                    self.stream.fetch(name, start, min(_HASHED_AT_ONCE, self.size(name) - start))
                )
            self._hashes[name] = hashed.hexdigest()
        return self._hashes[name]

    def part(self, name: str, offset: int, count: int) -> np.ndarray:
        if self._is_cached(name):
            return super().part(name, offset, count)
        url = hf_hub_url(self.repo_id, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with hub_request(f"read part of {name} in", self.repo_id):
            response = get_session().get(
                url, headers=headers, timeout=3 * constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
            hf_raise_for_status(response)
        # A server may ignore the range, and send everything.
        start = 0 if response.status_code == 206 else offset
        return np.frombuffer(response.content, np.uint8)[start : start + count]

    @contextmanager
    def beginning(self, name: str, count: int) -> Iterator[Path]:
        if self._is_cached(name):
            yield self.path(name)
            return
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.part(name, 0, min(count, self.size(name))).data)
            file.truncate(self.size(name))
            file.flush()
            yield Path(file.name)


def hub_address(text: str) -> re.Match[str] | None:
    """Return the repo, revision and file of a Hub id or URL."""
    text = text.strip().removeprefix(f"{constants.ENDPOINT}/")
    if host := _HOST.match(text):
        text = re.split("[?#]", text[host.end() :])[0]
    return None if text.startswith(".") else _WITHIN_REPO.fullmatch(text.rstrip("/"))


def repo_name(text: str) -> str:
    """Return the id of a repo that is given by its id or its URL."""
    address = hub_address(text)
    if not address or address["revision"] or address["file"]:
        raise OptionError(f"{text!r} is not a Hub id such as org/name")
    return address["repo"]


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Folder:
    """Return the folder of a path, of a file's path, of a Hub id or of a Hub URL."""
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.lexists(path):
        if revision is not None:
            raise OptionError(f"--revision is for Hub repos, and {text} is on disk")
        if path.is_dir():
            return Folder(path)
        return Folder(path.parent, path.name if path.name.endswith(_WEIGHTS) else None)
    address = hub_address(text)
    if not address or address["repo"].endswith(_WEIGHTS):
        raise SourceError(f"{text!r} does not exist on disk, and is not a Hub id such as org/name")
    in_url = address["revision"] and unquote(address["revision"])
    if in_url and revision and in_url != revision:
        raise OptionError(f"the URL names revision {in_url}, and --revision names {revision}")
    file = unquote(address["file"] or "")
    return HubFolder(address["repo"], in_url or revision, file if file.endswith(_WEIGHTS) else None)
