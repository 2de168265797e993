"""Everything that depends on the kind of model. No other code checks what kind a model is."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.model.arch.advice import take_inventory
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.causal_lm import CausalLM
from mlxq.model.arch.ignored import IgnoredSetting
from mlxq.model.arch.opening import Opened
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.tokenizer import load_stock_tokenizer
from mlxq.model.engine.head import Recording
from mlxq.model.engine.model import LazyModel
from mlxq.model.memory.footprint import MemoryFootprint
from mlxq.plan.request import Inventory
from mlxq.quality.behaviour import ProbeResults
from mlxq.quality.metrics import Metrics
from mlxq.quality.probes.comparing import not_applicable
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.tensor.scheme import Scheme


@dataclass(frozen=True)
class EvaluationRequest:
    """The data to score on: the user's `data`, or built-in data. A size of None uses the default.

    Attributes:
        kv_bits: The checkpoints come from `Task.with_quantized_cache`.
        probes: An evaluation for a card includes the probes.
    """

    progress: Progress
    data: Path | None = None
    windows: int | None = None
    length: int | None = None
    kv_bits: int | None = None
    probes: bool = True


class Task:
    """A kind of model. Each module in this package that defines `TASK` adds one.

    Attributes:
        name: The Hub's pipeline tag, or `other`.
        precedence: Tasks with a lower number get the first chance to claim a source.
        usage: The Python snippet for the card, with `MODEL = ""` in place of the checkpoint.
        command: The mlxq command to try a result with.
        distills: The model outputs logits, which `--distill` can compare.
        keeps_heads: The task may claim a classifier.
        runs_alone: It can be given real inputs without another model, so it can be calibrated and
            scored. Otherwise the default method searches without calibration.
    """

    name = "other"
    precedence = 50
    usage = ""
    command = "evaluate"
    distills = False
    keeps_heads = False
    runs_alone = True

    def __init__(self, origin: Origin, architecture: Architecture) -> None:
        self.origin = origin
        self.architecture = architecture
        self.library = architecture.library

    @classmethod
    def claim(cls, origin: Origin) -> "Task | None":
        """Return the task for this source if it is of this kind, and None otherwise."""
        raise NotImplementedError

    def with_architecture(self, architecture: Architecture) -> "Task":
        """Return the same task for the same code with other settings."""
        twin = copy.copy(self)
        twin.architecture = architecture
        return twin

    def _unable(self, action: str) -> SourceError:
        return SourceError(
            f"mlxq cannot {action} {self.architecture}, which neither writes nor embeds text"
        )

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        """Load the model as a user of its library would, without reading any weights yet."""
        return self.architecture.load_stock(folder, strict)

    @property
    def can_be_opened(self) -> bool:
        """Whether the source has the files that `open_as_user` needs."""
        return self.origin.has_vocabulary

    def open_as_user(self, folder: Path) -> Opened:
        """Open a checkpoint that has a tokenizer, as the card's `usage` does."""
        return self.architecture.open_as_user(folder, self.origin.trusted)

    def preprocessor(self, settings: Mapping[str, Any] | None = None) -> Any:
        """Return the tokenizer or processor that `mlxq.load` returns.

        `settings` go to transformers.
        """
        if not self.origin.has_tokenizer:
            return None
        return load_stock_tokenizer(self.origin, self.architecture, settings)

    def make_ready(self, module: nn.Module) -> None:
        """Finish setting up a loaded module, as its stock loader would."""

    def why_incomplete(self) -> str:
        """Name a feature of the source that this task's model lacks and a remedy, or return ""."""
        return ""

    def ignored_setting(self) -> IgnoredSetting | None:
        """Return a setting that changes the output, and that the library does not follow."""
        return None

    def check_dropped(self, dropped: list[str], unplaced: list[str]) -> list[str]:
        """Return the `dropped` tensors that could change this task's output.

        Raises SourceError if dropping them would turn the model into another kind.
        """
        return unplaced

    def forward(self, module: nn.Module, batch: Any) -> mx.array:
        raise self._unable("run")

    def example(self, length: int = 2) -> Any:
        """Return a small batch, whose values do not matter."""
        raise self._unable("run")

    def examples(self, metrics: Metrics) -> list[Any]:
        """Return batches that reach the same layers as the inputs of these metrics did."""
        return [self.example(metrics.get("length", 48))]

    def trial_batches(self) -> list[Any]:
        """Return a few ordinary inputs of every kind that the model takes, for the float16 test."""
        return [self.example(48)]

    def check_scheme(self, scheme: Scheme) -> None:
        """Refuse a scheme that the stock loader does not support."""

    def inventory(self, model: LazyModel) -> Inventory:
        """List the layers for the planner.

        If the model cannot run, calibration reports that later.
        """
        with suppress(SourceError), blaming(SourceError, "the model does not run"):
            return take_inventory(model, [self.example()])
        return take_inventory(model, [])

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        """Read the user's files now, so that a bad one is refused before any download."""
        if request.data is not None:
            raise self._unable("calibrate")
        return CalibrationSet([None])

    def fisher_probe(self, rows: mx.array, signs: mx.array) -> mx.array:
        """Mix random `signs` so that their covariance is the Fisher matrix of the task's loss.

        `rows` are positions of the model's output. For a squared error, the signs need no change.
        """
        return signs

    def shared_with(self, other: "Task") -> "Task | None":
        """Return a task on which this model and a model of the other task can be compared."""
        return self if type(other).forward is type(self).forward else None

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        """Score each of `others`. The main metric comes first, and `windows` and `length` last."""
        raise self._unable("score")

    def probe(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[ProbeResults]:
        """Test whether each of `others` still behaves like the source."""
        return [not_applicable("the model writes no text") for _ in others]

    def check_kv_bits(self, bits: int) -> None:
        """Raise OptionError unless the stock library supports a KV cache of this many bits."""
        raise OptionError(f"--kv-bits needs a model that writes text, unlike {self.architecture}")

    def with_quantized_cache(self, model: LazyModel, bits: int) -> LazyModel:
        """Return a model that runs with a quantized KV cache."""
        raise NotImplementedError

    def smoke_batches(self) -> list[Any]:
        """Return the source's batches for the smoke check, so that they can be run in advance."""
        return []

    def smoke_check(
        self, source: LazyModel, results: list[LazyModel], progress: Progress
    ) -> list[Metrics]:
        """Return a few metrics for each result, the main one first, plus `tokens` and `damaged`."""
        raise self._unable("score")

    def head_metrics(self, source: Recording, result: LazyModel) -> Metrics:
        """Return the loss from a result's head alone on the smoke batches, if it is known."""
        return {}

    def tool_call_metrics(
        self, source: LazyModel, result: LazyModel, progress: Progress
    ) -> Metrics:
        """Return whether a result gets one tool call right, if the model supports tools."""
        return {}

    def footprint(self, dtype: mx.Dtype, kv_bits: int | None = None) -> MemoryFootprint | None:
        """Return the model's memory use in addition to its weights, if it has a KV cache."""
        return None

    def causal_lm(self, load: Callable[[], nn.Module]) -> CausalLM:
        """Load the model for generation, if it generates text."""
        folder = self.origin.source.folder
        raise OptionError(f"{folder} writes no text; its README.md shows how to use it")
