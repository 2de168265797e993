"""The interface of a sink, which receives a model's tensors as they are quantized."""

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
        name: Its name in messages, if a run has several sinks.
        scratch: A folder for the run's temporary files, if it has one.
    """

    name = ""
    scratch: Path | None = None

    @abstractmethod
    def open(self, plan: Plan, progress: Progress) -> AbstractContextManager[set[str]]:
        """Prepare for a plan, and give the names of the tensors that an earlier run finished."""

    @abstractmethod
    def copy(self, tensors: Mapping[str, LazyTensor]) -> Iterator[int]:
        """Store tensors that stay float or keep their codes.

        Yield the number of values in each step.
        """

    @abstractmethod
    def write(self, solved: QuantizedRows) -> None:
        """Store some rows of a layer, and of every layer that shares its codes."""

    @abstractmethod
    def layers(self) -> dict[str, LazyTensor]:
        """Return the stored weight of each quantized layer, by the layer's path."""

    def flush(self) -> None:  # noqa: B027
        """Make sure that a resumed run will find every tensor that is complete now."""

    def keep(self, name: str, write: Callable[[Path], None]) -> None:  # noqa: B027
        """Save a file for a resumed run, if this sink supports resuming."""

    def kept_file(self, name: str) -> Path | None:
        """Return where `keep` puts a file."""
        return None

    def check_space(self, scratch_bytes: int) -> None:  # noqa: B027
        """Raise OutputError unless there is disk space for the result and for `scratch_bytes`."""
