"""Matching an adapter's tensor names to the model's.

PEFT uses the module names that transformers had in memory, which may differ from the files'.
"""

from collections import defaultdict
from collections.abc import Iterable

# Path segments that only wrap other modules. Each set is ignored in turn, until a name matches.
_WRAPPERS = (
    {"model", "transformer"},
    {"model", "transformer", "language_model", "text_model", "vision_model"},
)

# transformers 5 holds these as `mlp`.
_EXPERT_BLOCKS = ("block_sparse_moe", "feed_forward")


def _without(name: str, wrappers: set[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers)


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._unwrapped: list[dict[str, list[str]]] = [defaultdict(list) for _ in _WRAPPERS]
        for name in self._names:
            for wrappers, by_short_name in zip(_WRAPPERS, self._unwrapped, strict=True):
                by_short_name[_without(name, wrappers)].append(name)

    def find(self, name: str) -> str | None:
        """Return the tensor that a name refers to, or None if there is no unique match."""
        spellings = [name, name.partition(".")[2]]  # The first segment may name the family.
        spellings += [name.replace(".mlp.", f".{block}.") for block in _EXPERT_BLOCKS]
        for spelling in spellings:
            if spelling in self._names:
                return spelling
            for wrappers, by_short_name in zip(_WRAPPERS, self._unwrapped, strict=True):
                same = by_short_name.get(_without(spelling, wrappers), [])
                if len(same) == 1:
                    return same[0]
        return None
