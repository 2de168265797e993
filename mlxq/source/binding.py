"""Binding an opened source's tensors to its module tree, with any adapter merged in."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.binding import Binding, MissingTensors, Tensors, bind
from mlxq.model.arch.config import setting
from mlxq.model.arch.result_config import float_config
from mlxq.model.arch.tokenizer import load_stock_tokenizer
from mlxq.model.arch.unused import TOLERATED, is_unused_by_text
from mlxq.model.engine.in_place import protecting_batches
from mlxq.model.engine.model import LazyModel
from mlxq.model.memory.footprint import MemoryFootprint
from mlxq.model.memory.reading import shares_read
from mlxq.nn.module_tree import parameter_shapes
from mlxq.plan.request import Inventory
from mlxq.runtime import Progress, Silence, SourceError
from mlxq.source.omissions import unasked_omissions
from mlxq.source.opening import OpenedSource
from mlxq.source.update_rounding import UpdateRounding, rounded_updates
from mlxq.storage.formats.adapters.adapter import Adapter
from mlxq.storage.formats.bitnet import BITNET
from mlxq.storage.formats.companions import has_vocabulary
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.tables import head_name, same_values, table_name


@dataclass(frozen=True, eq=False)
class BoundModel(OpenedSource):
    """A source with its model. Its architecture has the settings that the tensors imply.

    Attributes:
        unbound: The source as it was opened.
        tensors: The tensors that were bound, by the source's own names.
    """

    unbound: OpenedSource
    tensors: Tensors
    binding: Binding
    _footprints: dict[tuple[int, int | None], MemoryFootprint | None] = field(default_factory=dict)

    @property
    def model(self) -> LazyModel:
        return self.binding.model

    @cached_property
    def base(self) -> "BoundModel":
        """The model without its adapter."""
        return _bind_base(self.unbound) if self.adapter else self

    @property
    def decoded_tensors(self) -> Tensors:
        """The tensors as floats, by the source's own names."""
        return self.source.tensors() if _binds_codes(self) else self.tensors

    @cached_property
    def inventory(self) -> Inventory:
        uncast = self.architecture.kept_in_own_type(self.model.module, self.model.tensors)
        return replace(self.task.inventory(self.model), uncast=uncast)

    @cached_property
    def float_config(self) -> dict[str, Any]:
        return float_config(self.architecture, self.model.module)

    @cached_property
    def shares_read(self) -> dict[str, float]:
        return shares_read(self.model, self.task.example())

    def footprint(self, dtype: mx.Dtype, kv_bits: int | None = None) -> MemoryFootprint | None:
        key = dtype.size, kv_bits
        if key not in self._footprints:
            self._footprints[key] = self.task.footprint(dtype, kv_bits)
        return self._footprints[key]


def runs_packed(opened: OpenedSource) -> bool:
    """Whether the architecture's own layers take BitNet's packed bytes as they are stored."""
    names = parameter_shapes(opened.architecture.build()) if opened.source.format == BITNET else ()
    return any(name.endswith(".weight_scale") for name in names)


def _binds_codes(opened: OpenedSource) -> bool:
    """Whether the tensors go through `sanitize` while packed, as in a stock loader."""
    return opened.source.format == MLX and not (opened.adapter and opened.adapter.is_peft)


def _check_vocabulary(opened: OpenedSource, adapter: Adapter, size: int) -> None:
    """Refuse an adapter that resizes the embedding without bringing a matching tokenizer."""
    origin = opened.task.origin
    if has_vocabulary(adapter.folder.names) or not origin.has_tokenizer:
        return
    known = len(load_stock_tokenizer(origin, opened.architecture))
    if known != size:
        raise SourceError(
            f"the adapter resizes the vocabulary to {size} tokens and has no tokenizer, while "
            f"the base's has {known}; save the tokenizer that it was trained with into its "
            "folder, with tokenizer.save_pretrained()"
        )


