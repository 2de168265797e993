"""safetensors files in which only some tensors have values, for a stock loader to open.

They are as small as those tensors plus the largest other one, on any file system.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

METADATA = "__metadata__"


def write_hollow(
    path: Path, header: Mapping[str, Any], parts: Mapping[str, Iterable[tuple[int, bytes]]]
) -> None:
    """Write a file with the tensors of a safetensors header.

    Args:
        parts: For each tensor with values, runs of its bytes with their offsets in the tensor. All
            the other tensors share one run of zeros, which MLX allows.
    """
    places = {name: x["data_offsets"] for name, x in header.items() if name != METADATA}
    sizes = {name: stop - start for name, (start, stop) in places.items()}
    starts = {}
    end = 0
    for name in parts:
        starts[name] = end
        end += sizes[name]
    moved = dict(header)
    for name, size in sizes.items():
        start = starts.get(name, end)
        moved[name] = header[name] | {"data_offsets": [start, start + size]}
    text = json.dumps(moved).encode()
    zeros = max((size for name, size in sizes.items() if name not in parts), default=0)
    with path.open("wb") as file:
        body = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(body + end + zeros)
        for name, runs in parts.items():
            for offset, content in runs:
                file.seek(body + starts[name] + offset)
                file.write(content)
