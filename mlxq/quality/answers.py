"""What a model says to pictures or sound, and how far another's predictions of that are."""

import math
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.engine.lockstep import run_streamed
from mlxq.engine.model import LazyModel
from mlxq.quality.divergence import token_scores
from mlxq.quality.metrics import Metrics
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated

# A module and a batch of prompts -> the logits of their next tokens, given the ones before.
Steps = Callable[[nn.Module, Any], Generator[mx.array, mx.array, None]]

_WRITTEN_AT_ONCE, _SCORED_AT_ONCE = 16, 4


def greedy_answers(
    model: LazyModel,
    batches: Sequence[Any],
    steps: Steps,
    stops: Collection[int],
    most: int,
    progress: Progress,
) -> list[list[int]]:
    """For each prompt, without its stop token. Each token takes one pass over the weights."""

    def write(module: nn.Module, batch: Any) -> list[list[int]]:
        logits, steps_left = next(stream := steps(module, batch)), most
        answers: list[list[int]] = [[] for _ in logits]
        running = set(range(len(logits)))
        while running and (steps_left := steps_left - 1) >= 0:
            tokens = (chosen := logits.argmax(-1)).tolist()
            for row in (running := {row for row in running if tokens[row] not in stops}):
                answers[row].append(tokens[row])
            progress.advance()
            if running and steps_left:
                logits = stream.send(chosen[:, None])
        progress.advance(max(steps_left, 0))
        return answers

    progress.stage("Taking its answers", len(batches) * most)
    first_step = replace(model, forward=lambda module, batch: next(steps(module, batch)))
    writing, written = replace(model, forward=write), []
    for start in range(0, len(batches), _WRITTEN_AT_ONCE):
        group = batches[start : start + _WRITTEN_AT_ONCE]
        written += run_streamed(writing, group, first_step.schedule(group))
    return [answer for answers in written for answer in answers]


def _summary(scores: list[np.ndarray]) -> Metrics:
    kl, same = np.concatenate(scores, 1).astype(np.float64)
    means, count = np.array([each[0].mean() for each in scores], np.float64), len(scores)
    return {
        "kl": float(means.mean()),
        "kl_stderr": float(means.std(ddof=1) / math.sqrt(count)) if count > 1 else None,
        "kl_p99": float(np.percentile(kl, 99)),
        "top1": float(same.mean()),
    } | {"windows": count, "length": round(len(kl) / count)}


def answer_divergences(
    source: LazyModel, checkpoints: Sequence[LazyModel], batches: Sequence[Any], progress: Progress
) -> list[Metrics]:
    """Each batch gives the logits of one answer. Every answer counts alike, however long."""
    scores: list[list[np.ndarray]] = [[] for _ in checkpoints]
    progress.stage("Comparing answers", len(batches) * (1 + len(checkpoints)))

    def logits(model: LazyModel, group: Sequence[Any]) -> list[mx.array]:
        outputs = evaluated([output[0] for output in run_streamed(model, group)])
        progress.advance(len(group))
        return outputs

    for start in range(0, len(batches), _SCORED_AT_ONCE):
        expected = logits(source, group := batches[start : start + _SCORED_AT_ONCE])
        for checkpoint, results in zip(checkpoints, scores, strict=True):
            for wanted, found in zip(expected, logits(checkpoint, group), strict=True):
                results.append(token_scores(wanted, found, np.zeros(len(wanted), int))[:2])
    return [_summary(results) for results in scores]
