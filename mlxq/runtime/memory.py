"""How much memory mlxq's work may take."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import psutil

_lock = threading.Lock()
# The limit that each running call found. The first is the application's own.
_earlier_limits: list[int] = []


def total_memory() -> int:
    return psutil.virtual_memory().total


def usable_memory() -> int:
    """Return the bytes that a step may fill without crowding the machine."""
    free = psutil.virtual_memory().available
    return int(0.6 * min(free, mx.device_info().get("max_recommended_working_set_size", free)))


@contextmanager
def bounded_cache() -> Iterator[None]:
    """Limit MLX's cache of freed buffers, which streamed work's many shapes would fill."""
    limit = min(total_memory() // 32, 2 << 30)
    with _lock:
        _earlier_limits.append(mx.set_cache_limit(limit))
        mx.set_cache_limit(min(limit, _earlier_limits[0]))
    try:
        yield
    finally:
        with _lock:
            mx.set_cache_limit(_earlier_limits.pop())
