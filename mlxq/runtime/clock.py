"""Estimating the time that a stage has left, from the progress that it has made so far."""

from collections.abc import Callable
from time import monotonic

from mlxq.runtime.progress import Progress, Relay


class TimeEstimator(Relay):
    """A relay that adds the time left, and the bytes fetched of a streamed source."""

    def __init__(self, receiver: Progress, now: Callable[[], float] = monotonic) -> None:
        super().__init__(receiver)
        self._download: tuple[Callable[[], int], int] | None = None
        self._now = now
        self._began = now()
        self._done = 0.0
        self._total = 0.0

    def watch_download(self, fetched: Callable[[], int], total: int) -> None:
        """From now on, report the value of `fetched` with each step of progress."""
        self._download = fetched, total

    def stage(self, name: str, total: float) -> None:
        self._began = self._now()
        self._done = 0
        self._total = total
        super().stage(name, total)
        self._report()

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        super().advance(amount)
        self._report()

    def _report(self) -> None:
        if self._download:
            fetched, total = self._download
            self.receiver.fetched(fetched(), total)
        if self._done:
            elapsed = self._now() - self._began
            self.receiver.time_left(elapsed * max(self._total - self._done, 0) / self._done)
