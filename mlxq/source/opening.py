"""Opening a source model from its config and small files. No weights are downloaded."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mlxq.calibration.cache import digest
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.ignored import IgnoredSetting
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.unused import TOLERATED, Omissions
from mlxq.runtime import OptionError, Progress, Silence, SourceError, choices
from mlxq.runtime.arguments import PathLike
from mlxq.source.update_rounding import UpdateRounding
from mlxq.storage.formats.adapters.adapter import Adapter
from mlxq.storage.formats.adapters.files import trained_files, with_trained_files
from mlxq.storage.formats.detect import open_source
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.manifest import Lineage, lineage_of, read_manifest
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.source import Source
from mlxq.storage.hub.addresses import locate
from mlxq.storage.hub.source_card import Inherited, read_inherited
from mlxq.tasks.find import find_task
from mlxq.tasks.task import Task


@dataclass(frozen=True, eq=False)
class OpenedSource:
    """What a model's config and headers say. `bind_model` joins it with its tensors.

    Attributes:
        omissions: The parts that the model is allowed to go without.
        trained_on: The quantized checkpoint of this model that the adapter was trained on.
        rounding: How the adapter's update is rounded before a conversion.
        progress: Receives warnings about the source's card.
    """

    task: Task
    omissions: Omissions
    adapter: Adapter | None
    trained_on: "OpenedSource | None"
    rounding: UpdateRounding
    progress: Progress

    @property
    def source(self) -> Source:
        return self.task.origin.source

    @property
    def folder(self) -> Folder:
        return self.source.folder

    @property
    def architecture(self) -> Architecture:
        return self.task.architecture

    @property
    def trust_remote_code(self) -> bool:
        return self.task.origin.trusted

    @property
    def public_name(self) -> str:
        """The Hub id, or the name of a local source without its path."""
        return self.folder.repo_id or self.source.name

    def fingerprint(self) -> str:
        """Return a string that changes when the source or adapter does, without reading weights."""
        if not self.adapter:
            return self.source.fingerprint()
        files = self.task.origin.trained
        return (
            self.source.fingerprint()
            + self.adapter.fingerprint
            + (digest(sorted(files.items())) if files else "")
        )

    def digest(self) -> str:
        """Hash every byte of the model. Unlike the fingerprint, this is the same for a copy."""
        return digest([self.source.digest(), self.adapter and self.adapter.digest()])

    @cached_property
    def ignored_setting(self) -> IgnoredSetting | None:
        return self.task.ignored_setting()

    @property
    def context_length(self) -> int:
        """The longest context at which the stock library computes this model correctly."""
        longest = self.architecture.context_length
        return min(longest, self.ignored_setting.tokens) if self.ignored_setting else longest

    @cached_property
    def inherited(self) -> Inherited:
        """The licence, terms and metadata that a result takes from the source's card."""
        return read_inherited(self.source, self.progress)

    @property
    def _has_unread_terms(self) -> bool:
        """Whether its card is unreadable, or it is a checkpoint whose own source's card was."""
        earlier = read_manifest(self.folder) if self.source.owns_folder else None
        is_unfixed = "license" not in self.inherited.metadata
        return self.inherited.is_unread or bool(
            earlier and earlier.lineage.has_unread_terms and is_unfixed
        )

    def lineage(self) -> Lineage:
        """Return the repos that a result derives from.

        Raises:
            SourceError: The manifest of the source or of its adapter cannot be read.
        """
        lineage = replace(lineage_of(self.folder), has_unread_terms=self._has_unread_terms)
        if self.trained_on:
            lineage = lineage.joined(self.trained_on.lineage())
        return lineage.joined(lineage_of(self.adapter.folder)) if self.adapter else lineage

    def refuse_or_warn(self, omission: str, progress: Progress) -> None:
        """Report a part of the source that the model leaves out."""
        if not self.omissions.tolerated:
            raise SourceError(omission)
        progress.warn(f"Not all of the model is used: {omission}.")


def open_model(
    where: Folder | PathLike,
    progress: Progress,
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter: PathLike | None = None,
    as_stock: bool = False,
    omissions: Omissions = TOLERATED,
    trained_on: OpenedSource | None = None,
    rounding: UpdateRounding = UpdateRounding.NONE,
    settings: Mapping[str, Any] | None = None,
) -> OpenedSource:
    """Open a folder or a Hub repo, and refuse it if its config is unsupported.

    Args:
        as_stock: Leave an MLX checkpoint's config unchanged, even where its loader misreads it.
        trained_on: Its tokenizer and settings replace this model's. The adapter's replace both.
        settings: Entries that replace those of the config.
    """
    folder = where if isinstance(where, Folder) else locate(where, revision, progress)
    source = open_source(folder, progress)
    for key in ("quantization", "quantization_config"):
        if key in (settings or {}):
            raise OptionError(f"model_config cannot set {key}; give a size, such as bits=4")
    source.config |= copy.deepcopy(settings or {})
    merged = None if adapter is None else Adapter(locate(adapter, None, progress))
    trained = trained_files(merged.folder) if merged else {}
    if trained:
        progress.note(f"Using the files that were saved with the adapter: {choices(trained)}.")
    if trained_on:
        trained = with_trained_files(trained_files(trained_on.folder), trained)
    repair = not (as_stock and source.format == MLX)
    task = find_task(Origin(source, trust_remote_code, repair, trained, omissions.text_only))
    opened = OpenedSource(task, omissions, merged, trained_on, rounding, progress)
    if reason := task.why_incomplete():
        opened.refuse_or_warn(f"{folder} {reason}", progress)
    return opened


class Provenance:
    """Where a model in memory was loaded from. It gives the model's config, tokenizer and task."""

    KEY = "_provenance"

    def __init__(
        self,
        where: str,
        revision: str | None,
        trusted: bool,
        text_only: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._address = where, revision, trusted, text_only, settings

    @classmethod
    def of(cls, opened: OpenedSource, settings: Mapping[str, Any]) -> "Provenance":
        folder = opened.folder
        where = f"{folder}/{folder.chosen or ''}" if folder.repo_id else str(opened.source.location)
        text_only = opened.omissions.text_only
        provenance = cls(where, folder.commit, opened.trust_remote_code, text_only, dict(settings))
        provenance.task = opened.task
        return provenance

    def open(self) -> OpenedSource:
        where, revision, trusted, text_only, settings = self._address
        # Any other omission was accepted when the model was loaded.
        omissions = Omissions(text_only, tolerated=True)
        return open_model(
            where, Silence(), trusted, revision, omissions=omissions, settings=settings
        )

    @cached_property
    def task(self) -> Task:
        return self.open().task

    def __reduce__(self) -> tuple[Any, ...]:
        return Provenance, self._address
