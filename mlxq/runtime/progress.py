"""How long work tells its caller what is going on."""

import warnings

from mlxq.runtime.errors import MlxqWarning


class Progress:
    """Collects notes and warnings. The command line subclasses it to print them and draw bars."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def stage(self, name: str, total: float) -> None:
        """A new stage begins, with `total` units of work."""

    def advance(self, amount: float = 1) -> None:
        """Some of the current stage is done."""

    def note(self, message: str) -> None:
        self.notes.append(message)
        self._show_note(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        self._show_warning(message)

    def _show_note(self, message: str) -> None:
        pass

    def _show_warning(self, message: str) -> None:
        warnings.warn(message, MlxqWarning, stacklevel=3)


class Silence(Progress):
    """For a second look at what has been reported on already."""

    def _show_warning(self, message: str) -> None:
        pass
