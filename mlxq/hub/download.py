"""From what the user typed to a folder, downloading only the files that are asked for."""

import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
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
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status

from mlxq.formats.folder import Folder
from mlxq.formats.source import CONFIG
from mlxq.formats.tensor_files import Entry
from mlxq.hub.failures import beneath, hub_request, status_of
from mlxq.runtime import HubError, OptionError, SourceError

_HOST = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/", re.IGNORECASE)
_WITHIN_REPO = re.compile(
    r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<file>.+\.(?:safetensors|gguf|json)))?"
)
_WEIGHTS = (".safetensors", ".gguf")


class HubFolder(Folder):
    """A repo at one commit, of which the local cache has the files fetched so far."""

    repo_id: str

    def __init__(self, repo_id: str, revision: str | None, chosen: str | None) -> None:
        self.repo_id = repo_id
        self._headers: dict[str, dict[str, Entry]] = {}
        super().__init__(self._snapshot(revision), chosen)
        self.commit = self.root.name

    def _snapshot(self, revision: str | None) -> Path:
        try:
            return self._download([CONFIG], revision)
        except HubError as error:
            if status_of(beneath(error.__cause__)) != 404:
                raise
        # A mirror's API may name a newer commit than the one whose files it serves.
        with hub_request("download", self.repo_id), disable_progress_bars():
            return Path(hf_hub_download(self.repo_id, CONFIG, revision=revision)).parent

    def _download(self, names: list[str], revision: str | None) -> Path:
        large = any(name.endswith(_WEIGHTS) for name in names)
        bars = nullcontext if large else disable_progress_bars
        with hub_request("download", self.repo_id), bars():
            patterns = [glob.escape(name) for name in names]
            return Path(snapshot_download(self.repo_id, revision=revision, allow_patterns=patterns))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        try:
            with hub_request("list the files of", self.repo_id):
                tree = HfApi().list_repo_tree(self.repo_id, revision=self.commit, recursive=True)
                return {file.path: file.size for file in tree if isinstance(file, RepoFile)}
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
        if missing := [name for name in names if not (self.root / name).exists()]:
            self._download(missing, self.commit)

    def header(self, name: str) -> dict[str, Entry]:
        if (self.root / name).exists():
            return super().header(name)
        if name not in self._headers:
            with hub_request(f"read the header of {name} in", self.repo_id):
                parse = HfApi().parse_safetensors_file_metadata
                found = parse(self.repo_id, name, revision=self.commit).tensors
            self._headers[name] = {key: Entry(t.dtype, tuple(t.shape)) for key, t in found.items()}
        return self._headers[name]

    def part(self, name: str, offset: int, count: int) -> np.ndarray:
        if (self.root / name).exists():
            return super().part(name, offset, count)
        url = hf_hub_url(self.repo_id, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with hub_request(f"read part of {name} in", self.repo_id):
            response = get_session().get(url, headers=headers)
            hf_raise_for_status(response)
        # A server may ignore the range, and send everything.
        start = offset * (response.status_code != 206)
        return np.frombuffer(response.content, np.uint8)[start : start + count]

    @contextmanager
    def beginning(self, name: str, count: int) -> Iterator[Path]:
        if (self.root / name).exists():
            yield self.path(name)
            return
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.part(name, 0, min(count, self.size(name))).data)
            file.truncate(self.size(name))
            file.flush()
            yield Path(file.name)


def hub_address(text: str) -> re.Match[str] | None:
    """The repo, revision and file of a Hub id or URL."""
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
    """A folder, a file in one, a Hub id or a Hub URL."""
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
