"""mlxq_manifest.json: the files that a checkpoint consists of, and where its weights came from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from mlxq.runtime import SourceError
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.text import check_version, json_bytes

MANIFEST = "mlxq_manifest.json"
VERSION = 2
_TYPES: dict[str, type] = dict.fromkeys(("local_source", "unread_terms", "draft_head"), bool)
_TYPES |= dict.fromkeys(("source_repos", "files", "uploaded_edits"), list)
_TYPES |= dict.fromkeys(("licences", "settings"), dict)
_NEW_IN_VERSION_2: dict[str, Any] = {"unread_terms": False, "settings": {}, "uploaded_edits": []}


@dataclass(frozen=True)
class Lineage:
    """Where weights came from.

    Attributes:
        repos: The sources that are Hub repos.
        is_local: At least one source is not a Hub repo, so its intended visibility is unknown.
        has_unread_terms: A source's card could not be read, so its licence and gating are unknown.
    """

    repos: tuple[str, ...] = ()
    is_local: bool = True
    has_unread_terms: bool = False

    def with_repos(self, repos: Iterable[str | None]) -> "Lineage":
        return replace(self, repos=tuple(dict.fromkeys([*self.repos, *filter(None, repos)])))

    def joined(self, other: "Lineage") -> "Lineage":
        return Lineage(
            self.with_repos(other.repos).repos,
            self.is_local or other.is_local,
            self.has_unread_terms or other.has_unread_terms,
        )


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's own record.

    Attributes:
        licences: The checksum of each licence file as it was written, to detect later edits.
        settings: The same for the configs and chat templates. Empty in version 1.
        uploaded_edits: The checksums of the edited settings that this checkpoint has uploaded. A
            later upload of it may replace those.
    """

    lineage: Lineage
    is_draft_head: bool = False
    files: tuple[str, ...] = ()
    licences: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    uploaded_edits: tuple[str, ...] = ()

    def to_bytes(self) -> bytes:
        return json_bytes(
            {
                "version": VERSION,
                "source_repos": self.lineage.repos,
                "local_source": self.lineage.is_local,
                "unread_terms": self.lineage.has_unread_terms,
                "draft_head": self.is_draft_head,
                "files": sorted({*self.files, MANIFEST}),
                "licences": dict(sorted(self.licences.items())),
                "settings": dict(sorted(self.settings.items())),
                "uploaded_edits": sorted({*self.uploaded_edits}),
            }
        )


def read_manifest(folder: Folder) -> Manifest | None:
    """Read a folder's manifest. Checkpoints from other programs or from mlxq 0.1.0 have none."""
    if MANIFEST not in folder.names:
        return None
    saved = folder.json(MANIFEST)
    check_version(saved, VERSION, f"{MANIFEST} of {folder}")
    saved = _NEW_IN_VERSION_2 | saved
    for key, kind in _TYPES.items():
        if not isinstance(saved.get(key), kind):
            raise SourceError(f"{MANIFEST} of {folder} is damaged: it has no valid {key}")
    repos = tuple(map(str, saved["source_repos"]))
    return Manifest(
        Lineage(repos, saved["local_source"], saved["unread_terms"]),
        saved["draft_head"],
        tuple(map(str, saved["files"])),
        saved["licences"],
        saved["settings"],
        tuple(map(str, saved["uploaded_edits"])),
    )


def lineage_of(source: Folder) -> Lineage:
    """Return the lineage of a model that is made from this folder or repo."""
    repo = source.repo_id or source.cached_repo_id
    of_repo = Lineage((repo,), is_local=False) if repo else Lineage()
    earlier = None if repo else read_manifest(source)
    return of_repo.with_repos(earlier.lineage.repos) if earlier else of_repo
