"""Which of a model's tensors an adapter means.

PEFT names modules as transformers held them in memory, which is not always as the files do.
"""

from collections import defaultdict
from collections.abc import Iterable

# Segments that only wrap others. Each set is tried where the one before finds nothing.
_WRAPPERS = (
    {"model", "transformer"},
    {"model", "transformer", "language_model", "text_model", "vision_model"},
)


def _without(name: str, wrappers: set[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers)


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._unwrapped: list[dict[str, list[str]]] = [defaultdict(list) for _ in _WRAPPERS]
        for name in self._names:
            for wrappers, found in zip(_WRAPPERS, self._unwrapped, strict=True):
                found[_without(name, wrappers)].append(name)

    def find(self, name: str) -> str | None:
        """None where no tensor, or more than one, could be meant."""
        for spelling in (name, name.partition(".")[2]):  # The first segment may name the family.
            if spelling in self._names:
                return spelling
            for wrappers, found in zip(_WRAPPERS, self._unwrapped, strict=True):
                if len(same := found.get(_without(spelling, wrappers), [])) == 1:
                    return same[0]
        return None
