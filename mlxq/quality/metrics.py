"""The metrics of any task: their names, and how they are shown."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Metrics = dict[str, Any]
# The heading and number format of each metric. An unlisted metric is shown under its key.
_MEASURES = {
    "bpw": ("bits/weight", ".3f"),
    "kl": ("KL", ".4g"),
    "kl_stderr": ("± error", ".2g"),
    "kl_p99": ("KL p99", ".3g"),
    "top1": ("top-1", ".1%"),
    "ppl": ("perplexity", ".2f"),
    "source_ppl": ("source's", ".2f"),
    "text_kl": ("KL on text", ".4g"),
    "image_kl": ("KL on images", ".4g"),
    "tau": ("rank agreement", ".4f"),
    "tau_stderr": ("± error", ".2g"),
    "score_error": ("score error", ".3g"),
    "source_spread": ("source's spread", ".3g"),
    "cosine": ("cosine", ".5f"),
    "cosine_stderr": ("± error", ".2g"),
    "cosine_min": ("least cosine", ".5f"),
}
# In a smoke check, the KL when the source's final states go through the result's head.
HEAD_KL = "head_kl"
WHAT_KL_IS = (
    "KL divergence measures how much a model's predictions differ from its source's: 0 means no "
    "difference, and at 1 the model is badly damaged."
)
# The metrics for which 1 is best.
_SIMILARITIES = {"cosine", "tau"}
# The keys that count scored items other than text windows, and their names in messages.
COUNTS = {"pictures": "images", "clips": "clips", "queries": "queries"}
BY_REPLY = "by_reply"
# The metrics that give a KL for each of several parts, and their headings.
SPLITS = {"by_domain": "KL by domain", "by_position": "KL by position", BY_REPLY: "KL on replies"}


def mean_with_error(key: str, samples: Sequence[float] | np.ndarray) -> Metrics:
    """Return the mean under `key`, and its standard error if there are two samples or more."""
    values = np.asarray(samples, np.float64)
    stderr = None
    if len(values) > 1:
        stderr = float(values.std(ddof=1) / math.sqrt(len(values)))
    return {key: float(values.mean()), f"{key}_stderr": stderr}


def heading(key: str) -> str:
    return _MEASURES.get(key, (key,))[0]


def shown(key: str, value: float | None) -> str:
    return "-" if value is None else format(value, _MEASURES.get(key, (key, ".4g"))[1])


def extent(metrics: Metrics) -> str:
    """Say what the metrics were measured on."""
    counted = [f"{metrics[key]} {word}" for key, word in COUNTS.items() if key in metrics]
    if "tokens" in metrics:
        return " with ".join([f"{metrics['tokens']} tokens", *counted])
    if not counted or "text_kl" in metrics:
        windows = "1 window" if metrics["windows"] == 1 else f"{metrics['windows']} windows"
        counted.insert(0, f"{windows} of {metrics['length']} tokens")
    cache = f", with a KV cache of {metrics['kv_bits']} bits" if "kv_bits" in metrics else ""
    return " and ".join(counted) + cache


def split_text(parts: Mapping[str, float | None]) -> str:
    """Format one of the `SPLITS` on a line. A figure that was not finite is stored as None."""
    return ", ".join(f"{name} {kl:.3g}" for name, kl in parts.items() if kl is not None)


def replies_text(metrics: Metrics) -> str:
    """Format an evaluation's KL on replies, next to stock rounding's if that was measured."""
    ours = split_text(metrics.get(BY_REPLY, {}))
    stock = split_text(metrics.get("stock", {}).get(BY_REPLY, {}))
    return f"{ours} (stock rounding: {stock})" if ours and stock else ours


def inputs_of(metrics: Metrics) -> str:
    return "text with images" if "pictures" in metrics else "text alone"


def check_text(check: Metrics) -> str:
    """Format a smoke check's metrics for the whole result, omitting those of the source."""
    return ", ".join(
        f"{heading(key)} {shown(key, value)}"
        for key, value in check.items()
        if isinstance(value, float) and not key.startswith("source") and key != HEAD_KL
    )


def has_loss(metrics: Metrics | None) -> bool:
    """Whether there are metrics, and the first one is finite."""
    return next(iter((metrics or {}).values()), None) is not None


def main_loss(metrics: Metrics) -> tuple[str, float, float | None]:
    """Return the first metric as a loss: its name, its value and its standard error."""
    key, value = next(iter(metrics.items()))
    if key in _SIMILARITIES:
        return f"1 - {heading(key)} with the source", 1 - value, metrics.get(f"{key}_stderr")
    return f"{heading(key)} from the source", value, metrics.get(f"{key}_stderr")


def loss_text(metrics: Metrics | None) -> str:
    """Write the main loss with its standard error, or a dash if there is none."""
    if not has_loss(metrics):
        return "-"
    assert metrics
    _, loss, error = main_loss(metrics)
    return f"{loss:.3g}" + (f" ± {error:.2g}" if error is not None else "")


def main_metric(metrics: Metrics) -> Metrics:
    """Return the first metric and its standard error."""
    key = next(iter(metrics))
    return {name: metrics[name] for name in (key, f"{key}_stderr") if name in metrics}
