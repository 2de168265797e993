"""How much memory mlxq may use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import psutil

_lock = threading.Lock()
# The cache limit that each running call replaced. The first one is the application's own.
_earlier_limits: list[int] = []


def total_memory() -> int:
    return psutil.virtual_memory().total


def usable_memory() -> int:
    """Return how many bytes a step can use without putting the machine under memory pressure."""
    free = psutil.virtual_memory().available
    return int(0.6 * min(free, mx.device_info().get("max_recommended_working_set_size", free)))


@contextmanager
def bounded_cache() -> Iterator[None]:
    """Limit MLX's cache of freed buffers, which the many shapes of streamed work would fill."""
    limit = min(total_memory() // 32, 2 << 30)
    with _lock:
        _earlier_limits.append(mx.set_cache_limit(limit))
        mx.set_cache_limit(min(limit, _earlier_limits[0]))
    try:
        yield
    finally:
        with _lock:
            mx.set_cache_limit(_earlier_limits.pop())
