"""The files from which interrupted work goes on: arrays, and a few facts with a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.formats.text import check_version
from mlxq.output.files import write_arrays

_FACTS = "mlxq"


def save_state(file: Path, version: int, arrays: Mapping[str, mx.array], **facts: Any) -> None:
    write_arrays(file, arrays, {_FACTS: json.dumps({"version": version, **facts})})


def load_state(file: Path, newest: int) -> tuple[dict[str, mx.array], dict[str, Any]]:
    """Return the arrays and the facts. The arrays are read now, since the file will be replaced."""
    arrays, metadata = mx.load(str(file), return_metadata=True)
    mx.eval(arrays)
    facts = json.loads(metadata[_FACTS])
    check_version(facts, newest, file)
    return arrays, facts
