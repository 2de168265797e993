"""A sink that keeps the codes in memory, for a model that will be used immediately."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mlxq.conversion.sinks.sink import Sink
from mlxq.methods.method import QuantizedRows
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor, join_rows


class MemorySink(Sink):
    """Holds codes only. The tensors that stay float are not read.

    Attributes:
        tensors: Every parameter, by its name.
        solved: Each layer that was solved, as one matrix of all its rows.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.solved: dict[str, QuantizedTensor] = {}
        self._runs: list[QuantizedTensor] = []

    @contextmanager
    def open(self, plan: Plan, progress: Progress) -> Iterator[set[str]]:
        self._plan = plan
        yield set()

    def copy(self, tensors: Mapping[str, LazyTensor]) -> Iterator[int]:
        self.tensors |= tensors
        yield sum(tensor.size for tensor in tensors.values())

    def write(self, solved: QuantizedRows) -> None:
        self._runs.append(solved.rows)
        layer = self._plan.layers[solved.path]
        if solved.stop < layer.rows:
            return
        matrix = join_rows(self._runs, (layer.rows, layer.shape[-1]))
        self._runs = []
        weight = LazyTensor.of_rows(matrix, layer.shape, self._plan.dtype_of(solved.path))
        for path in self._plan.sharing_codes(solved.path):
            self.solved[path] = matrix
            self.tensors[parameter_name(path)] = weight

    def layers(self) -> dict[str, LazyTensor]:
        names = {path: parameter_name(path) for path in self._plan.quantized}
        return {path: self.tensors[name] for path, name in names.items() if name in self.tensors}
