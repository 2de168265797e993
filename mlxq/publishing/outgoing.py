"""Preparing a checkpoint for upload: only its own files, with no local names in them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.quality.report import Report, with_placeholders
from mlxq.runtime import Progress, SourceError, some_of
from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.checkpoint_files import checkpoint_files, is_settings_file, shards_of
from mlxq.storage.formats.companions import is_loader_file
from mlxq.storage.formats.edits import edited_settings, read_settings
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.local_paths import is_config, without_local_paths
from mlxq.storage.formats.manifest import MANIFEST, Lineage, read_manifest
from mlxq.storage.formats.shards import INDEX
from mlxq.storage.formats.source import REPORT, Source
from mlxq.storage.formats.text import json_bytes

Content = Path | bytes


def content_bytes(content: Content) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


@dataclass(frozen=True)
class Outgoing:
    """A checkpoint to upload.

    Attributes:
        files: Every file except the card, by its name in the repo.
        weight_bytes: The size of its shards.
    """

    folder: Path
    files: dict[str, Content]
    card: Card | None
    report: Report | None
    lineage: Lineage
    weight_bytes: int
    uploaded_edits: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, bytes]:
        """The content of its configs and chat templates."""
        return {name: content_bytes(x) for name, x in self.files.items() if is_settings_file(name)}


def _base_models(card: Card | None) -> list[str]:
    names = card.texts("base_model") if card else []
    return [name for name in names if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)]


def _lineage(folder: Folder, report: Report | None, card: Card | None) -> Lineage:
    """Find the sources in the manifest or report.

    Other named repos can only restrict visibility.
    """
    lineage = Lineage()
    if manifest := read_manifest(folder):
        lineage = manifest.lineage
    elif report and report.source_commit:
        lineage = Lineage((report.source,), is_local="adapter" in report.settings)
    return lineage.with_repos([*_base_models(card), folder.cached_repo_id])


def _names(folder: Folder) -> set[str]:
    """List the checkpoint's files, and refuse a missing or truncated shard."""
    source = Source(folder, Progress())
    source.tensors()
    weights = {*source.weight_files, *source.module_files, *{INDEX}.intersection(folder.names)}
    return checkpoint_files(folder) - shards_of(folder) | weights


def _content(folder: Folder, name: str, names: set[str]) -> Content:
    path = folder.path(name)
    if is_config(name):
        return without_local_paths({name: path.read_bytes()})[name]
    if name == REPORT:
        saved = folder.json(REPORT)
        settings = with_placeholders(saved["settings"])
        return path if settings == saved["settings"] else json_bytes(saved | {"settings": settings})
    if name == MANIFEST and (manifest := read_manifest(folder)):
        # A template that the user has added is part of the checkpoint that the next one replaces.
        files = names & {*manifest.files, *filter(is_loader_file, names)}
        licences = {name: x for name, x in manifest.licences.items() if name in files}
        settings = without_local_paths(read_settings(folder))
        edits = (*manifest.uploaded_edits, *edited_settings(manifest, settings).values())
        return replace(
            manifest, files=(*files,), licences=licences, uploaded_edits=edits
        ).to_bytes()
    return path


def read_outgoing(root: Path, progress: Progress) -> Outgoing:
    if not root.is_dir():
        raise SourceError(f"{root} is not a folder")
    folder = Folder(root)
    names = _names(folder)
    if others := [name for name in folder.names if name not in names]:
        progress.note(
            f"Not uploading files that are not part of the checkpoint: {some_of(others)}."
        )
    report = Report.load(root) if REPORT in names else None
    card = Card.read(root / CARD) if CARD in names else None
    files = {name: _content(folder, name, names) for name in sorted(names - {CARD})}
    manifest = read_manifest(folder)
    edits = manifest.uploaded_edits if manifest else ()
    nbytes = sum(folder.size(name) for name in names if name.endswith(".safetensors"))
    return Outgoing(root, files, card, report, _lineage(folder, report, card), nbytes, edits)
