"""A sink that fills safetensors shards in a folder, a run of rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlxq.formats.mlx_checkpoint import read_mlx
from mlxq.formats.tensor_files import read_header
from mlxq.methods.driver import by_layer
from mlxq.methods.method import QuantizedRows
from mlxq.output.files import put_in_place
from mlxq.output.shards import Layout, open_shards, shards_in
from mlxq.output.staging import Stage
from mlxq.pipeline.sinks.sink import Sink
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.streams import bulk_elements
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
        """Called with the name of each tensor that is whole."""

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
        tensors = {}
        for shard in shards_in(self.folder):
            for name, entry in read_header(shard).items():
                if name.rpartition(".")[0] in self._plan.layers:
                    tensors[name] = entry.lazy()
        return by_layer(read_mlx(tensors, self._plan.config_entries()), self._plan)
