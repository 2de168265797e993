"""The dotted names of layers and parameters."""

import re
from typing import Any


def natural_key(path: str) -> list[Any]:
    """Return a key that sorts layers.2 before layers.10."""
    return [int(part) if part.isdigit() else part for part in re.split(r"([0-9]+)", path)]


def parameter_name(path: str, key: str = "weight") -> str:
    return f"{path}.{key}" if path else key


def block_of(name: str) -> str:
    """Return the start of a name up to its first number, as in `model.layers.7`, or all of it."""
    numbered = re.match(r"(?:[^.]+\.)*?[0-9]+(?=\.|$)", name)
    return numbered[0] if numbered else name


def kind_of(name: str) -> str:
    """Return a name without its numbers, which is the same in every block and for every expert."""
    return re.sub(r"[0-9]+", "*", name)
