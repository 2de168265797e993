"""safetensors shards that are filled in any order, a run of rows at a time.

The plan fixes every tensor's shape, so the headers are written first and little data is buffered.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.plan.plan import TensorSpec
from mlxq.storage.formats.shards import INDEX
from mlxq.storage.formats.tensor_files import DTYPES
from mlxq.storage.formats.text import json_bytes
from mlxq.tensor import matrix_scales
from mlxq.tensor.dtypes import raw_bytes
from mlxq.tensor.quantized import QuantizedTensor

SHARD_BYTES = 5_000_000_000
_MOST_PENDING = 8


def _header(specs: dict[str, TensorSpec]) -> tuple[bytes, dict[str, int]]:
    """Return a shard's header, and where each tensor starts in the file."""
    described: dict[str, dict] = {"__metadata__": {"format": "mlx"}}
    starts = {}
    end = 0
    # Widest types first, which keeps every tensor aligned.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.size):
        starts[name] = end
        end += spec.nbytes
        dtype = next(key for key, value in DTYPES.items() if value == spec.dtype)
        described[name] = {"dtype": dtype, "shape": spec.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


class Layout:
    """The shard and offset of every tensor."""

    def __init__(self, specs: dict[str, TensorSpec], stem: str = "model") -> None:
        self.specs = specs
        self.index_name = INDEX.replace("model", stem)
        shards: list[dict[str, TensorSpec]] = [{}]
        filled = 0
        for name, spec in specs.items():
            if filled and filled + spec.nbytes > SHARD_BYTES:
                shards.append({})
                filled = 0
            shards[-1][name] = spec
            filled += spec.nbytes
        self.headers: dict[str, bytes] = {}
        self.sizes: dict[str, int] = {}
        self.places: dict[str, tuple[str, int]] = {}
        for number, shard in enumerate(shards, 1):
            file = f"{stem}.safetensors"
            if len(shards) > 1:
                file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
            self.headers[file], starts = _header(shard)
            self.sizes[file] = len(self.headers[file]) + sum(s.nbytes for s in shard.values())
            self.places |= {name: (file, start) for name, start in starts.items()}

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def index(self) -> bytes:
        total = sum(spec.nbytes for spec in self.specs.values())
        weight_map = {name: file for name, (file, _) in sorted(self.places.items())}
        return json_bytes({"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_all(descriptor: int, data: np.ndarray, offset: int) -> None:
    while len(data):
        written = os.pwrite(descriptor, data[: 1 << 30].data, offset)
        data = data[written:]
        offset += written


class ShardWriter:
    """Writes in order on another thread, a little behind its caller. `open_shards` creates it."""

    def __init__(self, layout: Layout, descriptors: dict[str, int], thread: Executor) -> None:
        self.layout = layout
        self._descriptors = descriptors
        self._thread = thread
        self._pending: deque[Future[None]] = deque()
        self._has_failed = False

    def _run(self, work: Callable[[], None]) -> None:
        if not self._has_failed:
            self._has_failed = True
            work()
            self._has_failed = False

    def wait(self, most_pending: int = 0) -> None:
        """Wait for the writes so far, and raise the error of any that failed."""
        while len(self._pending) > most_pending:
            self._pending.popleft().result()

    def after_writes(self, work: Callable[[], None]) -> None:
        """Run `work` once all the writes so far have succeeded."""
        self._pending.append(self._thread.submit(self._run, work))
        self.wait(_MOST_PENDING)

    def write_bytes(self, name: str, offset: int, data: np.ndarray) -> None:
        file, start = self.layout.places[name]
        assert offset + len(data) <= self.layout.specs[name].nbytes, f"{name} outgrew its plan"
        self.after_writes(partial(_write_all, self._descriptors[file], data, start + offset))

    def write(self, name: str, first_row: int, rows: mx.array) -> None:
        spec = self.layout.specs[name]
        assert rows.dtype == spec.dtype, f"{name} is {rows.dtype}, but {spec.dtype} was planned"
        self.write_bytes(name, first_row * spec.row_bytes, raw_bytes(rows))

    def write_layer(self, path: str, first_row: int, rows: QuantizedTensor) -> None:
        name = f"{path}.weight"
        row_bytes = self.layout.specs[name].row_bytes
        self.write_bytes(name, first_row * row_bytes, raw_bytes(rows.codes))
        for part, array in (("scales", rows.scales), ("biases", rows.biases)):
            if array is not None:
                self.write(f"{path}.{part}", first_row, array)

    def write_matrix_scale(
        self, path: str, key: str, first_row: int, rows: QuantizedTensor
    ) -> None:
        """Write the per-matrix scale for these rows, under the layer's `key`."""
        factor = matrix_scales.as_stored(key, matrix_scales.matrix_factors(rows, rows.shape))
        matrix = first_row // self.layout.specs[f"{path}.weight"].shape[-2]
        self.write_bytes(f"{path}.{key}", matrix * factor.nbytes, raw_bytes(factor))


@contextmanager
def open_shards(folder: Path, layout: Layout) -> Iterator[ShardWriter]:
    """Create the shards and the index, keeping whatever tensor data they already have."""
    descriptors: dict[str, int] = {}
    try:
        for file, header in layout.headers.items():
            descriptors[file] = os.open(folder / file, os.O_WRONLY | os.O_CREAT, 0o666)
            os.ftruncate(descriptors[file], layout.sizes[file])
            os.pwrite(descriptors[file], header, 0)
        (folder / layout.index_name).write_bytes(layout.index())
        with ThreadPoolExecutor(1) as thread:
            writer = ShardWriter(layout, descriptors, thread)
            yield writer
            writer.wait()
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)


def shards_in(folder: Path) -> list[Path]:
    """List the shards, ignoring the `._NAME` files that macOS creates on some volumes."""
    return sorted(folder.glob("[!.]*.safetensors"))
