"""The results of probes and of lm-evaluation-harness's tasks, and how they are shown."""

from collections.abc import Iterator, Mapping
from typing import Any

PROBES_KEY = "probes"
TASKS_KEY = "tasks"
NOT_APPLICABLE = "not_applicable"
# In a smoke check: whether the result, and its source, get one tool call right.
CALLS_TOOL = "calls_tool"
SOURCE_CALLS_TOOL = "source_calls_tool"
# For each probe: its `count`, `source`, `checkpoint`, `interval` and `loss`, or the reason why it
# is `not_applicable`.
ProbeResults = dict[str, dict[str, Any]]
# For each task and metric: `source`, `checkpoint`, and the `_stderr` of each.
TaskResults = dict[str, dict[str, dict[str, float | None]]]

_WHAT_PROBES_ASK = {
    "stop": "ends its turn",
    "tool_call": "calls the right tool",
    "first_call": "calls the right tool in its first turn",
    "reasoning": "ends its thinking with the answer",
    "copy": "copies exactly",
    "retrieval": "finds a fact in a long prompt",
}


def what_it_asks(probe: str) -> str:
    return _WHAT_PROBES_ASK.get(probe, probe)


def right_text(result: Mapping[str, Any], side: str) -> str:
    """Say how many items the `source` or the `checkpoint` gets right."""
    text = f"{round(result[side] * result['count'])} of {result['count']}"
    return f"{text}, a loss" if side == "checkpoint" and result["loss"] else text


def interval_text(result: Mapping[str, Any]) -> str:
    low, high = result["interval"]
    return f"{low:+.0%} to {high:+.0%}"


def probes_text(results: ProbeResults) -> str:
    """Summarise a checkpoint's probes in one line."""
    parts = [
        f"{name} {right_text(result, 'checkpoint')} (source {right_text(result, 'source')})"
        for name, result in results.items()
        if NOT_APPLICABLE not in result
    ]
    if others := [name for name, result in results.items() if NOT_APPLICABLE in result]:
        parts.append(f"not applicable: {', '.join(others)}")
    return "; ".join(parts)


def tool_call_verdict(check: Mapping[str, Any]) -> str:
    """Describe the outcome of a smoke check's tool call. Return "" if it had none."""
    if CALLS_TOOL not in check:
        return ""
    if check[CALLS_TOOL]:
        return "right"
    if SOURCE_CALLS_TOOL not in check:
        return "wrong (the source was not tested)"
    return "wrong, unlike the source's" if check[SOURCE_CALLS_TOOL] else "wrong, like the source's"


def score_text(scores: Mapping[str, float | None], side: str) -> str:
    value = scores[side]
    error = scores[f"{side}_stderr"]
    if value is None:
        return "-"
    return f"{value:.4g}" if error is None else f"{value:.4g} ± {error:.2g}"


def task_scores(results: TaskResults) -> Iterator[tuple[str, str, dict[str, float | None]]]:
    """Yield each task and metric with its scores."""
    for task, metrics in results.items():
        for metric, scores in metrics.items():
            yield task, metric, scores
