"""The text that a conversion runs through the model, and what it learns from that."""

from functools import cached_property
from pathlib import Path

import mlx.core as mx

from mlxq.formats.calibration import read_calibration
from mlxq.passes.probe import Probe, probe
from mlxq.pipeline import texts
from mlxq.pipeline.opening import OpenModel
from mlxq.pipeline.options import ConvertOptions
from mlxq.runtime.errors import QuantizationError, SourceError
from mlxq.runtime.progress import Progress

_FILE_TOKENS = 8192


class Calibration:
    """Reads the user's file at once, so that a bad one is refused before any download."""

    def __init__(self, opened: OpenModel, options: ConvertOptions, progress: Progress) -> None:
        self._opened, self._options, self._progress = opened, options, progress
        path = options.calibration
        self.documents = None if path is None else read_calibration(Path(path).expanduser())

    @cached_property
    def windows(self) -> list[list[int]]:
        tokenizer = self._opened.tokenizer
        if self.documents is None:
            return texts.built_in_windows(tokenizer)
        budget = self._options.calibration_tokens or _FILE_TOKENS
        return texts.document_windows(self.documents, tokenizer, budget, self._progress)

    def batches(self) -> list[mx.array]:
        return texts.as_batches(self.windows)

    def probe(self, find_peak: bool) -> Probe | None:
        """None, with a warning, where the model cannot be run and the user did not insist."""
        try:
            return probe(self._opened.model, self.batches(), self._progress, find_peak)
        except QuantizationError:
            raise
        except Exception as error:  # This runs the architecture's code, which may raise anything.
            cause = error if isinstance(error, SourceError) else f"{type(error).__name__}: {error}"
            if self.documents is not None:
                raise SourceError(f"cannot calibrate: {cause}") from error
            if self._options.calibrates:
                self._progress.warn(
                    f"The model cannot be probed ({cause}), so its weights are rounded to nearest, "
                    "as by --method rtn."
                )
            return None
