"""The dotted names of layers and parameters."""

import re
from typing import Any


def natural_key(path: str) -> list[Any]:
    """Return a key that sorts layers.2 before layers.10."""
    return [int(part) if part.isdigit() else part for part in re.split(r"([0-9]+)", path)]


def parameter_name(path: str, key: str = "weight") -> str:
    return f"{path}.{key}" if path else key
