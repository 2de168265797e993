"""The tensors of a source that its architecture does not use, and which of them matter."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxq.model.arch.advice import tower_layers
from mlxq.model.arch.binding import Binding
from mlxq.model.arch.config import Config, setting, without_draft_layers
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError, some_of
from mlxq.storage.formats.tables import table_name
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.names import natural_key

# Values that a model recomputes, and the ranges of simulated activation quantization.
_BUFFER = re.compile(
    r"(inv_freq|position_ids|token_type_ids|(attn|attention)\.(masked_)?bias|causal_mask|"
    r"(cos|sin)_cached|rope\.freqs|num_batches_tracked|_extra_state|"
    r"[._](input|output|activation|prob|[qkv]|kv|[kv]_cache)_"
    r"((global_)?scale|scale_ub|zero_point))$"
)
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|draft)")
TOWER = re.compile("vis(ion|ual)|audio")
_TOWER_OR_PROJECTOR = re.compile(f"{TOWER.pattern}|image|multi_modal|mm_proj")
# BERT's pooler is only for classifiers. Embeddings are pooled from the hidden states.
_POOLER = re.compile(r"(^|\.)pooler\.")


@dataclass(frozen=True)
class Omissions:
    """The parts that the user allows a model to omit: its towers, and tensors that match `drop`.

    Any other omission is refused. If the model is only inspected, as by `evaluate`, it is
    `tolerated` with a warning.
    """

    text_only: bool = False
    drop: Sequence[str] = ()
    tolerated: bool = False

    def matches_drop(self, name: str) -> bool:
        return any(Rule(pattern, None).matches(name) for pattern in self.drop)

    def allowed(self, tensors: Collection[str], dropped: Collection[str]) -> set[str]:
        """Return the `dropped` tensors that the user has allowed to be dropped.

        Raises:
            OptionError: A pattern matches none of the dropped tensors.
        """
        for pattern in self.drop:
            if not any(map(Rule(pattern, None).matches, dropped)):
                raise OptionError(
                    f"--drop {pattern!r} matches none of the tensors that the architecture does "
                    f"not use ({some_of(dropped) or 'there are none'})"
                )
        allowed = set(filter(self.matches_drop, dropped))
        if self.text_only:
            allowed |= dropped_with_towers(tensors, dropped)
        return allowed


TOLERATED = Omissions(tolerated=True)


def dropped_with_towers(tensors: Collection[str], dropped: Collection[str]) -> set[str]:
    """Return the source's `tensors` that are `dropped` as part of a tower or its projector."""
    named = set(filter(_TOWER_OR_PROJECTOR.search, dropped))
    if not named:
        return set()
    # Projectors have many names, but are always outside the module with the token embedding.
    root = re.sub(r"\w+\.weight$", "", table_name(tensors) or "")
    outside = {name for name in tensors if not name.startswith(root) and "lm_head" not in name}
    return named | outside.intersection(dropped)


def is_unused_by_text(name: str) -> bool:
    """Whether the tensor belongs to a draft head, a tower, a projector or a pooler."""
    return any(pattern.search(name) for pattern in (_DRAFT, _TOWER_OR_PROJECTOR, _POOLER))


def _blocks_and_layers(binding: Binding) -> set[str]:
    layers = {name.rpartition(".")[0] for name in binding.model.tensors} - {""}
    return layers | {
        path for path, _ in binding.model.module.named_modules() if path[-1:].isdigit()
    }


def _is_inside(name: str, paths: set[str]) -> bool:
    """Whether a tensor belongs to a layer of the model, or is inside one of its numbered blocks."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return name.rpartition(".")[0] in paths or bool(block and block[0] in paths)


def draft_tensors(config: Config, binding: Binding) -> list[str]:
    """List the source's tensors of a draft head, which may be stored as blocks after the last."""
    names = [name for name in binding.dropped if _DRAFT.search(name)]
    if names or without_draft_layers(config) == config:
        return names
    depth = setting(config, "num_hidden_layers", "num_layers") or 0

    def is_after_last_block(name: str) -> bool:
        block = re.search(r"layers\.(\d+)\.", name)
        return block is not None and int(block[1]) >= depth

    return list(filter(is_after_last_block, binding.dropped))


def unplaced_tensors(config: Config, binding: Binding) -> list[str]:
    """List the trained tensors that `sanitize` keeps, but that the model does not use.

    A draft head's tensors are not included.
    """
    paths = _blocks_and_layers(binding)
    draft = set(draft_tensors(config, binding))
    unplaced: set[str] = set()
    for name, tensor in binding.unclaimed.items():
        if _BUFFER.search(name):
            continue
        if _is_inside(name, paths):
            # Some quantizers add a bias of zeros to layers that have none.
            if not name.endswith(".bias") or mx.any(tensor.read()):
                unplaced |= binding.origins[name]
        elif is_float(tensor.dtype) and not _POOLER.search(name):
            unplaced |= binding.origins[name] - draft
    return sorted(unplaced, key=natural_key)


def lost_tower_tensors(binding: Binding) -> list[str]:
    """List the source's tensors of towers, if the model has no tower at all."""
    model = binding.model
    if any(map(TOWER.search, model.tensors)) or tower_layers(model.module, model.layers):
        return []
    return [name for name in binding.dropped if TOWER.search(name) and not _BUFFER.search(name)]
