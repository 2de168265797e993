"""The time that a job has left, from what its stages usually take and what they have taken."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from mlxq.runtime.progress import Progress, Relay

# Until stages have run for about this many seconds, the machine counts as a usual one.
_PRIOR_SECONDS = 1.0


@dataclass(frozen=True)
class StageEstimate:
    """A stage's seconds on a reference machine, for `total` units of work if that is given."""

    name: str
    seconds: float
    total: float | None = None


class TimeEstimator(Relay):
    """A relay that adds the time left, by this machine's pace against the estimates."""

    def __init__(self, receiver: Progress, now: Callable[[], float] = monotonic) -> None:
        super().__init__(receiver)
        self._download: tuple[Callable[[], int], int] | None = None
        self._now = now
        self._ahead = list[StageEstimate]()
        self._taken = self._expected = _PRIOR_SECONDS
        self._began = now()
        self._stage_seconds = 0.0
        self._done = 0.0
        self._total = 0.0

    def expect(self, stages: Sequence[StageEstimate]) -> None:
        """Set the stages to come, in order. Any may be left out, and others come between."""
        self._ahead = [*stages]

    def watch_download(self, fetched: Callable[[], int], total: int) -> None:
        """Report a streamed source's bytes with each estimate."""
        self._download = fetched, total

    def _so_far(self) -> tuple[float, float]:
        """Return the seconds that the current stage has taken, and those expected for its work."""
        share = min(1, self._done / self._total) if self._total else 0
        return (
            (self._now() - self._began, share * self._stage_seconds)
            if self._stage_seconds
            else (0, 0)
        )

    def stage(self, name: str, total: float) -> None:
        taken, expected = self._so_far()
        self._taken, self._expected = self._taken + taken, self._expected + expected
        self._began = self._now()
        self._stage_seconds = 0
        self._done = 0
        self._total = total
        names = [stage.name for stage in self._ahead]
        if name in names:
            estimate, *self._ahead = self._ahead[names.index(name) :]
            self._stage_seconds = estimate.seconds * (
                total / estimate.total if estimate.total else 1
            )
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
        taken, expected = self._so_far()
        pace = (self._taken + taken) / (self._expected + expected)
        # The current stage soon shows a pace of its own.
        doubt = 0.05 * self._stage_seconds
        rest = 0.0
        if doubt:
            rest = (self._stage_seconds - expected) * (taken + doubt * pace) / (expected + doubt)
        if self._ahead or self._stage_seconds:
            self.receiver.time_left(rest + pace * sum(stage.seconds for stage in self._ahead))