def _read_tensors(opened: OpenedSource, progress: Progress) -> tuple[Architecture, Tensors]:
    """Return the source's tensors, and the architecture with the tie flag that they imply."""
    if _binds_codes(opened):
        tensors = opened.source.stored_tensors()
        return opened.architecture.with_inferred_tie(tensors), tensors
    tensors = opened.source.tensors(not runs_packed(opened))
    architecture = opened.architecture.with_inferred_tie(tensors)
    table = table_name(tensors)
    head = head_name(tensors)
    if not (table and head and setting(architecture.config, "tie_word_embeddings")):
        return architecture, tensors
    if tensors[head].encoding or same_values(tensors[table], tensors[head]):
        # An adapter would otherwise take a head that only repeats the embedding for an untied one.
        return architecture, {k: x for k, x in tensors.items() if k != head or not opened.adapter}
    progress.note(f"The config ties {head}, but it has its own values, so they are kept.")
    return architecture.with_settings(tie_word_embeddings=False), tensors


def _refuse_unread_updates(architecture: Architecture, binding: Binding, trained: set[str]) -> None:
    # What `sanitize` drops on purpose is unused in transformers too, unless it is the head.
    unplaced = set().union(*binding.origins.values())
    unread = {x for x in trained.intersection(binding.dropped) if x in unplaced or head_name([x])}
    if lost := {name for name in unread if not is_unused_by_text(name)}:
        why = "; it always uses the embedding as its head" if head_name(lost) else ""
        raise SourceError(
            f"the adapter changes {min(lost)}, which {architecture} does not read{why}"
        )


def _bind_base(opened: OpenedSource) -> BoundModel:
    base = replace(opened, adapter=None, trained_on=None, omissions=TOLERATED)
    return bind_model(base, Silence())


def bind_model(opened: OpenedSource, progress: Progress) -> BoundModel:
    """Bind the tensors to a new module tree. Tensors that are not downloaded read as zeros.

    Raises:
        SourceError: The tensors do not fit the config, or the model would leave out more than
            `opened.omissions` allows.
    """
    opened = opened.unbound if isinstance(opened, BoundModel) else opened
    source, adapter = opened.source, opened.adapter
    architecture, tensors = _read_tensors(opened, progress)
    trained: set[str] = set()
    if adapter and adapter.is_peft:  # PEFT uses the source's names, so it is merged before binding.
        merged = adapter.merged(tensors)
        architecture = architecture.with_settings(**merged.settings)
        if "tie_word_embeddings" in merged.settings:
            progress.note(
                "The adapter trained the tied head and embedding separately, so they are untied."
            )
        if "vocab_size" in merged.settings:
            _check_vocabulary(opened, adapter, merged.settings["vocab_size"])
        tensors, trained = tensors | merged.tensors, set(merged.tensors)

    try:
        binding = bind(architecture, tensors, source.joined if _binds_codes(opened) else None)
    except MissingTensors as error:
        hint = "; is a shard missing?" if source.may_lack_shards else ""
        raise SourceError(f"{error}{hint}") from None
    _refuse_unread_updates(architecture, binding, trained)
    task = opened.task.with_architecture(architecture)
    model = binding.model
    model.forward = protecting_batches(task.forward)
    model.is_remote = source.is_streamed

    changed = {name for name, sources in binding.made_from.items() if sources & trained}
    if adapter and not adapter.is_peft:  # mlx-lm uses the module tree's names.
        updated = adapter.merged(model.tensors, model.embeddings).tensors
        model.tensors |= updated
        changed = set(updated)
    if changed and opened.rounding != UpdateRounding.NONE:
        base = _bind_base(opened).model.tensors
        model.tensors |= rounded_updates(base, model.tensors, changed, opened.rounding)
    binding = replace(binding, trained=frozenset(changed))

    for omission in unasked_omissions(task, binding, tensors, opened.omissions):
        opened.refuse_or_warn(omission, progress)
    return BoundModel(
        task=task,
        omissions=opened.omissions,
        adapter=adapter,
        trained_on=opened.trained_on,
        rounding=opened.rounding,
        progress=opened.progress,
        unbound=opened,
        tensors=tensors,
        binding=binding,
    )


def download_and_bind(opened: OpenedSource, progress: Progress) -> BoundModel:
    opened.source.download()
    return bind_model(opened, progress)
