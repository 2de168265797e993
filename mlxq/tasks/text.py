"""A task whose batches are windows of tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.calibration.windows import (
    built_in_windows,
    document_windows,
    domain_openings,
    evaluation_text,
    head_windows,
    mixed_batches,
    rendered,
    spread,
    trial_windows,
)
from mlxq.model.arch.config import setting
from mlxq.model.arch.tokenizer import Tokenizer, load_stock_tokenizer
from mlxq.model.engine.model import LazyModel
from mlxq.quality.divergence import spread_windows
from mlxq.quality.metrics import Metrics
from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.runtime.streams import as_batches
from mlxq.storage.formats.calibration import read_calibration
from mlxq.tasks.task import EvaluationRequest, Task

SHORT_TOKENS = 8192
DISTILL_TOKENS = 65_536

_FULL_TOKENS = 16_384
_MOST_TOKENS = 49_152
_DISTILL_BATCH_TOKENS = 512
_CHECK_LENGTH = 48


def full_tokens(asked: int | None, distill_tokens: int | None, least: int) -> int:
    """Choose the size of the full set. A larger one is worthwhile before a long distillation."""
    if asked:
        return asked
    return min(max(_FULL_TOKENS, least, 3 * (distill_tokens or 0) // 4), _MOST_TOKENS)


def _distillation_batches(windows: list[list[int]]) -> list[mx.array]:
    count = max(1, min(_DISTILL_BATCH_TOKENS // len(windows[0]), len(windows) // 8))
    return [mx.array(windows[start : start + count]) for start in range(0, len(windows), count)]


class TextCalibrationSet(CalibrationSet):
    """Windows of the user's documents, or else of built-in text."""

    samples_text = False

    def __init__(self, task: "TextTask", request: CalibrationRequest) -> None:
        self.task = task
        self.request = request
        self.documents = []
        if request.data is not None:
            self.documents = read_calibration(request.data, request.progress)
        self.given = self.documents or None
        self.may_grow = request.may_grow
        self.full_tokens = full_tokens(request.tokens, request.distill_tokens, request.least_tokens)
        self._distill_tokens = request.distill_tokens or DISTILL_TOKENS

    @cached_property
    def _texts(self) -> list[str]:
        most = max(_FULL_TOKENS, self.full_tokens, self._distill_tokens)
        return rendered(self.documents, self.task.tokenizer, most, self.request.progress)

    def windows_without_data(self, tokens: int, purpose: int) -> list[list[int]]:
        """Return windows to use if the user gave no text. Each `purpose` has its own seed."""
        self.request.progress.note("This model writes no text, so --calibration FILE would help.")
        return self.short_windows

    def _windows(self, tokens: int, purpose: int) -> list[list[int]]:
        if not self.documents:
            return self.windows_without_data(tokens, purpose)
        return document_windows(self._texts, self.task.tokenizer, tokens, self.request.progress)

    @cached_property
    def short_windows(self) -> list[list[int]]:
        if not self.documents:
            return built_in_windows(self.task.tokenizer)
        if self.request.needs_full:
            return spread(self.full_windows, 4)
        return self._windows(self.request.tokens or SHORT_TOKENS, 0)

    @cached_property
    def full_windows(self) -> list[list[int]]:
        return self._windows(self.full_tokens, 1)

    def short(self) -> Sequence[mx.array]:
        return as_batches(self.short_windows)

    def more_for_head(self, tokens: int) -> Sequence[mx.array]:
        if self.documents:
            return []
        windows = head_windows(self.task.tokenizer, tokens - sum(map(len, self.short_windows)))
        return as_batches(windows) if windows else []

    def full(self) -> Sequence[mx.array]:
        return mixed_batches(self.full_windows, as_batches)

    def grown(self, factor: int) -> Sequence[Any]:
        factor = self.request.ranks.from_leader(factor)
        if factor > 1 and self.documents:
            self.full_windows = self._windows(factor * self.full_tokens, 1)
        elif factor > 1 and self.samples_text:
            self.full_windows += self._windows((factor - 1) * self.full_tokens, 3)
        return self.full()

    def for_sensitivity(self) -> Sequence[mx.array]:
        return [mx.array([window]) for window in spread(self.short_windows, 16)]

    @cached_property
    def _distill_windows(self) -> list[list[int]]:
        return self._windows(self._distill_tokens, 2)

    def too_small_to_distill(self) -> bool:
        return bool(self.documents) and len(self._distill_windows) < 2

    def for_distillation(self) -> Sequence[mx.array]:
        return mixed_batches(self._distill_windows, _distillation_batches)


