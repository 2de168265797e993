"""All that depends on the kind of model. No other code asks what kind a model is."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.arch.advice import take_inventory
from mlxq.arch.architecture import Architecture
from mlxq.arch.causal_lm import CausalLM
from mlxq.arch.opening import Opened
from mlxq.arch.origin import Origin
from mlxq.arch.tokenizer import load_stock_tokenizer
from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.engine.model import LazyModel
from mlxq.memory.footprint import MemoryFootprint
from mlxq.plan.request import Inventory
from mlxq.quality.metrics import Metrics
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.tensor.scheme import Scheme


@dataclass(frozen=True)
class EvaluationRequest:
    """What to score on: the user's `data`, or else the task's own. None leaves a size to it."""

    progress: Progress
    data: Path | None = None
    windows: int | None = None
    length: int | None = None


class Task:
    """A kind of model. Each module of this package that has a `TASK` adds one.

    Attributes:
        name: The Hub's pipeline tag, or `other`.
        precedence: Tasks are offered a source in the order of this number.
        usage: The card's Python lines, with `MODEL = ""` for the checkpoint.
        command: The command of mlxq's that a result is best tried with.
        distills: Its output is logits, which `--distill` can compare.
        keeps_heads: It may claim a classifier.
    """

    name = "other"
    precedence = 50
    usage = ""
    command = "evaluate"
    distills = False
    keeps_heads = False

    def __init__(self, origin: Origin, architecture: Architecture) -> None:
        self.origin, self.architecture, self.library = origin, architecture, architecture.library

    @classmethod
    def claim(cls, origin: Origin) -> "Task | None":
        """The task for this source, if it is of this kind."""
        raise NotImplementedError

    def _unable(self, action: str) -> SourceError:
        return SourceError(
            f"mlxq cannot {action} {self.architecture}, which neither writes nor embeds text"
        )

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        """As a user of the library would, but with nothing read yet."""
        return self.architecture.load_stock(folder, strict)

    def open_as_user(self, folder: Path) -> Opened:
        """Open a checkpoint that has a tokenizer, as the card's `usage` does."""
        return self.architecture.open_as_user(folder, self.origin.trusted)

    def preprocessor(self, settings: Mapping[str, Any] | None = None) -> Any:
        """Return what `mlxq.load` gives beside the model. `settings` go to transformers."""
        if not self.origin.has_tokenizer:
            return None
        return load_stock_tokenizer(self.origin, self.architecture, settings)

    def make_ready(self, module: nn.Module) -> None:
        """What the stock loader does to a model after filling it."""

    def why_incomplete(self) -> str:
        """What the source does that this task's model does not, with the remedy, if anything."""
        return ""

    def check_dropped(self, dropped: list[str], unplaced: list[str]) -> list[str]:
        """Return those of the `dropped` tensors that may change this task's output.

        Raises SourceError for those without which the model is of another kind.
        """
        return unplaced

    def forward(self, module: nn.Module, batch: Any) -> mx.array:
        raise self._unable("run")

    def example(self, length: int = 2) -> Any:
        """A small batch, whose values do not matter."""
        raise self._unable("run")

    def examples(self, metrics: Metrics) -> list[Any]:
        """Batches that reach the layers which these figures cover."""
        return [self.example(metrics.get("length", 48))]

    def trial_batches(self) -> list[Any]:
        """A little ordinary input of every kind that the model takes, to try float16 on."""
        return [self.example(48)]

    def check_scheme(self, scheme: Scheme) -> None:
        """Refuse one that the stock loader cannot take."""

    def inventory(self, model: LazyModel) -> Inventory:
        """A model that cannot run is reported where that matters, by the calibration."""
        with suppress(SourceError), blaming(SourceError, "the model does not run"):
            return take_inventory(model, [self.example()])
        return take_inventory(model, [])

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        """Reads the user's files at once, so that a bad one is refused before any download."""
        if request.data is not None:
            raise self._unable("calibrate")
        return CalibrationSet([None])

    def fisher_probe(self, rows: mx.array, signs: mx.array) -> mx.array:
        """Random `signs`, mixed so that their covariance is the curvature of the task's loss at
        these rows of the output. For a squared error they are right as they are."""
        return signs

    def shared_with(self, other: "Task") -> "Task | None":
        """The task on which a model of this kind and one of the other can be compared."""
        return self if type(other).forward is type(self).forward else None

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        """For each of `others`: the chief figure first, and `windows` and `length` too."""
        raise self._unable("score")

    def smoke_check(
        self, source: LazyModel, results: list[LazyModel], progress: Progress
    ) -> list[Metrics]:
        """For each result: a few figures, the chief one first, with `tokens` and `damaged`."""
        raise self._unable("score")

    def footprint(self, dtype: mx.Dtype) -> MemoryFootprint | None:
        """For a model that keeps a cache of its context."""
        return None

    def causal_lm(self, load: Callable[[], nn.Module]) -> CausalLM:
        folder = self.origin.source.folder
        raise OptionError(f"{folder} writes no text; its README.md shows how to use it")
