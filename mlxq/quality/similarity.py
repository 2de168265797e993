"""How far one model's embeddings are from another's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.engine.lockstep import run_streamed
from mlxq.engine.model import LazyModel
from mlxq.runtime.progress import Progress
from mlxq.runtime.streams import as_batches

_TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class Similarity:
    cosine: float
    cosine_stderr: float | None
    cosine_min: float
    windows: int
    length: int


def cosines(source: mx.array, other: mx.array) -> mx.array:
    return nn.losses.cosine_similarity_loss(source, other, axis=-1)


def similarities(
    source: LazyModel, checkpoints: Sequence[LazyModel], windows: np.ndarray, progress: Progress
) -> list[Similarity]:
    count, length = windows.shape
    progress.stage("Comparing embeddings", count * (1 + len(checkpoints)))

    def embed(model: LazyModel) -> mx.array:
        outputs = []
        for group in np.array_split(windows, min(count, math.ceil(windows.size / _TOKENS_AT_ONCE))):
            outputs += run_streamed(model, as_batches(group))
            progress.advance(len(group))
        return mx.concatenate(outputs)

    expected, results = embed(source), []
    for checkpoint in checkpoints:
        found = np.array(cosines(expected, embed(checkpoint)), np.float64)
        stderr = float(found.std(ddof=1) / math.sqrt(count)) if count > 1 else None
        results.append(Similarity(float(found.mean()), stderr, float(found.min()), count, length))
    return results
