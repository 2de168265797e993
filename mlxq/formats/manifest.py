"""mlxq_manifest.json: the files that a checkpoint consists of, and where its weights came from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mlxq.formats.folder import Folder
from mlxq.formats.text import check_version, json_bytes
from mlxq.runtime import SourceError

MANIFEST = "mlxq_manifest.json"
VERSION = 1


@dataclass(frozen=True)
class Lineage:
    """Where weights came from.

    Attributes:
        repos: The Hub repos among their sources.
        is_local: Some source is no Hub repo, so nothing tells who may see it.
    """

    repos: tuple[str, ...] = ()
    is_local: bool = True

    def with_repos(self, repos: Iterable[str | None]) -> "Lineage":
        return replace(self, repos=tuple(dict.fromkeys([*self.repos, *filter(None, repos)])))

    def joined(self, other: "Lineage") -> "Lineage":
        return Lineage(self.with_repos(other.repos).repos, self.is_local or other.is_local)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Manifest:
    """`licences` has a checksum of each licence file, which tells one that a person has changed."""

    lineage: Lineage
    is_draft_head: bool = False
    files: tuple[str, ...] = ()
    licences: dict[str, str] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return json_bytes(
            {
                "version": VERSION,
                "source_repos": self.lineage.repos,
                "local_source": self.lineage.is_local,
                "draft_head": self.is_draft_head,
                "files": sorted({*self.files, MANIFEST}),
                "licences": dict(sorted(self.licences.items())),
            }
        )


def read_manifest(folder: Folder) -> Manifest | None:
    """Read a folder's manifest. One from another program or from mlxq 0.1.0 has none."""
    if MANIFEST not in folder.names:
        return None
    saved = folder.json(MANIFEST)
    check_version(saved, VERSION, f"{MANIFEST} of {folder}")
    kinds = {"source_repos": list, "local_source": bool, "draft_head": bool}
    for key, kind in (kinds | {"files": list, "licences": dict}).items():
        if not isinstance(saved.get(key), kind):
            raise SourceError(f"{MANIFEST} of {folder} is damaged: it has no valid {key}")
    lineage = Lineage(tuple(map(str, saved["source_repos"])), saved["local_source"])
    return Manifest(
        lineage, saved["draft_head"], tuple(map(str, saved["files"])), saved["licences"]
    )


def lineage_of(source: Folder) -> Lineage:
    """Return the lineage of what is made from this folder or repo."""
    repo = source.repo_id or source.cached_repo_id
    of_repo = Lineage((repo,), is_local=False) if repo else Lineage()
    earlier = None if repo else read_manifest(source)
    return of_repo.with_repos(earlier.lineage.repos) if earlier else of_repo
