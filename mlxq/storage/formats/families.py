"""A family's folder, which holds one checkpoint for each size of a model."""

import re
from pathlib import Path

from mlxq.storage.formats.source import CONFIG

# The end of the name of a size's folder, and of its repo.
SIZE_SUFFIX = re.compile(r"-(\d+bit|\d+(\.\d+)?bpw|mxfp4|nvfp4|mxfp8)(-best)?$")


def family_members(folder: Path) -> list[Path]:
    """List the checkpoints in a folder that is not one itself, from the smallest to the largest."""
    if (folder / CONFIG).exists():
        return []
    members = (config.parent for config in folder.glob(f"[!.]*/{CONFIG}"))
    return sorted((x for x in members if SIZE_SUFFIX.search(x.name)), key=_weight_bytes)


def _weight_bytes(checkpoint: Path) -> tuple[int, str]:
    return sum(file.stat().st_size for file in checkpoint.glob("*.safetensors")), checkpoint.name
