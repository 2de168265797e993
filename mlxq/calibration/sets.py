"""The calibration data: the user's request, and the batches that a task builds from it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.calibration.cache import NO_CACHE, StatisticsCache
from mlxq.calibration.conversations import Conversations
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import MEDIA_TOKENS
from mlxq.runtime import Progress
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.storage.formats.records import TextData

_SHORT_SET_FILES = 16
_FULL_SET_FILES = 32


@dataclass(frozen=True)
class CalibrationRequest:
    """What a run needs from its calibration set.

    Attributes:
        fresh_model: Returns a new copy of the model, which the set may load to sample text.
        data: The user's file, folder or list of records. None selects the task's built-in data.
        tokens, distill_tokens: The number of tokens to use for calibration and for distillation.
        needs_full: The run will ask for `CalibrationSet.full`.
        least_tokens: The number of tokens that the method wants in `full`, unless the user sets
            one.
        may_grow: The set may exceed `tokens` for the sake of a model's experts.
        calibrates: The method uses statistics, so warn about any part that gets none.
        streams: Never hold the whole copy of the model in memory.
    """

    fresh_model: Callable[[], LazyModel]
    progress: Progress
    data: TextData | None = None
    tokens: int | None = None
    distill_tokens: int | None = None
    seed: int = 0
    needs_full: bool = False
    least_tokens: int = 0
    may_grow: bool = False
    ranks: Ranks = ALONE
    calibrates: bool = True
    cache: StatisticsCache = NO_CACHE
    streams: bool = False

    @property
    def path(self) -> Path | None:
        """The data, if it is a file or a folder."""
        return self.data if isinstance(self.data, Path) else None

    @property
    def file_count(self) -> int:
        """How many images or clips of audio to take."""
        if self.tokens:
            return max(1, self.tokens // MEDIA_TOKENS)
        return _FULL_SET_FILES if self.needs_full else _SHORT_SET_FILES


class CalibrationSet:
    """Batches to calibrate on. This class uses the same ones for every purpose. Subclasses may not.

    Attributes:
        given: The contents of the user's data, if any. If it changes, an interrupted job starts
            again.
        may_grow: Whether `grown` can give more than `full`.
    """

    given: object = None
    may_grow = False

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches

    def reaching(self, paths: Collection[str]) -> "CalibrationSet":
        """Return a set whose batches pass through these layers, such as with images for a tower."""
        return self

    def short(self) -> Sequence[Any]:
        """Return enough batches for the mean square of each input column."""
        return self._batches

    def more_for_head(self, tokens: int) -> Sequence[Any]:
        """Return extra batches that bring `short` up to `tokens`, if there is more data."""
        return []

    @cached_property
    def conversations(self) -> Conversations | None:
        """The built-in conversations, if the model generates text."""
        return None

    def full(self) -> Sequence[Any]:
        """Return enough batches for the correlations between columns, that is, for a Hessian."""
        return self.short()

    def grown(self, factor: int) -> Sequence[Any]:
        """Return up to `factor` times as much as `full`. The leading rank's factor counts."""
        return self.full()

    def shaped_like_full(self) -> Sequence[Any]:
        """Return batches with the same shapes as `full`, without the cost of sampling them."""
        return self.full()

    def for_sensitivity(self) -> Sequence[Any]:
        """Return the few batches for a size budget's backward pass."""
        return self.short()

    def for_distillation(self) -> Sequence[Any]:
        """Return the batches to distill on, of which some are held out."""
        return self.full()

    def too_small_to_distill(self) -> bool:
        """Return whether the user's data gives only one batch, which leaves none to hold out."""
        return False


def hold_out(batches: Sequence[Any], stride: int, first: int = 0) -> tuple[list[Any], list[Any]]:
    """Return the batches to train on, and every `stride`th from `first` on to validate on."""
    training = [batch for number, batch in enumerate(batches) if number % stride != first]
    return training, list(batches[first::stride])
