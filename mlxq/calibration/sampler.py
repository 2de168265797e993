"""Sampling text from a language model, which gives its layers realistic inputs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxq.model.arch.causal_lm import CausalLM
from mlxq.model.arch.kv_cache import cache_bytes
from mlxq.model.engine.materialize import Step
from mlxq.quality.divergence import exp
from mlxq.runtime import Progress
from mlxq.runtime.memory import total_memory
from mlxq.runtime.streams import even_runs, streams

# Each step reads all the weights, which dominates the time of a smaller batch.
_LEAST_BATCH = 8
# The caches get a fixed share of the memory, so that the text does not depend on other programs.
_SHARE_OF_MEMORY = 8
# Drawing a token holds the logits, their exponentials and a padded copy of those.
_LOGIT_COPIES = 3
_OPEN = -1


class Script(NamedTuple):
    """The tokens that a window starts with, and those that follow each of the model's replies."""

    opening: list[int]
    turns: Sequence[list[int]] = ()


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


def _put(window: np.ndarray, position: int, tokens: list[int]) -> None:
    tokens = tokens[: len(window) - position]
    window[position : position + len(tokens)] = tokens


@dataclass(frozen=True)
class Sampler:
    """Continues scripts at temperature 1.

    Attributes:
        run: Runs several steps together.
        stops: The tokens that end a reply.
    """

    causal_lm: CausalLM
    run: Callable[[list[Step]], list[mx.array]]
    stops: Collection[int]

    def _window_bytes(self, length: int) -> int:
        """Return the memory that one window takes. A cache allocates it in the first step."""
        cache = self.causal_lm.make_cache(length)
        [logits] = self.run([lambda: self.causal_lm(mx.zeros((1, 1), mx.int32), cache)])
        return cache_bytes(cache) + _LOGIT_COPIES * mx.float32.size * logits.size

    def _fill(
        self, scripts: Sequence[Script], uniforms: np.ndarray, progress: Progress
    ) -> np.ndarray:
        """Sample windows side by side, in one batch for each stream."""
        count, length = uniforms.shape
        windows = np.full(uniforms.shape, _OPEN, np.int32)
        for window, script in zip(windows, scripts, strict=True):
            _put(window, 0, script.opening)
        turns = [iter(script.turns) for script in scripts]
        batches = even_runs(count, max(1, min(len(streams()), count // _LEAST_BATCH)))
        caches = [self.causal_lm.make_cache(length) for _ in batches]

        def step(position: int, rows: slice, cache: Any) -> mx.array:
            logits = self.causal_lm(mx.array(windows[rows, position - 1, None]), cache)[:, -1]
            return draw(logits, mx.array(uniforms[rows, position]))

        for position in range(1, length):
            pairs = zip(batches, caches, strict=True)
            drawn = np.concatenate(self.run([partial(step, position, *x) for x in pairs]))[:, 0]
            is_open = windows[:, position] == _OPEN
            windows[is_open, position] = drawn[is_open]
            for row in np.flatnonzero(is_open & np.isin(drawn, list(self.stops))):
                _put(windows[row], position, next(turns[row], []))
            progress.advance(count)
        return windows

    def sample(
        self,
        scripts: Sequence[Script],
        length: int,
        generator: np.random.Generator,
        progress: Progress,
    ) -> list[list[int]]:
        """Return a window for each script. The progress advances by one for each token."""
        uniforms = generator.random((len(scripts), length), np.float32)
        at_once = max(1, total_memory() // _SHARE_OF_MEMORY // self._window_bytes(length))
        parts = even_runs(len(scripts), -(-len(scripts) // at_once))
        progress.advance(len(scripts))
        filled = [self._fill(scripts[part], uniforms[part], progress) for part in parts]
        return np.concatenate(filled).tolist()
