"""Splitting the KL by kind of text and by position, to reveal damage to a single skill."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlxq.model.engine.model import LazyModel
from mlxq.quality.divergence import kl_summary, window_scores
from mlxq.quality.metrics import Metrics
from mlxq.runtime import Progress

_PARTS_OF_A_WINDOW = 4


@dataclass(frozen=True)
class Domains:
    """The kinds of text in a set of windows.

    Attributes:
        labels: [windows, length]: the name of each token's domain.
        extra: A short window for each domain that the main windows barely cover. It only counts
            towards that domain.
    """

    names: Sequence[str]
    labels: np.ndarray
    extra: Mapping[str, np.ndarray]


def _by_position(kl: np.ndarray) -> dict[str, float]:
    parts = np.array_split(np.arange(kl.shape[1]), min(_PARTS_OF_A_WINDOW, kl.shape[1]))
    return {f"{part[0] + 1}-{part[-1] + 1}": float(kl[:, part].mean()) for part in parts}


def _by_domain(kl: np.ndarray, extra: Sequence[np.ndarray], domains: Domains) -> dict[str, float]:
    parts = {name: kl[domains.labels == name] for name in domains.names}
    parts |= {name: scores[0] for name, scores in zip(domains.extra, extra, strict=True)}
    return {name: float(part.mean(dtype=np.float64)) for name, part in parts.items() if part.size}


def split_divergences(
    source: LazyModel,
    checkpoints: Sequence[LazyModel],
    windows: np.ndarray,
    domains: Domains | None,
    progress: Progress,
) -> list[Metrics]:
    """Return each checkpoint's `kl_summary`, with its KL by domain and by position."""
    count = len(windows)
    extra_windows = domains.extra.values() if domains else ()
    results = []
    for scores in window_scores(source, checkpoints, [*windows, *extra_windows], progress):
        metrics = kl_summary(scores[:count])
        kl = np.array([window[0] for window in scores[:count]], np.float64)
        if domains:
            metrics["by_domain"] = _by_domain(kl, scores[count:], domains)
        metrics["by_position"] = _by_position(kl)
        results.append(metrics)
    return results
