"""A model by name: its files, its task and, on demand, its weights."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlxq.calibration.cache import digest
from mlxq.model.arch.binding import Binding, MissingTensors, bind
from mlxq.model.arch.config import setting
from mlxq.model.arch.ignored import IgnoredSetting
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.result_config import float_config
from mlxq.model.arch.tokenizer import load_stock_tokenizer
from mlxq.model.arch.unused import TOLERATED, Omissions, is_unused_by_text
from mlxq.model.engine.in_place import protecting_batches
from mlxq.model.engine.model import LazyModel
from mlxq.model.memory.footprint import MemoryFootprint
from mlxq.nn.module_tree import parameter_shapes
from mlxq.plan.request import Inventory
from mlxq.runtime import Progress, Silence, SourceError, choices
from mlxq.source.omissions import unasked_omissions
from mlxq.source.update_rounding import UpdateRounding, rounded_updates
from mlxq.storage.formats.adapters.adapter import Adapter
from mlxq.storage.formats.adapters.files import trained_files, with_trained_files
from mlxq.storage.formats.bitnet import BITNET
from mlxq.storage.formats.companions import has_vocabulary
from mlxq.storage.formats.detect import open_source
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.manifest import Lineage, lineage_of, read_manifest
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.tables import head_name, same_values, table_name
from mlxq.storage.hub.download import locate
from mlxq.storage.hub.source_card import Inherited, read_inherited
from mlxq.tasks.find import find_task
from mlxq.tasks.task import Task
from mlxq.tensor.lazy import LazyTensor


class OpenModel:
    """A source with its task. Opening it refuses what cannot be read, and downloads no weights.

    Args:
        as_stock: Leave an MLX checkpoint's config as it is, even where its loader misreads it.
        omissions: What the model may go without.
        trained_on: The quantized checkpoint of this model that the adapter was trained on. Its
            tokenizer and settings take the place of this model's, and the adapter's take theirs.
        rounding: How the adapter's update is prepared for a conversion.
    """

    def __init__(
        self,
        where: Folder | str | os.PathLike[str],
        progress: Progress,
        trust_remote_code: bool = False,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        as_stock: bool = False,
        omissions: Omissions = TOLERATED,
        trained_on: "OpenModel | None" = None,
        rounding: UpdateRounding = UpdateRounding.NONE,
    ) -> None:
        self.folder = where if isinstance(where, Folder) else locate(where, revision)
        self.source = open_source(self.folder, progress)
        self.trust_remote_code = trust_remote_code
        self._progress = progress
        self._adapter = adapter
        self.adapter = None if adapter is None else Adapter(locate(adapter))
        trained = trained_files(self.adapter.folder) if self.adapter else {}
        if trained:
            progress.note(f"Using the files that were saved with the adapter: {choices(trained)}.")
        self.rounding = rounding
        self.trained_on = trained_on
        if trained_on:
            trained = with_trained_files(trained_files(trained_on.folder), trained)
        repair = not (as_stock and self.source.format == MLX)
        self.omissions = omissions
        origin = Origin(self.source, trust_remote_code, repair, trained, omissions.text_only)
        self.task = find_task(origin)
        if reason := self.task.why_incomplete():
            self._refuse_or_warn(f"{self.folder} {reason}")
        self.architecture = self.task.architecture
        self._footprints: dict[tuple[int, int | None], MemoryFootprint | None] = {}

    def _refuse_or_warn(self, message: str) -> None:
        if not self.omissions.tolerated:
            raise SourceError(message)
        self._progress.warn(f"Not all of the model is used: {message}.")

    @property
    def public_name(self) -> str:
        """The Hub id, or the name of a local source without its path."""
        return self.folder.repo_id or self.source.name

    def fingerprint(self) -> str:
        if not self.adapter:
            return self.source.fingerprint()
        files = self.task.origin.trained
        return (
            self.source.fingerprint()
            + self.adapter.fingerprint
            + (digest(sorted(files.items())) if files else "")
        )

    def digest(self) -> str:
        """Hash every byte of the model. Unlike the fingerprint, that is the same for a copy."""
        return digest([self.source.digest(), self.adapter and self.adapter.digest()])

    def footprint(self, dtype: mx.Dtype, kv_bits: int | None = None) -> MemoryFootprint | None:
        key = dtype.size, kv_bits
        if key not in self._footprints:
            _ = self.inventory  # The config is settled with the tensors.
            self._footprints[key] = self.task.footprint(dtype, kv_bits)
        return self._footprints[key]

    def download(self) -> "OpenModel":
        self.source.download()
        return self

    def twin(self) -> "OpenModel":
        """Open the same model again, with nothing worked out yet and no messages."""
        return self._reopened(self._adapter, self.trained_on)

    @cached_property
    def base(self) -> "OpenModel":
        """The model without its adapter."""
        return self._reopened(None, None) if self.adapter else self

    def _reopened(
        self, adapter: str | os.PathLike[str] | None, trained_on: "OpenModel | None"
    ) -> "OpenModel":
        return OpenModel(
            self.folder,
            Silence(),
            self.trust_remote_code,
            adapter=adapter,
            omissions=self.omissions,
            trained_on=trained_on,
            rounding=self.rounding,
        )

    def _settle_tie(self, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Decide whether the head is tied, and drop one that only repeats the embedding."""
        architecture = self.architecture
        table = table_name(tensors)
        head = head_name(tensors)
        architecture.infer_tie(tensors)
        if not (table and head and setting(architecture.config, "tie_word_embeddings")):
            return tensors
        if tensors[head].encoding or same_values(tensors[table], tensors[head]):
            return {name: t for name, t in tensors.items() if name != head or not self.adapter}
        self._progress.note(f"The config ties {head}, but it has values of its own: keeping those.")
        architecture.change(tie_word_embeddings=False)
        return tensors

    def _check_vocabulary(self, size: int) -> None:
        """Refuse an adapter that resizes the embedding for tokens that no tokenizer here has."""
        origin = self.task.origin
        assert self.adapter
        if has_vocabulary(self.adapter.folder.names) or not origin.has_tokenizer:
            return
        known = len(load_stock_tokenizer(origin, self.architecture))
        if known != size:
            raise SourceError(
                f"the adapter resizes the vocabulary to {size} tokens and has no tokenizer, while "
                f"the base's has {known}; save the tokenizer that it was trained with into its "
                "folder, with tokenizer.save_pretrained()"
            )

    @cached_property
    def _tensors(self) -> tuple[dict[str, LazyTensor], set[str]]:
        """The tensors by the source's names, and those that an adapter has trained."""
        if self._sanitizes_codes:
            tensors = self.source.stored_tensors()
            self.architecture.infer_tie(tensors)
            return tensors, set()
        tensors = self._settle_tie(self.source.tensors(not self.runs_packed))
        if not (self.adapter and self.adapter.is_peft):
            return tensors, set()
        merged = self.adapter.merged(tensors)
        self.architecture.change(**merged.settings)
        if "tie_word_embeddings" in merged.settings:
            self._progress.note("The adapter trained the tied head and table apart: untying them.")
        if "vocab_size" in merged.settings:
            self._check_vocabulary(merged.settings["vocab_size"])
        return tensors | merged.tensors, set(merged.tensors)

    @property
    def decoded_tensors(self) -> dict[str, LazyTensor]:
        """The tensors as floats, by the source's own names."""
        return self.source.tensors() if self._sanitizes_codes else self._tensors[0]

    @cached_property
    def runs_packed(self) -> bool:
        """Whether the architecture's own layers take BitNet's bytes as they are."""
        names = parameter_shapes(self.architecture.build()) if self.source.format == BITNET else ()
        return any(name.endswith(".weight_scale") for name in names)

    @property
    def _sanitizes_codes(self) -> bool:
        return self.source.format == MLX and not (self.adapter and self.adapter.is_peft)

    def bind(self) -> Binding:
        """Bind the tensors to a new module tree."""
        tensors, trained = self._tensors
        join = self.source.joined if self._sanitizes_codes else None
        try:
            binding = bind(self.architecture, tensors, join)
        except MissingTensors as error:
            hint = "; is a shard missing?" if self.source.may_lack_shards else ""
            raise SourceError(f"{error}{hint}") from None
        # What `sanitize` drops on purpose is unused in transformers too, unless it is the head.
        unplaced = set().union(*binding.origins.values())
        unread = {
            x for x in trained.intersection(binding.dropped) if x in unplaced or head_name([x])
        }
        if lost := {name for name in unread if not is_unused_by_text(name)}:
            why = "; it always uses the embedding as its head" if head_name(lost) else ""
            raise SourceError(
                f"the adapter changes {min(lost)}, which {self.architecture} does not read{why}"
            )
        model = binding.model
        model.forward = protecting_batches(self.task.forward)
        model.is_remote = self.source.is_streamed
        changed = {name for name, sources in binding.made_from.items() if sources & trained}
        if self.adapter and not self.adapter.is_peft:
            merged = self.adapter.merged(model.tensors, model.embeddings).tensors
            model.tensors |= merged
            changed = set(merged)
        if changed and self.rounding != UpdateRounding.NONE:
            base = self.base.model.tensors
            model.tensors |= rounded_updates(base, model.tensors, changed, self.rounding)
        return replace(binding, trained=frozenset(changed))

    @cached_property
    def binding(self) -> Binding:
        """The model's binding. It is refused if it leaves out more than `omissions` allows."""
        binding = self.bind()
        for message in unasked_omissions(self.task, binding, self._tensors[0], self.omissions):
            self._refuse_or_warn(message)
        return binding

    @property
    def model(self) -> LazyModel:
        return self.binding.model

    @cached_property
    def inventory(self) -> Inventory:
        model = self.model
        uncast = self.architecture.kept_in_own_type(model.module, model.tensors)
        return replace(self.task.inventory(model), uncast=uncast)

    @cached_property
    def ignored_setting(self) -> IgnoredSetting | None:
        return self.task.ignored_setting()

    @property
    def context_length(self) -> int:
        """The longest context at which the stock library computes this model correctly."""
        longest = self.architecture.context_length
        return min(longest, self.ignored_setting.tokens) if self.ignored_setting else longest

    @cached_property
    def float_config(self) -> dict[str, Any]:
        return float_config(self.architecture, self.model.module)

    @cached_property
    def inherited(self) -> Inherited:
        return read_inherited(self.source, self._progress)

    @property
    def _has_unread_terms(self) -> bool:
        """Whether its card is unreadable, or it is a checkpoint whose own source's card was."""
        earlier = read_manifest(self.folder) if self.source.owns_folder else None
        is_unfixed = "license" not in self.inherited.metadata
        return self.inherited.is_unread or bool(
            earlier and earlier.lineage.has_unread_terms and is_unfixed
        )

    @cached_property
    def lineage(self) -> Lineage:
        lineage = replace(lineage_of(self.folder), has_unread_terms=self._has_unread_terms)
        if self.trained_on:
            lineage = lineage.joined(self.trained_on.lineage)
        return lineage.joined(lineage_of(self.adapter.folder)) if self.adapter else lineage


class Provenance:
    """Where a loaded model came from, for its config, its tokenizer and its task."""

    KEY = "_provenance"

    def __init__(
        self, where: str, revision: str | None, trusted: bool, text_only: bool = False
    ) -> None:
        self._address = where, revision, trusted, text_only

    @classmethod
    def of(cls, opened: OpenModel) -> "Provenance":
        folder = opened.folder
        where = f"{folder}/{folder.chosen or ''}" if folder.repo_id else str(opened.source.location)
        provenance = cls(where, folder.commit, opened.trust_remote_code, opened.omissions.text_only)
        provenance.task = opened.task
        return provenance

    def open(self) -> OpenModel:
        where, revision, trusted, text_only = self._address
        # Whatever else the model goes without was accepted when it was loaded.
        omissions = Omissions(text_only, tolerated=True)
        return OpenModel(where, Silence(), trusted, revision, omissions=omissions)

    @cached_property
    def task(self) -> Task:
        return self.open().task

    def __reduce__(self) -> tuple[Any, ...]:
        return Provenance, self._address
