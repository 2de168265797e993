"""How far one model's predictions are from another's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import mlx.core as mx
import numpy as np

from mlxq.engine.lockstep import run_streamed
from mlxq.engine.model import LazyModel
from mlxq.quality.metrics import Metrics
from mlxq.runtime import Progress, SourceError
from mlxq.runtime.streams import as_batches, chunk_elements, evaluated, parallel_map, stream_count

# A result that is further than this from its source is of no use.
DAMAGED_KL = 1.0
# Windows go through a model together until their logits would pass this many values.
_LOGITS_AT_ONCE = 1 << 27


def spread_windows(tokens: Sequence[int], count: int, length: int) -> np.ndarray:
    starts = np.linspace(0, len(tokens) - length, count).astype(int)
    return np.array([tokens[start : start + length] for start in starts], np.int32)


@mx.compile
def exp(x: mx.array) -> mx.array:
    """For x <= 0, to five digits, in a tenth of the time that mx.exp takes on a CPU."""
    y = x * (-1 / 64)
    power = 1 / (1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720))))))
    for _ in range(6):
        power = power * power
    return power


def softmax(rows: mx.array) -> mx.array:
    powers = exp(rows - rows.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _long_sum(x: mx.array) -> mx.array:
    """In two steps: one float32 sum over a vocabulary loses more than an 8-bit model does."""
    padded = mx.pad(x, [(0, 0), (0, -x.shape[-1] % 256)])
    return padded.reshape(len(x), -1, 256).sum(-1).sum(-1, keepdims=True)


@dataclass(frozen=True)
class Predictions:
    """A run of positions' probabilities, and their logarithms."""

    probs: mx.array
    log_probs: mx.array

    @classmethod
    def of(cls, logits: mx.array) -> "Predictions":
        shifted = logits - logits.max(-1, keepdims=True)
        powers = exp(shifted)
        total = _long_sum(powers)
        return cls(powers / total, shifted - mx.log(total))

    def kl_to(self, other: "Predictions") -> mx.array:
        gaps = mx.where(self.probs > 0, self.log_probs - other.log_probs, 0.0)
        return _long_sum(self.probs * gaps)[:, 0]


def by_positions(work: Callable[..., mx.array], *outputs: mx.array) -> mx.array:
    """`work` on a few rows of each output at a time, which spares copies of all the logits."""
    rows = [output.reshape(-1, output.shape[-1]) for output in outputs]
    step = max(1, chunk_elements() // rows[0].shape[-1])
    parts = [
        evaluated(work(*(x[start : start + step].astype(mx.float32) for x in rows)))
        for start in range(0, len(rows[0]), step)
    ]
    return evaluated(mx.concatenate(parts).reshape(*outputs[0].shape[:-1], -1))


def kl_fisher_probe(rows: mx.array, signs: mx.array) -> mx.array:
    """As `Task.fisher_probe`: the KL's curvature is diag(p) - p pᵀ."""
    probs = softmax(rows)
    pushes = mx.sqrt(probs) * signs
    return pushes - probs * pushes.sum(-1, keepdims=True)


def token_scores(source: mx.array, other: mx.array, window: np.ndarray) -> np.ndarray:
    """[4, positions]: KL, top-1 agreement, and each model's loss on the next token."""
    if source.shape != other.shape:
        raise SourceError(
            f"the vocabularies differ ({source.shape[-1]} and {other.shape[-1]} tokens), so the "
            "checkpoint was not made from this source"
        )
    following = np.roll(window, -1)[:, None]
    step = max(1, chunk_elements() // source.shape[-1])

    def score(start: int) -> np.ndarray:
        rows = slice(start, start + step)
        pair = [Predictions.of(logits[rows].astype(mx.float32)) for logits in (source, other)]
        same = pair[0].log_probs.argmax(-1) == pair[1].log_probs.argmax(-1)
        losses = [-mx.take_along_axis(p.log_probs, mx.array(following[rows]), -1) for p in pair]
        return np.array(mx.stack([pair[0].kl_to(pair[1]), same, *(x[:, 0] for x in losses)]))

    return np.concatenate(list(parallel_map(score, range(0, len(window), step))), axis=1)


def summary(scores: np.ndarray) -> Metrics:
    kl, same, source_loss, loss = scores.astype(np.float64).transpose(1, 0, 2)
    count, length = kl.shape
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            "kl": float(kl.mean()),
            "kl_stderr": float(kl.mean(1).std(ddof=1) / math.sqrt(count)) if count > 1 else None,
            "kl_p99": float(np.percentile(kl, 99)),
            "top1": float(same.mean()),
            "ppl": float(np.exp(loss[:, :-1].mean())),
            "source_ppl": float(np.exp(source_loss[:, :-1].mean())),
        } | {"windows": count, "length": length}


def window_scores(
    source: LazyModel,
    checkpoints: Sequence[LazyModel],
    windows: Sequence[np.ndarray],
    progress: Progress,
) -> list[list[np.ndarray]]:
    """For each checkpoint, the `token_scores` of each window.

    Neither weights nor logits are kept: a few windows at a time go through every model.
    """
    vocabulary = max(source.weight(path).shape[-2] for path in source.layers)
    fitting = max(min(2, stream_count()), _LOGITS_AT_ONCE // (vocabulary * len(windows[0])))
    scores: list[list[np.ndarray]] = [[] for _ in checkpoints]
    progress.stage("Comparing predictions", sum(map(len, windows)) * (1 + len(checkpoints)))

    def logits(model: LazyModel, group: Sequence[np.ndarray]) -> list[mx.array]:
        batches = [batch for _, same in groupby(group, len) for batch in as_batches([*same])]
        outputs = run_streamed(model, batches)
        progress.advance(sum(map(len, group)))
        return evaluated([window for output in outputs for window in output])

    # Shorter windows at the end join the last group.
    whole = sum(len(window) == len(windows[0]) for window in windows)
    starts = range(0, whole, fitting - fitting % stream_count() or fitting)
    for start, stop in pairwise([*starts, len(windows)]):
        expected = logits(source, group := windows[start:stop])
        for checkpoint, results in zip(checkpoints, scores, strict=True):
            results += map(token_scores, expected, logits(checkpoint, group), group)
        del expected
    return scores


def divergences(
    source: LazyModel, checkpoints: Sequence[LazyModel], windows: np.ndarray, progress: Progress
) -> list[Metrics]:
    return [summary(np.stack(x)) for x in window_scores(source, checkpoints, [*windows], progress)]
