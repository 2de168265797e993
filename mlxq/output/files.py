"""The small files beside a checkpoint's shards."""

import json
from pathlib import Path

from mlxq.formats.recipe import RECIPE_VERSION
from mlxq.plan.plan import Plan
from mlxq.plan.rules import scheme_text


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def recipe_bytes(plan: Plan, method: str) -> bytes:
    lines = [
        "# Replay with: mlxq convert SOURCE --recipe THIS_FILE",
        '# A scheme is "BITS:GROUP" or "none". Names may be patterns, and the last match wins.',
        f"version = {RECIPE_VERSION}",
        f'method = "{method}"',
        f'default = "{scheme_text(plan.default)}"',
        "",
        "[layers]",
        *(f'{json.dumps(path)} = "{scheme_text(x.scheme)}"' for path, x in plan.layers.items()),
    ]
    return ("\n".join(lines) + "\n").encode()
