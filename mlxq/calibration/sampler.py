"""Sampling text from a language model, which gives its layers realistic inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.model.arch.causal_lm import CausalLM
from mlxq.model.engine.materialize import Step
from mlxq.quality.divergence import exp
from mlxq.runtime import Progress
from mlxq.runtime.streams import streams

# Each step reads all the weights, which dominates the time of a smaller batch.
_LEAST_BATCH = 32
_BATCH = 64


def _pick(weights: mx.array, share: mx.array) -> tuple[mx.array, mx.array]:
    """Find where each row's cumulative sum reaches `share`: the entry, and the part of it."""
    running = mx.cumsum(weights, -1)
    mark = share * running[:, -1:]
    index = mx.minimum((running <= mark).sum(-1, keepdims=True), weights.shape[-1] - 1)
    weight, end = (mx.take_along_axis(x, index, -1) for x in (weights, running))
    return index, mx.clip(1 - (end - mark) / mx.maximum(weight, 1e-30), 0, 1 - 1e-6)


def draw(logits: mx.array, uniform: mx.array) -> mx.array:
    """Sample a token for each row, using one random number per row instead of one per token."""
    logits = logits.astype(mx.float32)
    weights = exp(logits - logits.max(-1, keepdims=True))
    pages = mx.pad(weights, [(0, 0), (0, -logits.shape[-1] % 256)]).reshape(len(logits), -1, 256)
    page, rest = _pick(pages.sum(-1), uniform[:, None])
    entry, _ = _pick(pages[mx.arange(len(pages)), page[:, 0]], rest)
    return mx.minimum(256 * page + entry, logits.shape[-1] - 1).astype(mx.int32)


def sample_windows(
    causal_lm: CausalLM,
    run: Callable[[list[Step]], list[mx.array]],
    openings: Sequence[list[int]],
    length: int,
    generator: np.random.Generator,
    progress: Progress,
) -> list[list[int]]:
    """Continue each opening to `length` tokens at temperature 1.

    `run` runs several steps together.
    """
    given = np.array([(opening + [-1] * length)[:length] for opening in openings], np.int32)
    uniforms = generator.random(given.shape, np.float32)
    size = min(_BATCH, max(_LEAST_BATCH, -(-len(given) // len(streams()))))
    batches = [slice(start, start + size) for start in range(0, len(given), size)]
    progress.stage("Sampling text", len(batches) * (length - 1))

    def step(rows: slice, cache: Any, position: int) -> mx.array:
        logits = causal_lm(mx.array(given[rows, position - 1, None]), cache)[:, -1]
        return draw(logits, mx.array(uniforms[rows, position]))

    for first in range(0, len(batches), len(streams())):
        running = [
            (rows, causal_lm.make_cache(length)) for rows in batches[first : first + len(streams())]
        ]
        for position in range(1, length):
            drawn = run([partial(step, rows, cache, position) for rows, cache in running])
            for (rows, _), tokens in zip(running, drawn, strict=True):
                column = given[rows, position]
                np.copyto(column, np.array(tokens)[:, 0], where=column < 0)
            progress.advance(len(running))
    return given.tolist()
