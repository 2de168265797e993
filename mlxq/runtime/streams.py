"""Keeping the device busy. A CPU needs one stream per core, while one stream fills a GPU."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxq.runtime.cpu.workers import core_count, is_worker, map_on_workers
from mlxq.runtime.errors import OptionError

Item = TypeVar("Item")
Rows = TypeVar("Rows")
Result = TypeVar("Result")

WAY = "MLXQ_WORK_AS"
_BATCH_TOKENS = 1024
_READS_AHEAD = 8
# An M1 does this many operations in well under a second. Metal allows about five seconds.
_MOST_FLOPS = 1 << 39
_thread = threading.local()


def has_gpu() -> bool:
    return bool(mx.default_device() != mx.cpu)


def on_cpu() -> bool:
    """Whether to use the CPU's execution strategy. `MLXQ_WORK_AS` overrides this on any device."""
    way = os.environ.get(WAY) or ("gpu" if has_gpu() else "cpu")
    if way not in ("cpu", "gpu"):
        raise OptionError(f"{WAY} must be cpu or gpu, not {way!r}")
    return way == "cpu"


def stream_count() -> int:
    return core_count() if on_cpu() else 1


def streams() -> list[mx.Stream]:
    """Return streams on which this thread can evaluate several graphs in parallel."""
    if not on_cpu():
        return [mx.default_stream(mx.default_device())]
    if not hasattr(_thread, "streams"):
        _thread.streams = [mx.new_stream(mx.default_device()) for _ in range(stream_count())]
    return _thread.streams


def chunk_elements() -> int:
    """Return how many weights to process at once: few for a CPU's cache, and many for a GPU."""
    return 1 << (19 if on_cpu() else 24)


def bulk_elements() -> int:
    """Like `chunk_elements`, but for work that touches each weight only once or twice."""
    return 1 << (22 if on_cpu() else 24)


def as_batches(windows: Sequence[list[int] | np.ndarray] | np.ndarray) -> list[mx.array]:
    """Split token windows of equal length into batches, in order, with work for every stream."""
    count = max(stream_count(), math.ceil(len(windows) * len(windows[0]) / _BATCH_TOKENS))
    parts = np.array_split(np.array(windows, np.int32), min(count, len(windows)))
    return [mx.array(part) for part in parts]


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `work(item)` for each item in order. On a CPU, this uses every core.

    A lazy array belongs to the thread that built it, so `work` must receive and return evaluated
    arrays. With a GPU everything stays on the calling thread.
    """
    if stream_count() == 1 or is_worker():
        yield from map(work, items)
    else:
        yield from map_on_workers(work, items, 2 * core_count())


def pipelined(
    read: Callable[[Item], Rows],
    work: Callable[[Item, Rows], Result],
    items: Iterable[Item],
    reads_on_host: bool,
) -> Iterator[Result]:
    """Like `parallel_map`. With a GPU, other cores `read` a few items ahead if they can."""
    if on_cpu() or not reads_on_host:
        yield from parallel_map(lambda item: work(item, read(item)), items)
    else:
        with_rows = map_on_workers(lambda x: (x, evaluated(read(x))), items, _READS_AHEAD)
        yield from starmap(work, with_rows)


def evaluated(arrays: Result) -> Result:
    mx.eval(arrays)
    return arrays


def launched(arrays: Result) -> Result:
    """Start evaluating arrays that stay on this thread.

    Block only if the device's queue is full.
    """
    if getattr(_thread, "is_differentiating", False):
        return evaluated(arrays)
    mx.async_eval(arrays)
    return arrays


@contextmanager
def differentiating() -> Iterator[None]:
    """Use around `mx.vjp`, inside which MLX does not allow asynchronous evaluation."""
    before = getattr(_thread, "is_differentiating", False)
    _thread.is_differentiating = True
    try:
        yield
    finally:
        _thread.is_differentiating = before


def paced(arrays: Result) -> Result:
    """Evaluate arrays. Block only on a CPU, whose streams would otherwise allocate far ahead."""
    return evaluated(arrays) if on_cpu() else launched(arrays)


def even_runs(length: int, count: int) -> list[slice]:
    """Split a length into at most `count` runs, all of equal size except the last."""
    step = math.ceil(length / count)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def product(a: mx.array, b: mx.array) -> mx.array:
    """Compute a @ b in evaluations of bounded size."""
    rows = a.shape[-2]
    runs = even_runs(rows, math.ceil(rows / max(1, _MOST_FLOPS // (2 * b.size))))
    return mx.concatenate([launched(a[..., run, :] @ b) for run in runs], -2)
