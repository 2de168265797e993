"""`--tasks`: lm-evaluation-harness on a source and its checkpoints, side by side."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.model.arch.harness import Scores, task_names
from mlxq.quality.behaviour import TaskResults
from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.runtime.arguments import check_range
from mlxq.runtime.children import ChildFailed, run_child
from mlxq.source.opening import OpenedSource

_MOST_ITEMS = 1 << 30


def _number(value: Any) -> float | None:
    """The harness writes "N/A" for a standard error that it cannot compute."""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _side_by_side(source: Scores, checkpoint: Scores) -> TaskResults:
    results: TaskResults = {}
    for task, table in source.items():
        for key in table:
            metric, _, selection = key.partition(",")
            if not selection or metric.endswith("_stderr"):
                continue
            scores = {}
            for side, of_side in (("source", table), ("checkpoint", checkpoint[task])):
                scores[side] = _number(of_side[key])
                scores[f"{side}_stderr"] = _number(of_side.get(f"{metric}_stderr,{selection}"))
            results.setdefault(task, {})[metric if selection == "none" else key] = scores
    return results


@dataclass(frozen=True)
class TaskRequest:
    """The values of `--tasks` and `--task-limit`."""

    names: Sequence[str]
    limit: int | None

    @classmethod
    def of(cls, tasks: str | Sequence[str] | None, limit: int | None) -> "TaskRequest | None":
        check_range("--task-limit", limit, 1, _MOST_ITEMS)
        if limit and tasks is None:
            raise OptionError("--task-limit needs --tasks")
        return None if tasks is None else cls(task_names(tasks), limit)

    def check(self, model: OpenedSource) -> None:
        """Refuse a model that mlx-lm's adapter cannot run."""
        if not model.task.distills or not model.task.origin.mlx_lm:
            raise OptionError(
                f"--tasks needs a model that mlx-lm runs, which {model.folder} is not"
            )

    def scores(
        self, source: OpenedSource, checkpoints: Sequence[Path], progress: Progress
    ) -> list[TaskResults]:
        """Score the source, with any adapter, and each checkpoint.

        Raises:
            SourceError: A task is unknown, its data is unavailable, or mlx-lm cannot run a model.
        """
        progress.stage("Running the tasks", 1)
        request = {
            "source": source.folder.address,
            "adapter": source.adapter and source.adapter.folder.address,
            "checkpoints": [*map(str, checkpoints)],
            "tasks": self.names,
            "limit": self.limit,
            "trusted": source.trust_remote_code,
        }
        try:
            answer = run_child("mlxq.evaluation.task_child", json.dumps(request).encode())
        except ChildFailed as cause:
            raise SourceError(f"lm-evaluation-harness fails: {cause}") from None
        of_source, *others = json.loads(answer)
        progress.advance()
        return [_side_by_side(of_source, scores) for scores in others]
