"""Reading a checkpoint's parameters through a stock loader.

This is the oracle for mlxq's readers and writers, so it must not use them.
"""

import glob
import json
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxq.storage.formats.hollow_files import METADATA, write_hollow


def is_glob_pattern(folder: Path) -> bool:
    """Whether the path has `[`, `*` or `?`. The loaders find shards by `glob`, without escaping."""
    return glob.escape(str(folder)) != str(folder)


@contextmanager
def loadable_path(folder: Path) -> Iterator[Path]:
    """Give the folder, or a link to it if the loaders would not find its shards."""
    if not is_glob_pattern(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        link = Path(name, "model")
        link.symlink_to(folder.absolute())
        yield link


# Takes a folder and whether to load strictly. Returns the model, with no weights read yet.
Loader = Callable[[Path, bool], nn.Module]
_MOST_COPIED_BYTES = 1 << 16


def sampled_rows(height: int) -> list[int]:
    return sorted({0, height // 3, 2 * height // 3, height - 1})


@dataclass(frozen=True)
class StockWeight:
    """A float array, or codes, scales and biases with the `arguments` that dequantize them.

    Attributes:
        factors: NVFP4's scale for each matrix.
    """

    arrays: list[mx.array]
    arguments: dict[str, Any] | None = None
    factors: mx.array | None = None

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
        """Return all the values, or these rows of each matrix. Both read the whole tensor."""
        arrays = self.arrays
        mx.eval(arrays)
        if rows is not None:
            arrays = [mx.take(array, mx.array(rows), -2) for array in arrays]
        if self.arguments is None:
            return arrays[0]
        grid = [x if x.dtype == mx.uint8 else x.astype(mx.float32) for x in arrays[1:]]
        values = mx.dequantize(arrays[0], *grid, **self.arguments, dtype=mx.float32)
        if self.factors is None:
            return values
        return (values.reshape(self.factors.size, -1) * self.factors.reshape(-1, 1)).reshape(
            values.shape
        )


def _pop_factors(weights: dict[str, StockWeight], path: str) -> mx.array | None:
    """Remove and return a layer's per-matrix scale, in any of the three forms that loaders use."""
    if f"{path}.weight_scale_2" in weights:
        return weights.pop(f"{path}.weight_scale_2").arrays[0]
    if f"{path}.weight_global_scale" in weights:
        return 1 / weights.pop(f"{path}.weight_global_scale").arrays[0]
    if f"{path}.global_scale" in weights:
        return weights.pop(f"{path}.global_scale").arrays[0] / 2688
    return None


def _weights(model: nn.Module, apart: Collection[str]) -> dict[str, StockWeight]:
    weights = {name: StockWeight([array]) for name, array in tree_flatten(model.parameters())}
    for path, layer in model.named_modules():
        scales = f"{path}.scales"
        if hasattr(layer, "bits") and scales in weights and scales not in apart:
            names = [f"{path}.{part}" for part in ("weight", "scales", "biases")]
            arrays = [weights.pop(name).arrays[0] for name in names if name in weights]
            arguments = {"bits": layer.bits, "group_size": layer.group_size}
            arguments["mode"] = getattr(layer, "mode", "affine")
            weights[names[0]] = StockWeight(arrays, arguments, _pop_factors(weights, path))
    # Drop the model's references, because an array stays in memory while anything refers to it.
    for layer in model.modules():
        dict.clear(layer)
    return weights


def stock_weights(load: Loader, folder: Path, apart: Collection[str]) -> dict[str, StockWeight]:
    """Load strictly, without reading.

    Scales are joined with their weight unless `apart` has them.
    """
    return _weights(load(folder, True), apart)


def _write_thinned(original: Path, copy: Path, names: Collection[str]) -> None:
    """Write a safetensors file in which the tensors `names` have only their `sampled_rows`.

    Other small tensors are copied, because a loader may inspect them. Other large tensors keep
    their shapes, and read as zeros.
    """
    with original.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    contents = {}
    for name, entry in header.items():
        if name == METADATA:
            continue
        first, last = entry["data_offsets"]
        size = last - first
        shape = entry["shape"]
        if size and (name in names or size <= _MOST_COPIED_BYTES):
            stored: np.ndarray = np.memmap(original, np.uint8, "r", start + first, size)
            if name in names:
                stored = stored.reshape(*shape[:-1], -1)[..., sampled_rows(shape[-2]), :]
                shape[-2] = stored.shape[-2]
                entry["data_offsets"] = [0, stored.size]
            contents[name] = [(0, stored.tobytes())]
    write_hollow(copy, header, contents)


def thinned_weights(
    load: Loader, folder: Path, apart: Collection[str], names: Collection[str], scratch: Path | None
) -> dict[str, StockWeight]:
    """Return the loader's weights for files in which the tensors `names` have only a few rows.

    MLX cannot read a part of a tensor, and a stack of experts may be larger than memory.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as name, loadable_path(Path(name)) as thinned:
        for entry in folder.iterdir():
            if entry.suffix == ".safetensors" and not entry.name.startswith("."):
                _write_thinned(entry, Path(name, entry.name), names)
            else:
                Path(name, entry.name).symlink_to(entry.absolute())
        # The arrays keep their files open, and so can be read after the folder is gone.
        return _weights(load(thinned, False), apart)
