"""What learning did for each part of a model, as notes for the report."""

from collections import defaultdict
from statistics import median

from mlxq.runtime import Progress, some_of


class Outcomes:
    """Gathers the outcome of each block, and of the head."""

    def __init__(self) -> None:
        self._losses_left: list[float] = []
        self._by_reason: dict[str, list[str]] = defaultdict(list)
        self._unweighted: list[str] = []

    def learned(self, path: str, loss_left: float, is_weighted: bool = True) -> None:
        self._losses_left.append(loss_left)
        if not is_weighted:
            self._unweighted.append(path)

    def not_learned(self, path: str, reason: str) -> None:
        self._by_reason[reason].append(path)

    def tell(self, progress: Progress) -> None:
        parts = len(self._losses_left) + sum(map(len, self._by_reason.values()))
        if not parts:
            progress.note("There is no block to learn, so the result is gptq's.")
        if self._losses_left:
            progress.note(
                f"Learning lowered the held-out loss in {len(self._losses_left)} of {parts} parts, "
                f"by {1 - median(self._losses_left):.0%} at the median."
            )
        for reason, paths in self._by_reason.items():
            progress.note(f"{some_of(paths)}: gptq's result is kept, since {reason}.")
        if self._unweighted:
            progress.note(
                f"{some_of(self._unweighted)}: learned by the plain error of the output, since "
                "MLX has no gradient for a later part."
            )
