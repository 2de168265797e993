"""The interface of a sink, which takes a model's tensors as the pipeline makes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from mlxq.methods.method import QuantizedRows
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.tensor.lazy import LazyTensor


class Sink(ABC):
    """Where one plan's tensors go. `copy` and `write` are called while it is `open`.

    Attributes:
        name: What messages call it, where a run has several.
        scratch: A folder for the run's temporary files, if it has one.
    """

    name = ""
    scratch: Path | None = None

    @abstractmethod
    def open(self, plan: Plan, progress: Progress) -> AbstractContextManager[set[str]]:
        """Get ready for a plan, and give the names of the tensors that an earlier run finished."""

    @abstractmethod
    def copy(self, tensors: Mapping[str, LazyTensor]) -> Iterator[int]:
        """Take tensors that stay float or keep their codes. Yield the values of each step."""

    @abstractmethod
    def write(self, solved: QuantizedRows) -> None:
        """Take some rows of a layer, for every layer that has the same codes."""

    @abstractmethod
    def layers(self) -> dict[str, LazyTensor]:
        """Return the weight of each quantized layer as the sink has it, by the layer's path."""

    def flush(self) -> None:  # noqa: B027
        """See that a later run will find every tensor that is whole now."""

    def keep(self, name: str, write: Callable[[Path], None]) -> None:  # noqa: B027
        """Keep a file for a later run that goes on from this one, if there can be such a run."""

    def kept_file(self, name: str) -> Path | None:
        """Return where `keep` puts a file."""
        return None

    def check_space(self, scratch_bytes: int) -> None:  # noqa: B027
        """Raise OutputError unless there is room for the result and for so much in `scratch`."""
