"""Resolving a path, a Hub id or a Hub URL to a folder."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants

from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.storage.formats.folder import Folder
from mlxq.storage.hub.download import WEIGHTS, HubFolder

_HOST = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/", re.IGNORECASE)
_WITHIN_REPO = re.compile(
    r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<file>.+\.(?:safetensors|gguf|json)))?"
)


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


def locate(
    source: str | os.PathLike[str], revision: str | None = None, progress: Progress | None = None
) -> Folder:
    """Return the folder of a path, of a file's path, of a Hub id or of a Hub URL."""
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.lexists(path):
        if revision is not None:
            raise OptionError(f"--revision is for Hub repos, and {text} is on disk")
        if path.is_dir():
            return Folder(path)
        return Folder(path.parent, path.name if path.name.endswith(WEIGHTS) else None)
    address = hub_address(text)
    if not address or address["repo"].endswith(WEIGHTS):
        raise SourceError(f"{text!r} does not exist on disk, and is not a Hub id such as org/name")
    in_url = address["revision"] and unquote(address["revision"])
    if in_url and revision and in_url != revision:
        raise OptionError(f"the URL names revision {in_url}, and --revision names {revision}")
    file = unquote(address["file"] or "")
    chosen = file if file.endswith(WEIGHTS) else None
    return HubFolder(address["repo"], in_url or revision, chosen, progress or Progress())
