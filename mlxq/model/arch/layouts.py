"""The layouts in which transformers saves a model. A stock `sanitize` knows only some of them.

Tensors are identified by the shapes that the module tree expects, not by the model's family.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlxq.model.arch.renamings import as_released
from mlxq.storage.formats.tables import head_name, table_name
from mlxq.tensor.lazy import LazyTensor, stack
from mlxq.tensor.views import taking_rows, transposed, unstacked


class Candidate(NamedTuple):
    """A tensor to give to `sanitize`, and the source's tensors that it is made from."""

    tensor: LazyTensor
    origins: set[str]


Layout = dict[str, Candidate]
Shapes = Mapping[str, tuple[int, ...]]

# `holder` is the module within a block that contains the experts and their router.
_HOLDER = r"(?P<block>.*?\.(?P<number>\d+)\.)(?P<holder>(?:\w+\.)*?)"
_STORED = re.compile(
    rf"(?!.*mtp){_HOLDER}experts\.(?:(?P<expert>\d+)\.)?"
    r"(?P<part>(?:gate_up|gate|up|down)_proj|w[123])(?:\.weight)?"
)
_WANTED = re.compile(rf"{_HOLDER}\w+\.(?P<part>(?:gate|up|down)_proj|fc[12])\.weight")
_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_PARTS |= {"fc1": "up_proj", "fc2": "down_proj"}


def _under_wanted_root(names: list[str], wanted: Shapes) -> dict[str, str]:
    """Move the language model to the path that the tree expects, by comparing token embeddings."""
    old = re.sub(r"\w+\.weight$", "", table_name(names) or "")
    new = re.sub(r"\w+\.weight$", "", table_name(wanted) or "")
    moved = {name: new + name[len(old) :] if name.startswith(old) else name for name in names}
    stored_head = head_name(names)
    wanted_head = head_name(wanted)
    if stored_head and wanted_head:
        moved[stored_head] = wanted_head
    return {new_name: name for name, new_name in moved.items()}


