"""QuantizedTensors in a safetensors file, whose metadata has the schemes and a format version."""

import math
import os
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.storage.formats.text import check_version, parse_json
from mlxq.tensor.quantized import QuantizedTensor, block_counts
from mlxq.tensor.scheme import Scheme

TENSORS_VERSION = 1
TENSORS_KEY = "mlxq.tensors"
TENSOR_PARTS = ("codes", "scales", "biases", "minimum", "maximum")


def _restored(name: str, described: dict[str, Any], arrays: dict[str, mx.array]) -> QuantizedTensor:
    scheme = Scheme(**described["scheme"])
    shape = tuple(described["shape"])
    codes = arrays[f"{name}.codes"]
    scales, biases, low, high = (arrays.get(f"{name}.{part}") for part in TENSOR_PARTS[1:])
    grid = []
    if not scheme.is_cast:
        grid = [scales, biases] if scheme.is_integer else [scales]
    counts = block_counts(shape, scheme.block_shape(shape)) if grid else ()
    grid_fits = all(part is not None and part.shape == counts for part in grid)
    if codes.nbytes != math.ceil(math.prod(shape) * scheme.bits / 8) or not grid_fits:
        raise ValueError(f"the arrays of {name!r} do not fit its scheme and shape")
    return QuantizedTensor(codes, scales, biases, scheme, shape, low, high)._evaluated()


def load_tensors(path: str | os.PathLike[str]) -> dict[str, QuantizedTensor]:
    """Read what `save_tensors` wrote.

    Args:
        path: The safetensors file.

    Returns:
        The tensors by name.

    Raises:
        SourceError: The file is missing, damaged, of another kind, or from a newer mlxq.
    """
    file = Path(path).expanduser()
    try:
        arrays, metadata = mx.load(str(file), format="safetensors", return_metadata=True)
        if TENSORS_KEY not in metadata:
            raise SourceError(f"{file} was not written by mlxq.save_tensors")
        document = parse_json(metadata[TENSORS_KEY], file)
        check_version(document, TENSORS_VERSION, file)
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
