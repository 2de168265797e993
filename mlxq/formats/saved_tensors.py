"""QuantizedTensors in a safetensors file, whose metadata has the schemes and a format version."""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.formats.durable import put_in_place
from mlxq.formats.text import check_version, parse_json
from mlxq.runtime.errors import OptionError, OutputError, SourceError
from mlxq.tensor.blocks import block_counts
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

VERSION = 1
_KEY = "mlxq.tensors"
_PARTS = ("codes", "scales", "biases", "minimum", "maximum")


def save_tensors(path: str | os.PathLike[str], tensors: Mapping[str, QuantizedTensor]) -> None:
    """Write them to exactly this path. A file that is there is replaced in one step."""
    if not isinstance(tensors, Mapping) or not all(
        isinstance(t, QuantizedTensor) for t in tensors.values()
    ):
        raise OptionError("give a dict of QuantizedTensors by name")
    described = {k: {"scheme": asdict(t.scheme), "shape": t.shape} for k, t in tensors.items()}
    parts = {f"{k}.{part}": getattr(t, part) for k, t in tensors.items() for part in _PARTS}
    arrays = {name: array for name, array in parts.items() if array is not None}
    metadata = {_KEY: json.dumps({"version": VERSION, "tensors": described})}
    target = Path(path).expanduser()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
            mx.save_safetensors(staged := f"{folder}/new.safetensors", arrays, metadata)
            put_in_place(Path(staged), target)
    except (OSError, RuntimeError) as error:
        raise OutputError(f"cannot write {target}: {error}") from None


def _restored(name: str, described: dict[str, Any], arrays: dict[str, mx.array]) -> QuantizedTensor:
    scheme, shape = Scheme(**described["scheme"]), tuple(described["shape"])
    codes, (scales, biases, low, high) = (
        arrays[f"{name}.codes"],
        (arrays.get(f"{name}.{part}") for part in _PARTS[1:]),
    )
    grid = [] if scheme.is_cast else [scales, biases][: 1 + scheme.is_integer]
    counts = block_counts(shape, scheme.block_shape(shape)) if grid else ()
    if codes.nbytes != math.ceil(math.prod(shape) * scheme.bits / 8) or any(
        part is None or part.shape != counts for part in grid
    ):
        raise ValueError(f"the arrays of {name!r} do not fit its scheme and shape")
    return QuantizedTensor(codes, scales, biases, scheme, shape, low, high)._evaluated()


def load_tensors(path: str | os.PathLike[str]) -> dict[str, QuantizedTensor]:
    """What `save_tensors` wrote."""
    file = Path(path).expanduser()
    try:
        arrays, metadata = mx.load(str(file), format="safetensors", return_metadata=True)
        if _KEY not in metadata:
            raise SourceError(f"{file} was not written by mlxq.save_tensors")
        document = parse_json(metadata[_KEY], file)
        check_version(document, VERSION, file)
        return {name: _restored(name, t, arrays) for name, t in document["tensors"].items()}
    except (
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
    ) as error:
        raise SourceError(f"cannot load {file}: {error}") from None
