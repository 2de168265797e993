"""The memory that a language model takes beside its weights, at any length of context."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

# The stock libraries read a prompt in steps of this many tokens.
PREFILL_STEP = 2048


@dataclass(frozen=True)
class LayerCache:
    """The size of one layer's KV cache or recurrent state.

    Attributes:
        token_bytes: What it grows by for each token. A recurrent state does not grow.
        window: The most tokens that it keeps, for sliding-window attention.
        step: It grows by this many tokens at a time.
        quantizes: The stock library can keep it in fewer bits.
    """

    fixed_bytes: int
    token_bytes: float
    window: int | None = None
    step: int = 1
    quantizes: bool = False

    def tokens(self, context: int, prefill_step: int) -> int:
        """Return the most tokens that it holds on the way to this context."""
        if not self.token_bytes:
            return 0
        return min(context, self.window + prefill_step) if self.window else context

    def nbytes(self, context: int, prefill_step: int, bits: int | None) -> int:
        capacity = math.ceil(self.tokens(context, prefill_step) / self.step) * self.step
        share = (bits + 0.5) / 16 if bits else 1
        return self.fixed_bytes + math.ceil(capacity * self.token_bytes * share)


@dataclass(frozen=True)
class MemoryNeed:
    """Bytes for the cache and for reading the prompt. A CPU takes `cpu_extra` more than Metal."""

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
        prefill_peak: Takes the tokens of the step, the keys that they attend to, and whether
            attention runs as Metal's fused kernel.
    """

    caches: Sequence[LayerCache]
    prefill_peak: Callable[[int, int, bool], int]

    @property
    def cache_quantizes(self) -> bool:
        growing = [cache for cache in self.caches if cache.token_bytes]
        return bool(growing) and all(cache.quantizes for cache in growing)

    def with_draft_head(self) -> "MemoryFootprint":
        """Add one more layer, with a cache like the largest of the others."""
        largest = sorted(self.caches, key=lambda cache: (cache.token_bytes, not cache.window))[-1:]
        return replace(self, caches=[*self.caches, *largest])

    def at(
        self, context: int, prefill_step: int = PREFILL_STEP, kv_bits: int | None = None
    ) -> MemoryNeed:
        """Return the need at a context. A quantized cache has no fused attention, even on Metal."""
        step = min(context, prefill_step)
        cache_sizes = [cache.nbytes(context, step, kv_bits) for cache in self.caches]
        keys = max([step, *(cache.tokens(context, step) for cache in self.caches)])
        on_metal = self.prefill_peak(step, keys, not kv_bits)
        on_cpu = self.prefill_peak(step, keys, False)
        # A layer's cache is copied when it grows.
        scratch = on_metal + max(cache_sizes, default=0)
        return MemoryNeed(sum(cache_sizes), scratch, on_cpu - on_metal)
