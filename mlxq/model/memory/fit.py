"""`--fit`: how much of a Mac's memory is left for the weights, and how to free more."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mlxq.model.memory.footprint import MemoryFootprint
from mlxq.model.memory.macs import mac_text, parse_memory, smallest_mac
from mlxq.runtime import OptionError, SourceError, size_text

_CONTEXT_STEP = 256
# Combinations of KV cache bits and prefill step that may free memory, starting with the mildest.
_CHEAPER_WAYS = [(None, 512), (8, 256), (8, 32), (4, 256), (4, 32)]


@dataclass(frozen=True)
class Fit:
    """The memory calculation of `--fit`, in bytes.

    Attributes:
        memory_bytes, limit_bytes: The Mac's memory, and the GPU's share of it.
        context: The tokens of the prompt and the answer together.
        weights_bytes, draft_bytes: All the weights, and the part of them that is the draft head.
        cache_bytes, scratch_bytes: The KV cache, and the temporary memory for reading the prompt.
        peak_bytes: The sum of the weights, the cache and the scratch. It is the prediction for
            Metal.
        cpu_extra_bytes: The additional memory that MLX's CPU build needs.
    """

    memory_bytes: int
    limit_bytes: int
    context: int
    weights_bytes: int
    cache_bytes: int
    scratch_bytes: int
    peak_bytes: int
    cpu_extra_bytes: int
    draft_bytes: int = 0

    @property
    def free_bytes(self) -> int:
        """How much of the GPU's share is left at the peak."""
        return self.limit_bytes - self.peak_bytes

    def __str__(self) -> str:
        weights = f"{size_text(self.weights_bytes)} of weights"
        if self.draft_bytes:
            weights += f" ({size_text(self.draft_bytes)} of them the draft head's)"
        return (
            f"{weights} + {size_text(self.cache_bytes)} of KV cache + "
            f"{size_text(self.scratch_bytes)} for reading the prompt = "
            f"{size_text(self.peak_bytes)} at {self.context} tokens; the GPU of a Mac of "
            f"{mac_text(self.memory_bytes)} may use {size_text(self.limit_bytes)}"
        ) + (f", which leaves {size_text(self.free_bytes)} free" if self.free_bytes > 0 else "")


@dataclass(frozen=True)
class FitTarget:
    """A Mac and a context length that a model must fit. Its methods take the size of the weights.

    Attributes:
        memory: The value of `--fit`.
        kv_bits, prefill_step: The settings that the model will generate with.
        footprint: Takes the bits of the KV cache, and raises OptionError if that cache is not
            supported. It includes the draft head's cache.
        draft_bytes: The draft head's weights.
        spare: The part of the GPU's share that has to stay free.
        command: Takes changed options, and returns the conversion command with those changes.
    """

    memory: str | int
    context: int
    kv_bits: int | None
    prefill_step: int
    footprint: Callable[[int | None], MemoryFootprint]
    draft_bytes: int
    spare: float
    command: Callable[..., str]

    def fit(self, weights: int) -> Fit:
        memory, limit = parse_memory(self.memory)
        need = self.footprint(self.kv_bits).at(self.context, self.prefill_step)
        all_weights = weights + self.draft_bytes
        return Fit(
            memory_bytes=memory,
            limit_bytes=limit,
            context=self.context,
            weights_bytes=all_weights,
            cache_bytes=need.cache,
            scratch_bytes=need.scratch,
            peak_bytes=all_weights + need.total,
            cpu_extra_bytes=need.cpu_extra,
            draft_bytes=self.draft_bytes,
        )

    @property
    def room(self) -> int:
        """The bytes that are left for the weights. This may be negative."""
        fit = self.fit(0)
        return fit.free_bytes - math.ceil(self.spare * fit.limit_bytes)

    def _fits(self, weights: int, **changes: Any) -> bool:
        return weights <= replace(self, **changes).room

    def _cheaper_ways_to_run(self, weights: int) -> Iterator[str]:
        """Yield the mlx-lm settings that leave enough memory for these weights."""
        for kv_bits, step in _CHEAPER_WAYS:
            if self.kv_bits:
                kv_bits = min(kv_bits or self.kv_bits, self.kv_bits)
            step = min(step, self.prefill_step)
            try:
                fits = self._fits(weights, kv_bits=kv_bits, prefill_step=step)
            except (OptionError, SourceError):
                return
            if fits:
                what = (
                    "shorter steps through the prompt"
                    if kv_bits == self.kv_bits
                    else "a quantized KV cache"
                )
                yield f"{what} (`{self.command(kv_bits=kv_bits, prefill_step_size=step)}`)"

    def _remedies(self, weights: int) -> Iterator[str]:
        contexts = range(_CONTEXT_STEP, self.context, _CONTEXT_STEP)
        fitting = bisect_right(contexts, False, key=lambda x: not self._fits(weights, context=x))
        if fitting:
            yield f"a shorter context (`{self.command(context=contexts[fitting - 1])}`)"
        if self.draft_bytes and self._fits(weights, draft_bytes=0):
            yield f"no draft head (`{self.command(draft=False)}`)"
        if way := next(self._cheaper_ways_to_run(weights), None):
            yield way
        if mac := smallest_mac(math.ceil(self.fit(weights).peak_bytes / (1 - self.spare))):
            memory = mac_text(mac)
            yield f"a Mac of {memory} (`{self.command(fit=memory.replace(' ', ''))}`)"

    def advice(self, weights: int) -> str:
        """Describe what would make these weights fit, as a phrase that follows "it"."""
        remedies = ", or ".join(self._remedies(weights))
        return f"would fit with {remedies}" if remedies else "would fit no Mac at this context"
