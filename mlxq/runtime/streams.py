"""Keeping the device busy. One CPU stream is one thread, while one GPU stream fills the GPU."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxq.runtime.cpu.workers import core_count, is_worker, map_on_workers
from mlxq.runtime.errors import OptionError

Item = TypeVar("Item")
Result = TypeVar("Result")

WAY = "MLXQ_WORK_AS"
_BATCH_TOKENS = 1024
# Multiplications and additions that take an M1 well under a second. Metal allows about five.
_MOST_FLOPS = 1 << 39
_LEAST_FLOPS_FOR_A_CORE = 1 << 27
_thread = threading.local()


def has_gpu() -> bool:
    return bool(mx.default_device() != mx.cpu)


def on_cpu() -> bool:
    """Whether to work as suits a CPU. The setting lets either way run on any device."""
    way = os.environ.get(WAY) or ("gpu" if has_gpu() else "cpu")
    if way not in ("cpu", "gpu"):
        raise OptionError(f"{WAY} must be cpu or gpu, not {way!r}")
    return way == "cpu"


def stream_count() -> int:
    return core_count() if on_cpu() else 1


def streams() -> list[mx.Stream]:
    """Return streams for graphs that this thread builds and then evaluates side by side."""
    if not on_cpu():
        return [mx.default_stream(mx.default_device())]
    if not hasattr(_thread, "streams"):
        _thread.streams = [mx.new_stream(mx.default_device()) for _ in range(stream_count())]
    return _thread.streams


def chunk_elements() -> int:
    """Return how many weights to work on at once: few for a CPU's cache, many for a GPU."""
    return 1 << (19 if on_cpu() else 24)


def bulk_elements() -> int:
    """Return the same for work that passes over each weight only once or twice."""
    return 1 << (22 if on_cpu() else 26)


def as_batches(windows: Sequence[list[int] | np.ndarray] | np.ndarray) -> list[mx.array]:
    """Split token windows of one length, in order, into batches for every stream."""
    count = max(stream_count(), math.ceil(len(windows) * len(windows[0]) / _BATCH_TOKENS))
    parts = np.array_split(np.array(windows, np.int32), min(count, len(windows)))
    return [mx.array(part) for part in parts]


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `work` of each item in order, computed on every core of a CPU.

    A lazy array belongs to the thread that built it, so `work` must receive and return evaluated
    arrays. With a GPU everything stays on the calling thread.
    """
    if stream_count() == 1 or is_worker():
        yield from map(work, items)
    else:
        yield from map_on_workers(work, items)


def evaluated(arrays: Result) -> Result:
    mx.eval(arrays)
    return arrays


def launched(arrays: Result) -> Result:
    """Start evaluating arrays that stay on this thread. Wait only if the device is full."""
    if getattr(_thread, "is_differentiating", False):
        return evaluated(arrays)
    mx.async_eval(arrays)
    return arrays


@contextmanager
def differentiating() -> Iterator[None]:
    """Wrap `mx.vjp`, under which MLX allows no evaluation that is not waited for."""
    before = getattr(_thread, "is_differentiating", False)
    _thread.is_differentiating = True
    try:
        yield
    finally:
        _thread.is_differentiating = before


def paced(arrays: Result) -> Result:
    """Evaluate. Wait only for a CPU, whose streams would otherwise allocate far ahead."""
    return evaluated(arrays) if on_cpu() else launched(arrays)


def even_runs(length: int, count: int) -> list[slice]:
    """Split a length into at most `count` runs, all alike but for the last."""
    step = math.ceil(length / count)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def product(a: mx.array, b: mx.array, shared: Sequence[mx.Stream] = ()) -> mx.array:
    """Compute a @ b, in evaluations of bounded work that the `shared` streams divide."""
    row_flops = 2 * b.size
    cores = max(1, min(len(shared), len(a) * row_flops // _LEAST_FLOPS_FOR_A_CORE))
    count = math.ceil(len(a) / max(1, _MOST_FLOPS // row_flops))
    if count <= 1 and cores == 1:
        return launched(a @ b)
    parts: list[mx.array] = []
    runs = even_runs(len(a), cores * math.ceil(count / cores))
    for run, stream in zip(runs, cycle(shared or [mx.default_stream(mx.default_device())])):
        if len(parts) >= cores > 1:
            paced(parts[-cores])
        with mx.stream(stream):
            parts.append(launched(a[run] @ b))
    return mx.concatenate(parts)
