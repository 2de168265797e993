"""One worker thread per core, because an MLX CPU stream uses only one core."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_worker() -> bool:
    return hasattr(_thread, "is_worker")


def _run(future: Future[Result], work: Callable[[Item], Result], item: Item) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)


def _serve(jobs: SimpleQueue) -> None:
    _thread.is_worker = True
    while True:
        _run(*jobs.get())


@cache
def _jobs() -> SimpleQueue:
    # These threads never exit. A ThreadPoolExecutor ends its threads during Python's shutdown, and
    # MLX aborts the process if a thread's compile cache is freed that late.
    jobs: SimpleQueue = SimpleQueue()
    for _ in range(core_count()):
        threading.Thread(target=_serve, args=(jobs,), name="mlxq", daemon=True).start()
    return jobs


def _take_first(pending: deque[Future[Result]]) -> Result:
    """Wait for the first result.

    It stays pending until then, since MLX aborts if we exit mid-job.
    """
    result = pending[0].result()
    pending.popleft()
    return result


def map_on_workers(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Yield the results in order, working at most this many items ahead of the consumer."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(Future())
            _jobs().put((pending[-1], work, item))
            if len(pending) > ahead:
                yield _take_first(pending)
        while pending:
            yield _take_first(pending)
    finally:
        wait([future for future in pending if not future.cancel()])
