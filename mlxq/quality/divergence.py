"""The KL divergence between two models' predictions, and related metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import mlx.core as mx
import numpy as np

from mlxq.model.engine.lockstep import in_units, run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.quality.metrics import Metrics, mean_with_error
from mlxq.runtime import Progress, SourceError
from mlxq.runtime.streams import as_batches, chunk_elements, evaluated, parallel_map, stream_count

# A result with a higher KL than this is unusable.
DAMAGED_KL = 1.0
# Windows are batched together until their logits would exceed this many values.
_LOGITS_AT_ONCE = 1 << 27


def spread_windows(tokens: Sequence[int], count: int, length: int) -> np.ndarray:
    """Cut [count, length] windows that are spread evenly over the tokens."""
    starts = np.linspace(0, len(tokens) - length, count).astype(int)
    return np.array([tokens[start : start + length] for start in starts], np.int32)


@mx.compile
def exp(x: mx.array) -> mx.array:
    """Return eˣ for x <= 0, accurate to five digits.

    On a CPU it is ten times faster than mx.exp.
    """
    y = x * (-1 / 64)
    power = 1 / (1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720))))))
    for _ in range(6):
        power = power * power
    return power


def softmax(rows: mx.array) -> mx.array:
    powers = exp(rows - rows.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _long_sum(x: mx.array) -> mx.array:
    """Sum in two steps.

    A float32 sum over a whole vocabulary has more error than an 8-bit model.
    """
    padded = mx.pad(x, [(0, 0), (0, -x.shape[-1] % 256)])
    return padded.reshape(len(x), -1, 256).sum(-1).sum(-1, keepdims=True)


@dataclass(frozen=True)
class Predictions:
    """Probabilities and their logarithms, each [positions, vocabulary]."""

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


def map_positions(work: Callable[..., mx.array], *outputs: mx.array) -> mx.array:
    """Apply `work` to a few float32 rows at a time, to avoid copying whole outputs."""
    rows = [output.reshape(-1, output.shape[-1]) for output in outputs]
    step = max(1, chunk_elements() // rows[0].shape[-1])
    parts = [
        evaluated(work(*(x[start : start + step].astype(mx.float32) for x in rows)))
        for start in range(0, len(rows[0]), step)
    ]
    return evaluated(mx.concatenate(parts).reshape(*outputs[0].shape[:-1], -1))


def position_kl(source: mx.array, other: mx.array) -> mx.array:
    """Return the KL from the source's logits to the other's at each position, as a vector."""

    def kl(expected: mx.array, actual: mx.array) -> mx.array:
        return Predictions.of(expected).kl_to(Predictions.of(actual))

    return map_positions(kl, source, other).flatten()


def mean_kl(source: Sequence[mx.array], other: Sequence[mx.array]) -> float:
    """Return the KL from the source's logits to the other's, over all positions of all batches."""
    batches = [position_kl(*pair) for pair in zip(source, other, strict=True)]
    return float(mx.concatenate(batches).mean())


def kl_fisher_probe(rows: mx.array, signs: mx.array) -> mx.array:
    """Mix random signs so that their covariance is the KL's Fisher matrix, diag(p) - p pᵀ."""
    probs = softmax(rows)
    scaled = mx.sqrt(probs) * signs
    return scaled - probs * scaled.sum(-1, keepdims=True)


def token_scores(source: mx.array, other: mx.array, window: np.ndarray) -> np.ndarray:
    """Return [4, positions]: the KL, top-1 agreement, and each model's loss on the next token."""
    if source.shape != other.shape:
        raise SourceError(
            f"the vocabularies differ ({source.shape[-1]} and {other.shape[-1]} tokens), so the "
            "checkpoint was not made from this source"
        )
    following = np.roll(window, -1)[:, None]
    step = max(1, chunk_elements() // source.shape[-1])

    def score(start: int) -> np.ndarray:
        rows = slice(start, start + step)
        expected = Predictions.of(source[rows].astype(mx.float32))
        actual = Predictions.of(other[rows].astype(mx.float32))
        same = expected.log_probs.argmax(-1) == actual.log_probs.argmax(-1)
        targets = mx.array(following[rows])
        source_loss = -mx.take_along_axis(expected.log_probs, targets, -1)[:, 0]
        loss = -mx.take_along_axis(actual.log_probs, targets, -1)[:, 0]
        return np.array(mx.stack([expected.kl_to(actual), same, source_loss, loss]))

    return np.concatenate(list(parallel_map(score, range(0, len(window), step))), axis=1)


def kl_summary(scores: Sequence[np.ndarray], perplexity: bool = True) -> Metrics:
    """Summarise the `token_scores` of some windows. Each window has equal weight in the KL."""
    windows = [window.astype(np.float64) for window in scores]
    kl, same, _, _ = np.concatenate(windows, axis=1)
    with np.errstate(over="ignore", invalid="ignore"):
        metrics = mean_with_error("kl", [window[0].mean() for window in windows])
        metrics["kl_p99"] = float(np.percentile(kl, 99))
        metrics["top1"] = float(same.mean())
        if perplexity:
            # A window's last position has no next token.
            _, _, source_loss, loss = np.concatenate([x[:, :-1] for x in windows], axis=1)
            metrics["ppl"] = float(np.exp(loss.mean()))
            metrics["source_ppl"] = float(np.exp(source_loss.mean()))
    return metrics | {"windows": len(windows), "length": round(len(kl) / len(windows))}


def positions_at_once(model: LazyModel) -> int:
    """Return the number of positions whose logits may be in memory together."""
    vocabulary = max(model.weight(path).shape[-2] for path in model.layers)
    return _LOGITS_AT_ONCE // vocabulary


def window_scores(
    source: LazyModel,
    checkpoints: Sequence[LazyModel],
    windows: Sequence[np.ndarray],
    progress: Progress,
) -> list[list[np.ndarray]]:
    """Return for each checkpoint the `token_scores` of each window.

    Neither weights nor logits are kept in memory. A few windows at a time go through every model.
    """
    fitting = max(min(2, stream_count()), positions_at_once(source) // len(windows[0]))
    scores: list[list[np.ndarray]] = [[] for _ in checkpoints]
    progress.stage("Comparing predictions", sum(map(len, windows)) * (1 + len(checkpoints)))

    def logits(model: LazyModel, group: Sequence[np.ndarray]) -> list[mx.array]:
        batches = [batch for _, same in groupby(group, len) for batch in as_batches([*same])]
        outputs = run_streamed(model, batches, advance=in_units(progress, sum(map(len, group))))
        return evaluated([window for output in outputs for window in output])

    # Shorter windows at the end join the last group.
    whole = sum(len(window) == len(windows[0]) for window in windows)
    group_size = (fitting - fitting % stream_count()) or fitting
    for start, stop in pairwise([*range(0, whole, group_size), len(windows)]):
        group = windows[start:stop]
        expected = logits(source, group)
        for checkpoint, results in zip(checkpoints, scores, strict=True):
            results += map(token_scores, expected, logits(checkpoint, group), group)
        del expected
    return scores


def divergences(
    source: LazyModel, checkpoints: Sequence[LazyModel], windows: np.ndarray, progress: Progress
) -> list[Metrics]:
    scores = window_scores(source, checkpoints, list(windows), progress)
    return [kl_summary(of_checkpoint) for of_checkpoint in scores]
