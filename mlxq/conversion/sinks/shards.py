"""A sink that fills safetensors shards in a folder, and sharing those files among ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mlxq.conversion.sinks.sink import Sink
from mlxq.methods.driver import by_layer
from mlxq.methods.method import QuantizedRows
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import bulk_elements
from mlxq.storage.formats.mlx_checkpoint import read_mlx
from mlxq.storage.formats.tensor_files import read_bytes, read_header
from mlxq.storage.output.files import put_in_place
from mlxq.storage.output.shards import Layout, ShardWriter, open_shards, shards_in
from mlxq.storage.output.staging import Stage
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.quantized import QuantizedTensor


class ShardSink(Sink):
    """Writes the shards of a staged folder. Subclasses add the other files, and verify."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.name = stage.output.name
        self.scratch = stage.scratch

    @property
    def folder(self) -> Path:
        return self.stage.checkpoint

    @contextmanager
    def open(self, plan: Plan, progress: Progress) -> Iterator[set[str]]:
        with open_shards(self.folder, Layout(plan.stored())) as writer:
            self._plan = plan
            self._writer = writer
            yield set()

    def keep(self, name: str, write: Callable[[Path], None]) -> None:
        write(self.stage.scratch / name)
        put_in_place(self.stage.scratch / name, self.kept_file(name))

    def kept_file(self, name: str) -> Path:
        return self.stage.file(name)

    def _finished(self, name: str) -> None:
        """Called with the name of each tensor once it is complete."""

    def _copy_codes(self, path: str, start: int, rows: QuantizedTensor) -> None:
        self._writer.write_layer(path, start, rows)
        if key := self._plan.layers[path].scale_name:
            self._writer.write_matrix_scale(path, key, start, rows)

    def copy(self, tensors: Mapping[str, LazyTensor]) -> Iterator[int]:
        quantized = self._plan.quantized
        for name, tensor in tensors.items():
            path = name.removesuffix(".weight")
            read = tensor.open() if tensor.size and path not in quantized else None
            for start, stop in tensor.spans(bulk_elements()):
                if read:
                    self._writer.write(name, start, read(start, stop))
                else:
                    self._copy_codes(path, start, stored_codes(tensor, start, stop))
                yield (stop - start) * tensor.width
            self._finished(name)

    def write(self, solved: QuantizedRows) -> None:
        for path in self._plan.sharing_codes(solved.path):
            self._writer.write_layer(path, solved.start, solved.rows)
        if solved.stop == self._plan.layers[solved.path].rows:
            self._finished(f"{solved.path}.weight")

    def layers(self) -> dict[str, LazyTensor]:
        self._writer.wait()
        tensors = {}
        for shard in shards_in(self.folder):
            for name, entry in read_header(shard).items():
                if name.rpartition(".")[0] in self._plan.layers:
                    tensors[name] = entry.lazy()
        return by_layer(read_mlx(tensors, self._plan.config_entries()), self._plan)


_BYTES_AT_ONCE = 1 << 26


def _from_leader(
    ranks: Ranks, file: Path, start: int, size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a span of the leader's file in parts, each with its offset within the span."""
    for offset in range(0, size, _BYTES_AT_ONCE):
        data = np.empty(0, np.uint8)
        if ranks.leads:
            data = read_bytes(file, start + offset, min(_BYTES_AT_ONCE, size - offset))
        yield offset, ranks.gather_bytes(data)[0]


def share_tensors(ranks: Ranks, writer: ShardWriter, folder: Path, names: Iterable[str]) -> None:
    """Copy these tensors from the leader's shards into every other rank's."""
    if ranks.size == 1:
        return
    for name in names:
        shard, start = writer.layout.places[name]
        size = writer.layout.specs[name].nbytes
        for offset, data in _from_leader(ranks, folder / shard, start, size):
            if not ranks.leads:
                writer.write_bytes(name, offset, data)


def share_file(ranks: Ranks, file: Path) -> None:
    """Copy a file from the leader to every other rank, if the leader has it."""
    if ranks.size == 1:
        return
    size = ranks.from_leader(file.stat().st_size if file.exists() else 0)
    for _, data in _from_leader(ranks, file, 0, size):
        if not ranks.leads:
            with file.open("ab") as copy:
                copy.write(data.data)