class TextTask(Task):
    """A model that takes tokens.

    Attributes:
        reads_running_text: A window may end anywhere. Otherwise, closing tokens are added to each.
        compare: Takes the source, the checkpoints and the windows, and returns each checkpoint's
            metrics.
    """

    reads_running_text = False
    # For `evaluate`: (windows, tokens in each)
    default_windows = (8, 512)
    compare: Callable[[LazyModel, Sequence[LazyModel], np.ndarray, Progress], list[Metrics]]

    @property
    def context_length(self) -> int:
        return self.architecture.context_length

    @cached_property
    def tokenizer(self) -> Tokenizer:
        stock = load_stock_tokenizer(self.origin, self.architecture)
        return Tokenizer(stock, self.architecture.config, self.context_length)

    def example(self, length: int = 2) -> mx.array:
        return mx.zeros((1, length), mx.int32)

    def trial_batches(self) -> list[Any]:
        length = min(_CHECK_LENGTH, self.context_length)
        if not self.origin.has_tokenizer:
            vocabulary = setting(self.architecture.config, "vocab_size") or length
            return [mx.array(np.random.default_rng(0).integers(vocabulary, size=(2, length)))]
        return [mx.array([window[:length]]) for window in trial_windows(self.tokenizer)]

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        return TextCalibrationSet(self, request)

    def verdict(self, metrics: Metrics, source: LazyModel, progress: Progress) -> Metrics:
        """Return the metrics from `compare` that a smoke check keeps, plus `damaged`."""
        raise NotImplementedError

    def _scored_windows(
        self, text: str, count: int | None, length: int | None, opened: bool = False
    ) -> np.ndarray:
        """Cut windows.

        If `count` or `length` is None, it is reduced to fit the text and the model.
        """
        tokens = self.tokenizer.encode(text, special=not opened)
        opening = self.tokenizer.opening if opened else []
        closing = [] if self.reads_running_text else self.tokenizer.closing
        context = self.context_length - len(opening + closing)
        if length is not None and length > context:
            raise OptionError(f"--length {length} is more than the model's context of {context}")
        length = length or max(
            2, min(self.default_windows[1], context, len(tokens) // (count or 1))
        )
        count = count or max(1, min(self.default_windows[0], len(tokens) // length))
        if len(tokens) < count * length:
            raise SourceError(
                f"the text has {len(tokens)} tokens, fewer than {count} windows of {length}; give "
                "a longer --text, or lower --windows or --length"
            )
        windows = spread_windows(tokens, count, length)
        return np.array([[*opening, *window, *closing] for window in windows], np.int32)

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        text = evaluation_text(asked.data)
        windows = self._scored_windows(text, asked.windows, asked.length, opened=True)
        return self.compare(source, others, windows, asked.progress)

    @cached_property
    def _smoke_windows(self) -> np.ndarray:
        length = min(_CHECK_LENGTH, self.context_length - 2)
        # Each window is the start of a text, because even a good model can fail if it starts
        # mid-line.
        starts = [self._scored_windows(text, 1, length, opened=True) for text in domain_openings()]
        return np.concatenate(starts)

    def smoke_batches(self) -> list[Any]:
        return as_batches(self._smoke_windows)

    def smoke_check(
        self, source: LazyModel, results: list[LazyModel], progress: Progress
    ) -> list[Metrics]:
        compared = self.compare(source, results, self._smoke_windows, progress)
        size = len(self._smoke_windows) * min(_CHECK_LENGTH, self.context_length - 2)
        return [self.verdict(metrics, source, progress) | {"tokens": size} for metrics in compared]
