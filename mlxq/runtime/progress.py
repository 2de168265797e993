"""Reporting progress, notes and warnings to the caller."""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from mlxq.runtime.errors import MlxqWarning

_PACKAGE = Path(__file__).parent.parent
_LOGGER = logging.getLogger("mlxq")


def _is_internal(file: str) -> bool:
    """Whether a frame is mlxq's. The public functions are wrapped by a contextlib decorator."""
    return Path(file).is_relative_to(_PACKAGE) or file == contextlib.__file__


class Progress:
    """Receives a job's stages, notes and warnings. Subclass it to show them.

    This base class prints nothing. It sends each note to the `mlxq` logger at level INFO, and
    issues each warning as an `MlxqWarning`.

    Attributes:
        notes, warnings: The messages so far.

    Example:
        >>> class Stages(Progress):
        ...     def stage(self, name, total):
        ...         print(name)
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def stage(self, name: str, total: float) -> None:
        """Called when a stage begins, with its name and its total units of work."""

    def advance(self, amount: float = 1) -> None:
        """Called when `amount` more units of the current stage are done."""

    def time_left(self, seconds: float) -> None:
        """Called with each new estimate of the time left in a conversion's current stage."""

    def fetched(self, done: int, total: int) -> None:
        """Called with the bytes of a streamed source fetched so far, and the estimated total."""

    def waiting(self, message: str) -> None:
        """Called, possibly on another thread, when the Hub fails and will be tried again."""
        self.note(message)

    def note(self, message: str) -> None:
        """Record something that the user may want to know."""
        self.notes.append(message)
        self._show_note(message)

    def warn(self, message: str) -> None:
        """Record that the work continued, but not exactly as requested, or with a poor result."""
        self.warnings.append(message)
        self._show_warning(message)

    def _show_note(self, message: str) -> None:
        _LOGGER.info("%s", message)

    def _show_warning(self, message: str) -> None:
        # The warning points at the first caller outside mlxq.
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        within = list(takewhile(_is_internal, files))
        warnings.warn(message, MlxqWarning, stacklevel=len(within) + 1)


class Silence(Progress):
    """Records messages without showing them. Use it to repeat work that has already reported."""

    def _show_note(self, message: str) -> None:
        pass

    def _show_warning(self, message: str) -> None:
        pass


class Relay(Progress):
    """Forwards everything to a receiver. Each message is sent only once, prefixed with `label`."""

    def __init__(self, receiver: Progress, label: str = "") -> None:
        super().__init__()
        self.receiver = receiver
        self._label = label

    def stage(self, name: str, total: float) -> None:
        self.receiver.stage(name, total)

    def advance(self, amount: float = 1) -> None:
        self.receiver.advance(amount)

    def waiting(self, message: str) -> None:
        self.receiver.waiting(message)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self.receiver.note(self._label + message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.receiver.warn(self._label + message)


class WithinStage(Relay):
    """A relay that ignores `stage`, for several pieces of work that share one stage."""

    def stage(self, name: str, total: float) -> None:
        pass


def branches(progress: Progress, names: Sequence[str]) -> list[Progress]:
    """Return a separate log for each result of a run. Each starts with the messages so far."""
    if len(names) == 1:
        return [progress]
    logs: list[Progress] = []
    for name in names:
        log = Relay(progress, label=f"{name}: ")
        log.notes = list(progress.notes)
        log.warnings = list(progress.warnings)
        logs.append(log)
    return logs
