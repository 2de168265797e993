"""The time that a job has left, from what its stages usually take and what they have taken."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from mlxq.runtime.progress import Progress, Relay

# Until stages have run for about this many seconds, the machine counts as a usual one.
_PRIOR_SECONDS = 1.0


@dataclass(frozen=True)
class StageEstimate:
    """A stage's usual time. With a `total`, a stage that states another takes in proportion."""

    name: str
    seconds: float
    total: float | None = None


class TimeEstimator(Relay):
    def __init__(self, receiver: Progress, now: Callable[[], float] = monotonic) -> None:
        super().__init__(receiver)
        self._now, self._ahead = now, list[StageEstimate]()
        self._taken = self._usual = _PRIOR_SECONDS
        self._began, self._seconds, self._done, self._total = now(), 0.0, 0.0, 0.0

    def expect(self, stages: Sequence[StageEstimate]) -> None:
        """In their order. Any may be left out, and others may come between them."""
        self._ahead = [*stages]

    def _so_far(self) -> tuple[float, float]:
        """The seconds of the current stage, and how many the same work usually takes."""
        share = min(1, self._done / self._total) if self._total else 0
        return (self._now() - self._began, share * self._seconds) if self._seconds else (0, 0)

    def stage(self, name: str, total: float) -> None:
        taken, usual = self._so_far()
        self._taken, self._usual = self._taken + taken, self._usual + usual
        self._began, self._seconds, self._done, self._total = self._now(), 0, 0, total
        if name in (names := [stage.name for stage in self._ahead]):
            own, *self._ahead = self._ahead[names.index(name) :]
            self._seconds = own.seconds * (total / own.total if own.total else 1)
        super().stage(name, total)
        self._tell()

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        super().advance(amount)
        self._tell()

    def _tell(self) -> None:
        taken, usual = self._so_far()
        pace = (self._taken + taken) / (self._usual + usual)
        # The current stage soon shows a pace of its own.
        doubt = 0.05 * self._seconds
        rest = (self._seconds - usual) * (taken + doubt * pace) / (usual + doubt) if doubt else 0
        if self._ahead or self._seconds:
            self.receiver.time_left(rest + pace * sum(stage.seconds for stage in self._ahead))
