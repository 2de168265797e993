"""Progress on stderr, results on stdout. Names are printed as text, never as markup."""

import os
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from mlxq.runtime import Progress, size_text
from mlxq.runtime.wording import time_text

_LEAST_INDENT = 11


class _Tolerant:
    """A stream that ignores write errors, so that the work continues if the terminal is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def _console(stderr: bool = False) -> Console:
    # A pipe has no width, and wrapping would make names impossible to search for.
    width = None
    if not (sys.stderr if stderr else sys.stdout).isatty():
        width = 100 if stderr else 1000
    file: Any = _Tolerant(sys.stderr) if stderr else None
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        is_text = number < text_columns
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(table)


def print_lines(lines: Mapping[str, str], unbroken: Collection[str] = ()) -> None:
    """Print labelled lines. On a terminal, wrap all but those that a user may want to copy."""
    indent = max(_LEAST_INDENT, *(len(label) + 2 for label in lines))
    width = _console().width
    for label, text in lines.items():
        start = f"{label}:".ljust(indent)
        if label in unbroken or not sys.stdout.isatty():
            print(start + text)
        else:
            wrapper = textwrap.TextWrapper(width, start, " " * indent, break_on_hyphens=False)
            print(wrapper.fill(text))


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


class TerminalProgress(Progress):
    """One bar for each stage."""

    def __init__(self) -> None:
        super().__init__()
        self._console = _console(stderr=True)
        self._bar: bars.Progress | None = None

    def __enter__(self) -> "TerminalProgress":
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def finish(self) -> None:
        """End the current bar, so that results can be printed below it."""
        if self._bar:
            self._bar.stop()
        self._bar = None

    def stage(self, name: str, total: float) -> None:
        self.finish()
        if total:
            label = f"{name:<22}"
            columns = (bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
            self._bar = bars.Progress(
                label,
                *columns,
                "{task.fields[fetched]}{task.fields[left]}",
                console=self._console,
                refresh_per_second=4,
            )
            self._bar.add_task(name, total=total, fetched="", left="")
            self._bar.start()

    def advance(self, amount: float = 1) -> None:
        if self._bar:
            self._bar.advance(self._bar.task_ids[0], amount)

    def time_left(self, seconds: float) -> None:
        if self._bar:
            left = f"about {time_text(seconds)} left" if seconds >= 1 else ""
            self._bar.update(self._bar.task_ids[0], left=left)

    def fetched(self, done: int, total: int) -> None:
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], fetched=f"{size_text(done)} of {size_text(total)} "
            )

    def _show_note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def _show_warning(self, message: str) -> None:
        self._console.print(f"warning: {message}", style="bold yellow", soft_wrap=True)
