"""A model's answers about images or audio, and how closely other models predict those answers."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.quality.divergence import kl_summary, token_scores
from mlxq.quality.metrics import Metrics
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated

# Takes a module and a batch of prompts. Yields next-token logits, and receives the chosen tokens.
Steps = Callable[[nn.Module, Any], Generator[mx.array, mx.array, None]]

_WRITTEN_AT_ONCE = 16
_SCORED_AT_ONCE = 4


def _decode_greedily(
    stream: Generator[mx.array, mx.array, None],
    stops: Collection[int],
    most: int,
    progress: Progress,
) -> list[list[int]]:
    logits = next(stream)
    answers: list[list[int]] = [[] for _ in logits]
    running = set(range(len(logits)))
    for step in range(1, most + 1):
        chosen = logits.argmax(-1)
        tokens = chosen.tolist()
        running = {row for row in running if tokens[row] not in stops}
        for row in running:
            answers[row].append(tokens[row])
        progress.advance()
        if not running:
            progress.advance(most - step)
            break
        if step < most:
            logits = stream.send(chosen[:, None])
    return answers


def greedy_answers(
    model: LazyModel,
    batches: Sequence[Any],
    steps: Steps,
    stops: Collection[int],
    most: int,
    progress: Progress,
) -> list[list[int]]:
    """Return at most `most` tokens for each prompt, without its stop token.

    Each token takes one pass over the weights, which several batches share.
    """

    def decode(module: nn.Module, batch: Any) -> list[list[int]]:
        return _decode_greedily(steps(module, batch), stops, most, progress)

    progress.stage("Taking its answers", len(batches) * most)
    first_step = replace(model, forward=lambda module, batch: next(steps(module, batch)))
    decoder = replace(model, forward=decode)
    answers = []
    for start in range(0, len(batches), _WRITTEN_AT_ONCE):
        group = batches[start : start + _WRITTEN_AT_ONCE]
        for of_batch in run_streamed(decoder, group, first_step.schedule(group)):
            answers += of_batch
    return answers


def answer_divergences(
    source: LazyModel, checkpoints: Sequence[LazyModel], batches: Sequence[Any], progress: Progress
) -> list[Metrics]:
    """Compare each checkpoint with the source on batches that each give one answer's logits."""
    scores: list[list[np.ndarray]] = [[] for _ in checkpoints]
    progress.stage("Comparing answers", len(batches) * (1 + len(checkpoints)))

    def logits(model: LazyModel, group: Sequence[Any]) -> list[mx.array]:
        outputs = evaluated([output[0] for output in run_streamed(model, group)])
        progress.advance(len(group))
        return outputs

    for start in range(0, len(batches), _SCORED_AT_ONCE):
        group = batches[start : start + _SCORED_AT_ONCE]
        source_logits = logits(source, group)
        for checkpoint, results in zip(checkpoints, scores, strict=True):
            for expected, actual in zip(source_logits, logits(checkpoint, group), strict=True):
                results.append(token_scores(expected, actual, np.zeros(len(expected), int)))
    return [kl_summary(results, perplexity=False) for results in scores]