def _spellings(names: list[str], wanted: Shapes) -> Iterator[dict[str, str]]:
    """Yield other namings, such as with a base model's prefix, as maps to the stored names."""
    yield {name: name for name in names}
    for prefix in ("transformer.", "model."):
        if any(name.startswith(prefix) for name in names):
            yield {name.removeprefix(prefix): name for name in names}
        else:
            yield {name if "lm_head" in name else prefix + name: name for name in names}
    # transformers 5 saves a CLIP or SigLIP tower without the module that used to wrap it.
    yield {re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", n): n for n in names}
    yield _under_wanted_root(names, wanted)
    # Two naming mistakes of earlier releases, which are no longer in transformers' own table.
    yield {re.sub(r"(^|\.)embedding\.weight$", r"\1embeddings.weight", n): n for n in names}
    yield {re.sub(r"language_model\.(?=visual\.|\w+_tower\.)", "", n): n for n in names}


def _outputs_first(layout: Layout) -> Layout:
    """Transpose fused experts to [experts, outputs, inputs], and name them as weights.

    One of the two stacks may be square, but only one orientation fits both.
    """
    result = dict(layout)
    for fused in [name for name in layout if name.endswith("experts.gate_up_proj")]:
        names = fused, fused.replace("gate_up_proj", "down_proj")
        shapes = [layout[name].tensor.shape[1:] for name in names if name in layout]
        if list(map(len, shapes)) != [2, 2]:
            continue
        for name in names:
            tensor, origins = result.pop(name)
            is_ready = shapes[0] == (2 * shapes[1][1], shapes[1][0])
            result[f"{name}.weight"] = Candidate(
                tensor if is_ready else transposed(tensor), origins
            )
    return result


def _stacks(layout: Layout, matches: list[re.Match[str]]) -> Layout:
    """Stack one block's experts for each projection. Skip a projection if an expert is missing."""
    parts: dict[str, dict[int | None, Candidate]] = defaultdict(dict)
    for match in matches:
        part = _PARTS.get(match["part"], match["part"])
        parts[part][int(match["expert"]) if match["expert"] else None] = layout[match[0]]
    stacks = {}
    for part, experts in parts.items():
        if None in experts and len(experts[None].tensor.shape) == 3:
            stacks[part] = experts[None]
        elif (
            experts.keys() == {*range(len(experts))}
            and len({x.tensor.shape for x in experts.values()}) == 1
        ):
            origins = set().union(*(candidate.origins for candidate in experts.values()))
            stacks[part] = Candidate(
                stack([experts[i].tensor for i in range(len(experts))]), origins
            )
    if fused := stacks.pop("gate_up_proj", None):
        halves = np.array_split(np.arange(fused.tensor.shape[1]), 2)
        for part, rows in zip(("gate_proj", "up_proj"), halves, strict=True):
            stacks[part] = Candidate(taking_rows(fused.tensor, rows), fused.origins)
    return stacks


def _apart(layout: Layout) -> Layout:
    """Split fused experts into separate tensors.

    Some loaders fix other names only in that layout.
    """
    result = dict(layout)
    for fused in [name for name in layout if name.endswith("experts.gate_up_proj.weight")]:
        names = {fused, fused.replace("gate_up_proj", "down_proj")} & layout.keys()
        matches = list(filter(None, map(_STORED.fullmatch, names)))
        for part, (tensor, origins) in _stacks(layout, matches).items():
            for number, expert in enumerate(unstacked(tensor)):
                result[fused.replace("gate_up_proj", f"{number}.{part}")] = Candidate(
                    expert, origins
                )
        for match in matches:
            del result[match[0]]
    return result


def _counterparts(given: Shapes, wanted: Shapes) -> dict[str, str]:
    """Map a stored name to an expected one, if their shape and last segments match uniquely."""
    pairs = {name: name for name in given if name in wanted}
    for words in (2, 1):
        alike: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, (shapes, paired) in enumerate(((given, {*pairs}), (wanted, {*pairs.values()}))):
            for name in shapes.keys() - paired:
                alike[shapes[name], *name.split(".")[-words:]][side].append(name)
        pairs |= {old[0]: new[0] for old, new in alike.values() if len(old) == len(new) == 1}
    return pairs


def _below(prefix: str, shapes: Shapes) -> Shapes:
    return {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}


def _stacked_as_wanted(layout: Layout, wanted: Shapes) -> Layout:
    """Rename experts, fused or separate, and their routers to the names that the tree expects."""
    stored = defaultdict(list)
    places = defaultdict(list)
    for match in filter(None, map(_STORED.fullmatch, layout)):
        stored[match["block"], match["holder"], match["number"]].append(match)
    for match in filter(None, (_WANTED.fullmatch(k) for k in wanted if len(wanted[k]) == 3)):
        places[match["number"]].append(match)
    experts = {match[0] for matches in stored.values() for match in matches}
    shapes = {
        name: candidate.tensor.shape for name, candidate in layout.items() if name not in experts
    }
    result = dict(layout)
    for (block, holder, number), matches in stored.items():
        stacks = _stacks(layout, matches)
        parts = {_PARTS.get(place["part"], place["part"]): place for place in places[number]}
        if not parts or parts.keys() != stacks.keys():
            continue
        for match in matches:
            del result[match[0]]
        wanted_block, wanted_holder = parts["down_proj"].group("block", "holder")
        wanted_beside = _below(wanted_block + wanted_holder, wanted)
        for old, new in _counterparts(_below(block + holder, shapes), wanted_beside).items():
            result[block + wanted_holder + new] = result.pop(block + holder + old)
        for part, place in parts.items():
            tensor, origins = stacks[part]
            tensor = tensor if tensor.shape == wanted[place[0]] else transposed(tensor)
            result[block + place[0].removeprefix(place["block"])] = Candidate(tensor, origins)
    return result


def _arrangements(layout: Layout, wanted: Shapes) -> Iterator[Layout]:
    yield layout
    turned = _outputs_first(layout)
    yield turned
    yield _apart(turned)
    yield _stacked_as_wanted(turned, wanted)


def _stored_layouts(
    tensors: Mapping[str, LazyTensor], wanted: Shapes, model_types: Sequence[str]
) -> Iterator[Layout]:
    for spelling in _spellings(list(tensors), wanted):
        yield {new: Candidate(tensors[name], {name}) for new, name in spelling.items()}
    released = as_released(model_types, {name: (x, {name}) for name, x in tensors.items()})
    if released:
        for spelling in _spellings(list(released), wanted):
            yield {new: Candidate(*released[name]) for new, name in spelling.items()}


def layouts(
    tensors: Mapping[str, LazyTensor], wanted: Shapes, model_types: Sequence[str] = ()
) -> Iterator[Layout]:
    """Yield the source as it is stored, and then each other layout that it could be in."""
    tried = []
    for stored in _stored_layouts(tensors, wanted, model_types):
        for layout in _arrangements(stored, wanted):
            if layout.keys() not in tried:
                tried.append(layout.keys())
                yield layout
