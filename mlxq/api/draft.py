"""A conversion's draft head: planned, written and verified apart from the model that it serves."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.arch.binding import bind, check_unused
from mlxq.arch.config import without_draft_layers
from mlxq.arch.drafter import DRAFT, DraftArchitecture, NoDrafter, draft_head
from mlxq.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.plan.planner import make_plan
from mlxq.plan.request import Advice, Inventory, Request
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError, Progress, SourceError


@dataclass(frozen=True)
class Draft:
    """`used` are the source's tensors that it is made from. It is `inside` the model's own shards,
    or else has a folder beside them.
    """

    architecture: DraftArchitecture
    model: LazyModel
    used: set[str]
    inside: bool


def is_for_draft(rule: Rule) -> bool:
    return f"{rule.pattern}.".startswith(DRAFT)


def _bound(opened: OpenModel) -> Draft:
    config, binding, source = opened.architecture.config, opened.binding, opened.source
    has_names = any(DRAFT in name for name in binding.dropped)
    if not (binding.dropped and (has_names or without_draft_layers(config) != config)):
        raise NoDrafter("the source has no such tensors")
    architecture, tensors = draft_head(config, opened.decoded_tensors, source.is_from_mlx)
    own = bind(architecture, tensors)
    check_unused(architecture, own)
    # The model's own loader must pass over the head's tensors.
    is_ignored = has_names and not any(DRAFT in name for name in binding.unclaimed)
    inside = is_ignored and architecture.loads_from_checkpoint()
    return Draft(architecture, own.model, tensors.keys() - own.dropped, inside)


def find_draft(opened: OpenModel, options: ConvertOptions, progress: Progress) -> Draft | None:
    _ = opened.binding  # A fault of the model itself is none of its head's.
    try:
        return None if options.draft is False else _bound(opened)
    except SourceError as error:
        if options.draft or any(map(is_for_draft, options.own_rules)):
            raise OptionError(f"{opened.folder} has no draft head to keep: {error}") from None
        if not isinstance(error, NoDrafter):
            progress.warn(f"The draft head is left out: {error}.")
        return None


def plan_draft(draft: Draft, request: Request, halves: bool) -> Plan:
    """With `DRAFT` before every name. `halves` says that the source's usual type has 16 bits."""
    tensors = {DRAFT + name: tensor for name, tensor in draft.model.tensors.items()}
    layers = {DRAFT + path: draft.model.weight(path) for path in draft.model.layers}
    router = Advice(None, "the architecture protects it")
    advice = {DRAFT + path: router for path in draft.architecture.routers(draft.model.layers)}
    uncast = {k for k, t in tensors.items() if halves and t.dtype == mx.float32 and not t.encoding}
    uncast -= {f"{path}.weight" for path in layers}
    rules = [rule for rule in request.rules if is_for_draft(rule) or any(map(rule.matches, layers))]
    own = replace(request, rules=rules, presets={}, may_be_float=True)
    return make_plan(Inventory(tensors, layers, advice, {}, uncast), own)
