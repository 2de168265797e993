"""Changing another library's behaviour for a while, where it offers no setting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
# (owner, name) -> its own value, then each replacement that is in force.
_values: dict[tuple[Any, str], list[Any]] = {}


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """The library's own value comes back, in whatever order several threads finish."""
    with _lock:
        values = _values.setdefault((owner, name), [getattr(owner, name)])
        values.append(value)
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            values.remove(value)
            setattr(owner, name, values[-1])
            if len(values) == 1:
                del _values[owner, name]
