"""The memory that a language model needs in addition to its weights, at any context length."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

# The stock libraries read a prompt in steps of this many tokens.
PREFILL_STEP = 2048


@dataclass(frozen=True)
class LayerCache:
    """The size of one layer's KV cache or recurrent state.

    Attributes:
        token_bytes: The growth per token. A recurrent state does not grow.
        window: The most tokens that it keeps, for sliding-window attention.
        step: It grows by this many tokens at a time.
    """

    fixed_bytes: int
    token_bytes: float
    window: int | None = None
    step: int = 1

    def tokens(self, context: int, prefill_step: int) -> int:
        """Return the largest number of tokens that it holds while reaching this context length."""
        if not self.token_bytes:
            return 0
        return min(context, self.window + prefill_step) if self.window else context

    def nbytes(self, context: int, prefill_step: int) -> int:
        capacity = math.ceil(self.tokens(context, prefill_step) / self.step) * self.step
        return self.fixed_bytes + math.ceil(capacity * self.token_bytes)


@dataclass(frozen=True)
class MemoryNeed:
    """Bytes for the cache and for reading the prompt. A CPU needs `cpu_extra` more than Metal."""

    cache: int
    scratch: int
    cpu_extra: int

    @property
    def total(self) -> int:
        return self.cache + self.scratch


@dataclass(frozen=True)
class MemoryFootprint:
    """A model's caches, and the peak of one step through a prompt.

    Attributes:
        prefill_peak: Takes the number of tokens in the step, the number of keys that they attend
            to, and whether Metal's fused attention can be used. It cannot be used with a quantized
            cache.
        unquantized: For quantized caches, the footprint of the prompt's first step. The stock
            libraries quantize the caches only after that step.
    """

    caches: Sequence[LayerCache]
    prefill_peak: Callable[[int, int, bool], int]
    unquantized: "MemoryFootprint | None" = None

    def with_draft_head(self) -> "MemoryFootprint":
        """Add one more layer, with a cache like the largest of the others."""
        largest = sorted(self.caches, key=lambda cache: (cache.token_bytes, not cache.window))[-1:]
        return replace(self, caches=[*self.caches, *largest])

    def _of_last_step(self, context: int, step: int) -> MemoryNeed:
        cache_sizes = [cache.nbytes(context, step) for cache in self.caches]
        keys = max([step, *(cache.tokens(context, step) for cache in self.caches)])
        on_metal = self.prefill_peak(step, keys, True)
        on_cpu = self.prefill_peak(step, keys, False)
        # A layer's cache is copied when it grows.
        scratch = on_metal + max(cache_sizes, default=0)
        return MemoryNeed(sum(cache_sizes), scratch, on_cpu - on_metal)

    def at(self, context: int, prefill_step: int = PREFILL_STEP) -> MemoryNeed:
        """Return the memory needed at a context length, with the given prefill step."""
        step = min(context, prefill_step)
        if self.unquantized is None:
            return self._of_last_step(context, step)
        first = self.unquantized.at(step, step)
        last = self._of_last_step(context, max(1, min(step, context - step)))
        # While the first step's cache is being quantized, both versions are in memory.
        at_first = first.total + sum(cache.nbytes(step, step) for cache in self.caches)
        total = max(at_first, last.total)
        on_cpu = max(at_first + first.cpu_extra, last.total + last.cpu_extra)
        return MemoryNeed(last.cache, total - last.cache, on_cpu - total)
