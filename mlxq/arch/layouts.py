"""The ways in which transformers saves a model, and of which a stock `sanitize` knows only some.

The shapes that the module tree wants decide what is what. No family is named here.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mlxq.formats.tables import head_name, table_name
from mlxq.tensor.lazy import LazyTensor, stack
from mlxq.tensor.views import taking_rows, transposed, unstacked


class Offer(NamedTuple):
    """A tensor to give to `sanitize`, and the source's tensors that it is made from."""

    tensor: LazyTensor
    origins: set[str]


Layout = dict[str, Offer]
Shapes = Mapping[str, tuple[int, ...]]

# `holder` is the module of a block that has the experts and their router.
_HOLDER = r"(?P<block>.*?\.(?P<number>\d+)\.)(?P<holder>(?:\w+\.)*?)"
_STORED = re.compile(
    rf"(?!.*mtp){_HOLDER}experts\.(?:(?P<expert>\d+)\.)?"
    r"(?P<part>(?:gate_up|gate|up|down)_proj|w[123])(?:\.weight)?"
)
_WANTED = re.compile(rf"{_HOLDER}\w+\.(?P<part>(?:gate|up|down)_proj|fc[12])\.weight")
_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_PARTS |= {"fc1": "up_proj", "fc2": "down_proj"}


def _under_own_root(names: list[str], wanted: Shapes) -> dict[str, str]:
    """The language model moved to where the tree has it. Their token tables show both places."""
    tables, heads = (
        [table_name(x) for x in (names, wanted)],
        [head_name(x) for x in (names, wanted)],
    )
    old, new = (re.sub(r"\w+\.weight$", "", table or "") for table in tables)
    moved = {name: new + name[len(old) :] if name.startswith(old) else name for name in names}
    if heads[0] and heads[1]:
        moved[heads[0]] = heads[1]
    return {new_name: name for name, new_name in moved.items()}


def _spellings(names: list[str], wanted: Shapes) -> Iterator[dict[str, str]]:
    """New name -> name. transformers loads a base model's tensors with or without their prefix."""
    yield {name: name for name in names}
    for prefix in ("transformer.", "model."):
        if any(name.startswith(prefix) for name in names):
            yield {name.removeprefix(prefix): name for name in names}
        else:
            yield {name if "lm_head" in name else prefix + name: name for name in names}
    # transformers 5 saves a CLIP or SigLIP tower without the module that used to wrap it.
    yield {re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", n): n for n in names}
    yield _under_own_root(names, wanted)


def _outputs_first(layout: Layout) -> Layout:
    """Fused experts as [experts, outputs, inputs], and named as weights.

    One of the two stacks may be square, but only one way round fits both.
    """
    result = dict(layout)
    for fused in [name for name in layout if name.endswith("experts.gate_up_proj")]:
        names = fused, fused.replace("gate_up_proj", "down_proj")
        shapes = [layout[name].tensor.shape[1:] for name in names if name in layout]
        for name in names if list(map(len, shapes)) == [2, 2] else ():
            tensor, origins = result.pop(name)
            is_ready = shapes[0] == (2 * shapes[1][1], shapes[1][0])
            result[f"{name}.weight"] = Offer(tensor if is_ready else transposed(tensor), origins)
    return result


def _stacks(layout: Layout, found: list[re.Match[str]]) -> Layout:
    """One block's experts as a stack for each projection, less any that lacks an expert."""
    parts: dict[str, dict[int | None, Offer]] = defaultdict(dict)
    for match in found:
        part = _PARTS.get(match["part"], match["part"])
        parts[part][int(match["expert"]) if match["expert"] else None] = layout[match[0]]
    stacks = {}
    for part, own in parts.items():
        if None in own and len(own[None].tensor.shape) == 3:
            stacks[part] = own[None]
        elif own.keys() == {*range(len(own))} and len({x.tensor.shape for x in own.values()}) == 1:
            origins = set().union(*(offer.origins for offer in own.values()))
            stacks[part] = Offer(stack([own[i].tensor for i in range(len(own))]), origins)
    if fused := stacks.pop("gate_up_proj", None):
        halves = np.array_split(np.arange(fused.tensor.shape[1]), 2)
        for part, rows in zip(("gate_proj", "up_proj"), halves, strict=True):
            stacks[part] = Offer(taking_rows(fused.tensor, rows), fused.origins)
    return stacks


def _apart(layout: Layout) -> Layout:
    """Fused experts as a tensor for each. Some loaders repair other tensors only on seeing that."""
    result = dict(layout)
    for fused in [name for name in layout if name.endswith("experts.gate_up_proj.weight")]:
        names = {fused, fused.replace("gate_up_proj", "down_proj")} & layout.keys()
        found = list(filter(None, map(_STORED.fullmatch, names)))
        for part, (tensor, origins) in _stacks(layout, found).items():
            for number, expert in enumerate(unstacked(tensor)):
                result[fused.replace("gate_up_proj", f"{number}.{part}")] = Offer(expert, origins)
        for match in found:
            del result[match[0]]
    return result


def _counterparts(given: Shapes, wanted: Shapes) -> dict[str, str]:
    """Given name -> wanted name, where no other has their shape and the same last words."""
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
    """Experts, whether fused or apart, and their routers, under the tree's names for them."""
    stored, places = defaultdict(list), defaultdict(list)
    for match in filter(None, map(_STORED.fullmatch, layout)):
        stored[match["block"], match["holder"], match["number"]].append(match)
    for match in filter(None, (_WANTED.fullmatch(k) for k in wanted if len(wanted[k]) == 3)):
        places[match["number"]].append(match)
    experts = {match[0] for found in stored.values() for match in found}
    shapes = {name: offer.tensor.shape for name, offer in layout.items() if name not in experts}
    result = dict(layout)
    for (block, holder, number), found in stored.items():
        stacks = _stacks(layout, found)
        parts = {_PARTS.get(place["part"], place["part"]): place for place in places[number]}
        if not parts or parts.keys() != stacks.keys():
            continue
        for match in found:
            del result[match[0]]
        own = parts["down_proj"]
        theirs = _below(own["block"] + own["holder"], wanted)
        for old, new in _counterparts(_below(block + holder, shapes), theirs).items():
            result[block + own["holder"] + new] = result.pop(block + holder + old)
        for part, place in parts.items():
            tensor, origins = stacks[part]
            tensor = tensor if tensor.shape == wanted[place[0]] else transposed(tensor)
            result[block + place[0].removeprefix(place["block"])] = Offer(tensor, origins)
    return result


def _arrangements(layout: Layout, wanted: Shapes) -> Iterator[Layout]:
    yield layout
    yield (turned := _outputs_first(layout))
    yield _apart(turned)
    yield _stacked_as_wanted(turned, wanted)


def layouts(tensors: Mapping[str, LazyTensor], wanted: Shapes) -> Iterator[Layout]:
    """The source as it is, and then each other way in which it could have been saved."""
    tried = []
    for spelling in _spellings(list(tensors), wanted):
        stored = {new: Offer(tensors[name], {name}) for new, name in spelling.items()}
        for layout in _arrangements(stored, wanted):
            if layout.keys() not in tried:
                tried.append(layout.keys())
                yield layout
