"""A KL split by the kind of text and by position, which shows damage to one skill."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlxq.engine.model import LazyModel
from mlxq.quality.divergence import summary, window_scores
from mlxq.quality.metrics import Metrics
from mlxq.runtime import Progress

_PARTS_OF_A_WINDOW = 4


@dataclass(frozen=True)
class Domains:
    """`labels` names the domain of each token of each window.

    One that the windows hardly meet has a short window in `extra`, which counts for it alone.
    """

    names: Sequence[str]
    labels: np.ndarray
    extra: Mapping[str, np.ndarray]


def _by_position(kl: np.ndarray) -> dict[str, float]:
    parts = np.array_split(np.arange(kl.shape[1]), min(_PARTS_OF_A_WINDOW, kl.shape[1]))
    return {f"{part[0] + 1}-{part[-1] + 1}": float(kl[:, part].mean()) for part in parts}


def _by_domain(kl: np.ndarray, extra: Sequence[np.ndarray], domains: Domains) -> dict[str, float]:
    found = {name: kl[domains.labels == name] for name in domains.names}
    found |= {name: scores[0] for name, scores in zip(domains.extra, extra, strict=True)}
    return {name: float(own.mean(dtype=np.float64)) for name, own in found.items() if own.size}


def split_divergences(
    source: LazyModel,
    checkpoints: Sequence[LazyModel],
    windows: np.ndarray,
    domains: Domains | None,
    progress: Progress,
) -> list[Metrics]:
    every, results = [*windows, *(domains.extra.values() if domains else ())], []
    for scores in window_scores(source, checkpoints, every, progress):
        own, extra = np.stack(scores[: len(windows)]), scores[len(windows) :]
        kl = own[:, 0].astype(np.float64)
        by_domain = {"by_domain": _by_domain(kl, extra, domains)} if domains else {}
        results.append(summary(own) | by_domain | {"by_position": _by_position(kl)})
    return results
