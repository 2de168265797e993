"""Writing QuantizedTensors to a standalone file, which `formats.saved_tensors` reads."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from mlxq.runtime import OptionError
from mlxq.storage.formats.saved_tensors import TENSOR_PARTS, TENSORS_KEY, TENSORS_VERSION
from mlxq.storage.output.files import replacing
from mlxq.tensor.quantized import QuantizedTensor


def save_tensors(path: str | os.PathLike[str], tensors: Mapping[str, QuantizedTensor]) -> None:
    """Write quantized tensors, with their schemes, to a safetensors file.

    Args:
        path: The exact file name. An existing file is replaced atomically.
        tensors: The tensors by name.

    Raises:
        OptionError: `tensors` is not a dict of `QuantizedTensor`s.
        OutputError: The file cannot be written.
    """
    values = tensors.values() if isinstance(tensors, Mapping) else [None]
    if not all(isinstance(tensor, QuantizedTensor) for tensor in values):
        raise OptionError("give a dict of QuantizedTensors by name")
    described = {k: {"scheme": asdict(t.scheme), "shape": t.shape} for k, t in tensors.items()}
    parts = {f"{k}.{part}": getattr(t, part) for k, t in tensors.items() for part in TENSOR_PARTS}
    arrays = {name: array for name, array in parts.items() if array is not None}
    metadata = {TENSORS_KEY: json.dumps({"version": TENSORS_VERSION, "tensors": described})}
    with replacing(Path(path).expanduser()) as file:
        mx.save_safetensors(file, arrays, metadata)
