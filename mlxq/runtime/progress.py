"""How long work tells its caller what is going on."""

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

    This class prints nothing. It gives each note to the `mlxq` logger, at level INFO, and issues
    each warning as an `MlxqWarning`.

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
        """Called when a stage begins, with its name and the units of work that it has."""

    def advance(self, amount: float = 1) -> None:
        """Called when so many more units of the current stage are done."""

    def time_left(self, seconds: float) -> None:
        """Called with each new estimate of the time left in a conversion's current stage."""

    def fetched(self, done: int, total: int) -> None:
        """Called with the bytes of a streamed source so far, and about how many it will be."""

    def note(self, message: str) -> None:
        """Record something that the user may want to know."""
        self.notes.append(message)
        self._show_note(message)

    def warn(self, message: str) -> None:
        """Record that the work went on, but not quite as asked, or with a poor result."""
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
    """For a second look at what has been reported on already."""

    def _show_note(self, message: str) -> None:
        pass

    def _show_warning(self, message: str) -> None:
        pass


class Relay(Progress):
    """Passes everything on, but each message only once, and with a `label` before it."""

    def __init__(self, receiver: Progress, label: str = "") -> None:
        super().__init__()
        self.receiver = receiver
        self._label = label

    def stage(self, name: str, total: float) -> None:
        self.receiver.stage(name, total)

    def advance(self, amount: float = 1) -> None:
        self.receiver.advance(amount)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self.receiver.note(self._label + message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.receiver.warn(self._label + message)


class WithinStage(Relay):
    """For one of several pieces of work that share a stage."""

    def stage(self, name: str, total: float) -> None:
        pass


def branches(progress: Progress, names: Sequence[str]) -> list[Progress]:
    """Return a log for each of a run's results: with the messages so far, and then its own."""
    if len(names) == 1:
        return [progress]
    logs: list[Progress] = []
    for name in names:
        log = Relay(progress, label=f"{name}: ")
        log.notes = list(progress.notes)
        log.warnings = list(progress.warnings)
        logs.append(log)
    return logs
