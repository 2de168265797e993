"""The text that a conversion runs through the model, and what it learns from that."""

from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import mlx.core as mx

from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.api.sampled_text import sampled_windows, window_shape
from mlxq.formats.calibration import read_calibration
from mlxq.methods.statistics import Probe, probe
from mlxq.runtime.errors import SourceError, blaming
from mlxq.runtime.progress import Progress
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import as_batches
from mlxq.tasks.text import windows as texts

_PROBE_TOKENS, _GPTQ_TOKENS, _DISTILL_TOKENS = 8192, 16_384, 16_384
_SENSITIVITY_PASSAGE = 80


def running_the_model(purpose: str) -> AbstractContextManager[None]:
    return blaming(SourceError, f"cannot run the model {purpose}")


class Calibration:
    """Reads the user's file at once, so that a bad one is refused before any download."""

    def __init__(
        self, opened: OpenModel, options: ConvertOptions, ranks: Ranks, progress: Progress
    ) -> None:
        self._opened, self._options, self._ranks, self._progress = opened, options, ranks, progress
        path = options.calibration
        self.documents = (
            None if path is None else read_calibration(Path(path).expanduser(), progress)
        )

    @cached_property
    def _texts(self) -> list[str]:
        most = max(
            _GPTQ_TOKENS, self._options.calibration_tokens or 0, self._options.distill_tokens or 0
        )
        return texts.rendered(self.documents or [], self._opened.tokenizer, most, self._progress)

    def _windows(self, tokens: int, purpose: int) -> list[list[int]]:
        opened, progress = self._opened, self._progress
        if self.documents is not None:
            return texts.document_windows(self._texts, opened.tokenizer, tokens, progress)
        if not opened.architecture.writes_text:
            progress.note("This model writes no text, so --calibration FILE would serve it better.")
            return self.probe_windows
        with running_the_model("to sample text; give --calibration FILE"):
            seed = [self._options.seed or 0, purpose]
            return sampled_windows(opened, tokens, seed, self._ranks, progress)

    @cached_property
    def probe_windows(self) -> list[list[int]]:
        if self.documents is None:
            return texts.built_in_windows(self._opened.tokenizer)
        if self._options.solver == "gptq":
            return texts.spread(self.gptq_windows, 4)
        return self._windows(self._options.calibration_tokens or _PROBE_TOKENS, 0)

    @cached_property
    def gptq_windows(self) -> list[list[int]]:
        return self._windows(self._options.calibration_tokens or _GPTQ_TOKENS, 1)

    def gptq_stand_ins(self) -> list[list[int]]:
        """Windows of the shape of `gptq_windows`, without the time that sampling them takes."""
        if self.documents is not None or not self._opened.architecture.writes_text:
            return self.gptq_windows
        tokens = self._options.calibration_tokens or _GPTQ_TOKENS
        count, length = window_shape(self._opened, tokens, self._ranks)
        return [[0] * length] * count

    def sensitivity_batch(self) -> mx.array:
        """For a generator, one long sequence: short ones understate what attention needs."""
        windows = [w[:_SENSITIVITY_PASSAGE] for w in texts.spread(self.probe_windows, 4)]
        if not self._opened.architecture.writes_text:
            return mx.array(windows)
        opening = self._opened.tokenizer.opening
        tokens = opening + [token for window in windows for token in window[len(opening) :]]
        return mx.array([tokens[: self._opened.architecture.context_length]])

    def distillation_batches(self) -> list[mx.array]:
        windows = self._windows(self._options.distill_tokens or _DISTILL_TOKENS, 2)
        return [mx.array([window]) for window in windows]

    def probe(self, find_peak: bool) -> Probe | None:
        """None, with a warning, where the model cannot be run and the options allow for that."""
        options, model = self._options, self._opened.model
        try:
            with running_the_model("on the calibration text"):
                return probe(model, as_batches(self.probe_windows), self._progress, find_peak)
        except SourceError as error:
            if self.documents is not None or options.must_run_the_model:
                raise
            if options.calibrates:
                self._progress.warn(
                    f"The model cannot be probed ({error}), so its weights are rounded to nearest, "
                    "as by --method rtn."
                )
            return None
