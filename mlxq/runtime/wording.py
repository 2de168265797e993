"""Formatting sizes, lists and error causes for messages."""

from collections.abc import Iterable

_LONGEST_CAUSE = 300


def size_text(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size:.0f} B"


def some_of(names: Iterable[str], shown: int = 3) -> str:
    names = list(names)
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def cause_text(error: object) -> str:
    """Return the start of another library's error message, which may be pages long."""
    return one_line(error)[:_LONGEST_CAUSE]


def choices(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def time_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
