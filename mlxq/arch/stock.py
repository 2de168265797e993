"""A checkpoint's parameters as a stock loader holds them.

This is the oracle for mlxq's readers and writers, so it uses neither.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxq.runtime import replaced

# A folder, and whether names and shapes must fit -> the model, with nothing read yet.
Loader = Callable[[Path, bool], nn.Module]


def sampled_rows(height: int) -> list[int]:
    return sorted({0, height // 3, 2 * height // 3, height - 1})


@dataclass(frozen=True)
class StockWeight:
    """A float array, or codes, scales and biases with the `arguments` that dequantize them."""

    arrays: list[mx.array]
    arguments: dict[str, Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.arrays[0].shape
        if self.arguments is None:
            return shape
        return (*shape[:-1], shape[-1] * 32 // self.arguments["bits"])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def values(self, rows: list[int] | None = None) -> mx.array:
        """All of them, or these rows of each matrix. Either reads the whole tensor."""
        mx.eval(arrays := self.arrays)
        if rows is not None:
            arrays = [mx.take(array, mx.array(rows), -2) for array in arrays]
        if self.arguments is None:
            return arrays[0]
        grid = [x if x.dtype == mx.uint8 else x.astype(mx.float32) for x in arrays[1:]]
        return mx.dequantize(arrays[0], *grid, **self.arguments, dtype=mx.float32)


def _weights(model: nn.Module, apart: Collection[str]) -> dict[str, StockWeight]:
    weights = {name: StockWeight([array]) for name, array in tree_flatten(model.parameters())}
    for path, layer in model.named_modules():
        scales = f"{path}.scales"
        if hasattr(layer, "bits") and scales in weights and scales not in apart:
            names = [f"{path}.{part}" for part in ("weight", "scales", "biases")]
            arrays = [weights.pop(name).arrays[0] for name in names if name in weights]
            arguments = {"bits": layer.bits, "group_size": layer.group_size}
            arguments["mode"] = getattr(layer, "mode", "affine")
            weights[names[0]] = StockWeight(arrays, arguments)
    # An array stays in memory once it is read, for as long as anything refers to it.
    for layer in model.modules():
        dict.clear(layer)
    return weights


def stock_weights(load: Loader, folder: Path, apart: Collection[str]) -> dict[str, StockWeight]:
    """Strictly loaded, and unread. Scales join their weight unless `apart` names them."""
    return _weights(load(folder, True), apart)


def _thinned(file: str, arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    with open(file, "rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    thin = {}
    for name, whole in arrays.items():
        start = 8 + length + header[name]["data_offsets"][0]
        stored = np.memmap(file, f"u{whole.itemsize}", "r", start, whole.shape)
        thin[name] = mx.array(stored[..., sampled_rows(whole.shape[-2]), :]).view(whole.dtype)
    return thin


def thinned_weights(
    load: Loader, folder: Path, apart: Collection[str], names: Collection[str]
) -> dict[str, StockWeight]:
    """What the loader makes of the files if the tensors `names` have only their `sampled_rows`.

    MLX cannot read a part of a tensor, and a stack of experts may be larger than memory.
    """
    read = mx.load

    def read_thin(file: Any, *args: Any, **kwargs: Any) -> Any:
        arrays = read(file, *args, **kwargs)
        if isinstance(file, str) and Path(file).parent == folder:
            arrays |= _thinned(file, {name: arrays[name] for name in arrays.keys() & names})
        return arrays

    with replaced(mx, "load", read_thin):
        return _weights(load(folder, False), apart)
