"""Finding and planning a conversion's draft head, which is separate from its main model."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.conversion.sizes import Size
from mlxq.model.arch.binding import bind
from mlxq.model.arch.drafter import (
    DRAFT,
    DraftArchitecture,
    NoDrafter,
    draft_head,
)
from mlxq.model.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.model.arch.unused import draft_tensors, unplaced_tensors
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.plan.planner import make_plan
from mlxq.plan.request import Advice, Inventory, Request
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError, SourceError, some_of
from mlxq.source.binding import BoundModel
from mlxq.storage.output.shards import Layout


@dataclass(frozen=True)
class Draft:
    """A draft head's model, and the source's tensors that are `used` for it."""

    architecture: DraftArchitecture
    model: LazyModel
    used: set[str]


def is_for_draft(rule: Rule) -> bool:
    return f"{rule.pattern}.".startswith(DRAFT)


def _bound(opened: BoundModel, names: list[str]) -> Draft:
    """Bind the source's tensors of a draft head, which `names` lists, to a drafter."""
    if not names:
        raise NoDrafter("the source has no such tensors")
    if not mlx_vlm():
        raise SourceError(f"it needs mlx-vlm, from {INSTALL_VLM}")
    config = opened.architecture.config
    is_mlx = opened.source.is_from_mlx
    architecture, tensors = draft_head(config, opened.decoded_tensors, is_mlx)
    binding = bind(architecture, tensors)
    if unplaced := unplaced_tensors(architecture.config, binding):
        raise SourceError(f"{architecture} does not use {some_of(unplaced)}")
    return Draft(architecture, binding.model, tensors.keys() - binding.dropped)


def find_draft(opened: BoundModel, size: Size) -> Draft | None:
    """Return the source's draft head, unless it is not wanted or no stock drafter supports it."""
    options = size.options
    names = draft_tensors(opened.architecture.config, opened.binding)
    if options.draft is False or (names and all(map(opened.omissions.matches_drop, names))):
        return None
    if names and not mlx_vlm() and not options.text_only:
        raise SourceError(
            f"{opened.folder} has a draft head, which needs mlx-vlm; run {INSTALL_VLM}, or leave "
            "it out with --no-draft"
        )
    try:
        return _bound(opened, names)
    except SourceError as error:
        if options.draft or any(map(is_for_draft, size.layer_rules)):
            raise OptionError(f"{opened.folder} has no draft head to keep: {error}") from None
        if isinstance(error, NoDrafter) or not mlx_vlm():
            return None
        raise SourceError(
            f"the draft head of {opened.folder} cannot be converted: {error}; leave it out with "
            "--no-draft"
        ) from None


def plan_draft(draft: Draft, request: Request, has_16_bits: bool) -> Plan:
    """Return the head's plan, with names prefixed by `DRAFT`.

    `has_16_bits` describes the source.
    """
    tensors = {DRAFT + name: tensor for name, tensor in draft.model.tensors.items()}
    layers = {DRAFT + path: draft.model.weight(path) for path in draft.model.layers}
    router = Advice(None, "the architecture protects it")
    advice = {DRAFT + path: router for path in draft.architecture.routers(draft.model.layers)}
    uncast = {
        k for k, t in tensors.items() if has_16_bits and t.dtype == mx.float32 and not t.encoding
    }
    uncast -= {f"{path}.weight" for path in layers}
    rules = [rule for rule in request.rules if is_for_draft(rule) or any(map(rule.matches, layers))]
    draft_request = replace(request, rules=rules, presets={}, may_be_float=True)
    return make_plan(Inventory(tensors, layers, advice, {}, uncast), draft_request)


def as_stored(draft: Plan) -> Plan:
    """Return the head's plan with the names that are used in its own folder."""
    return draft.renamed(lambda name: name.removeprefix(DRAFT))


def draft_bytes(plan: Plan) -> int:
    """Return the size of the shards of a plan's draft head, or 0 if it has none."""
    return Layout(as_stored(plan.draft).stored()).nbytes if plan.draft else 0
