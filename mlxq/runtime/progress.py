"""How long work tells its caller what is going on."""

import sys
import traceback
import warnings
from itertools import takewhile
from pathlib import Path

from mlxq.runtime.errors import MlxqWarning

_PACKAGE = Path(__file__).parent.parent


class Progress:
    """Collects notes and warnings. The command line subclasses it to print them and draw bars."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def stage(self, name: str, total: float) -> None:
        """A new stage begins, with `total` units of work."""

    def advance(self, amount: float = 1) -> None:
        """Some of the current stage is done."""

    def time_left(self, seconds: float) -> None:
        """A new estimate for all of a conversion."""

    def note(self, message: str) -> None:
        self.notes.append(message)
        self._show_note(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        self._show_warning(message)

    def _show_note(self, message: str) -> None:
        pass

    def _show_warning(self, message: str) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        own = takewhile(lambda file: Path(file).is_relative_to(_PACKAGE), files)
        warnings.warn(message, MlxqWarning, stacklevel=len([*own]) + 1)


class Silence(Progress):
    """For a second look at what has been reported on already."""

    def _show_warning(self, message: str) -> None:
        pass


class Relay(Progress):
    """Passes everything on, but each message only once, and with a `label` before it."""

    def __init__(self, receiver: Progress, label: str = "") -> None:
        super().__init__()
        self.receiver, self._label = receiver, label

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

    def branch(self, label: str) -> "Relay":
        """One that has the messages so far, and from now on its own."""
        branch = Relay(self, label)
        branch.notes, branch.warnings = [*self.notes], [*self.warnings]
        return branch


class WithinStage(Relay):
    """For one of several pieces of work that share a stage."""

    def stage(self, name: str, total: float) -> None:
        pass
