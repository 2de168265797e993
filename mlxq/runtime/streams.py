"""Keeping the device busy. One CPU stream is one thread, while one GPU stream fills the GPU."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from queue import SimpleQueue
from typing import TypeVar

import mlx.core as mx
import numpy as np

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
    if (way := os.environ.get(WAY) or ("gpu" if has_gpu() else "cpu")) not in ("cpu", "gpu"):
        raise OptionError(f"{WAY} must be cpu or gpu, not {way!r}")
    return way == "cpu"


def stream_count() -> int:
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def streams() -> list[mx.Stream]:
    """Streams for graphs that this thread builds and then evaluates side by side."""
    if not on_cpu():
        return [mx.default_stream(mx.default_device())]
    if not hasattr(_thread, "streams"):
        _thread.streams = [mx.new_stream(mx.default_device()) for _ in range(stream_count())]
    return _thread.streams


def chunk_elements() -> int:
    """How many weights to work on at once: a CPU wants them in cache, a GPU wants few launches."""
    return 1 << (19 if on_cpu() else 24)


def bulk_elements() -> int:
    """The same for work that passes over each weight only once or twice."""
    return 1 << (22 if on_cpu() else 26)


def as_batches(windows: Sequence[list[int] | np.ndarray] | np.ndarray) -> list[mx.array]:
    """Token windows of one length, in order, as enough batches to keep every stream busy."""
    count = max(stream_count(), math.ceil(len(windows) * len(windows[0]) / _BATCH_TOKENS))
    parts = np.array_split(np.array(windows, np.int32), min(count, len(windows)))
    return [mx.array(part) for part in parts]


def _serve(jobs: SimpleQueue) -> None:
    _thread.is_worker = True
    while True:
        _run(*jobs.get())


def _run(future: Future[Result], work: Callable[[Item], Result], item: Item) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)


@cache
def _jobs() -> SimpleQueue:
    # Not a ThreadPoolExecutor: its threads end while Python shuts down, and MLX aborts the process
    # when a thread's compile cache is freed that late. These threads never end.
    jobs: SimpleQueue = SimpleQueue()
    for _ in range(stream_count()):
        threading.Thread(target=_serve, args=(jobs,), name="mlxq", daemon=True).start()
    return jobs


def _first(pending: deque[Future[Result]]) -> Result:
    """It stays pending if the wait is interrupted: MLX aborts an exit while a thread works."""
    result = pending[0].result()
    pending.popleft()
    return result


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on every core of a CPU, in order and only a little ahead of the consumer.

    A lazy array belongs to the thread that built it, so `work` must receive and return evaluated
    arrays. With a GPU everything stays on the calling thread.
    """
    if stream_count() == 1 or hasattr(_thread, "is_worker"):
        yield from map(work, items)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(Future())
            _jobs().put((pending[-1], work, item))
            if len(pending) > 2 * stream_count():
                yield _first(pending)
        while pending:
            yield _first(pending)
    finally:
        wait([future for future in pending if not future.cancel()])


def evaluated(arrays: Result) -> Result:
    mx.eval(arrays)
    return arrays


def launched(arrays: Result) -> Result:
    """As `evaluated`, for arrays that stay on this thread. It waits only if the device is full."""
    if getattr(_thread, "is_differentiating", False):
        return evaluated(arrays)
    mx.async_eval(arrays)
    return arrays


@contextmanager
def differentiating() -> Iterator[None]:
    """Wraps `mx.vjp`, under which MLX allows no evaluation that is not waited for."""
    before, _thread.is_differentiating = getattr(_thread, "is_differentiating", False), True
    try:
        yield
    finally:
        _thread.is_differentiating = before


def paced(arrays: Result) -> Result:
    """A GPU should not be waited for. A CPU's streams should, or they allocate far ahead."""
    return evaluated(arrays) if on_cpu() else launched(arrays)


def even_runs(length: int, count: int) -> list[slice]:
    """At most `count`, of one length but for the last."""
    step = math.ceil(length / count)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def product(a: mx.array, b: mx.array, shared: Sequence[mx.Stream] = ()) -> mx.array:
    """a @ b, in evaluations of bounded work that the `shared` streams divide."""
    row_flops = 2 * b.size
    cores = max(1, min(len(shared), len(a) * row_flops // _LEAST_FLOPS_FOR_A_CORE))
    count = math.ceil(len(a) / max(1, _MOST_FLOPS // row_flops))
    if count <= 1 and cores == 1:
        return launched(a @ b)
    parts, runs = list[mx.array](), even_runs(len(a), cores * math.ceil(count / cores))
    for run, stream in zip(runs, cycle(shared or [mx.default_stream(mx.default_device())])):
        if len(parts) >= cores > 1:
            paced(parts[-cores])
        with mx.stream(stream):
            parts.append(launched(a[run] @ b))
    return mx.concatenate(parts)
