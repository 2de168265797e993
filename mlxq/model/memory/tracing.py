"""A language model's memory footprint, from a run of its own code on shapes alone."""

from typing import Any

import mlx.core as mx

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.kv_cache import cache_bytes, cached_arrays, quantized, single_caches
from mlxq.model.memory.footprint import LayerCache, MemoryFootprint
from mlxq.model.memory.prefill import EARLIER, TOKENS, PrefillMemory

# The names under which the libraries' caches keep the size of a sliding window.
_WINDOWS = ("max_size", "chunk_size", "window_size")


def _grow_by_single_tokens(cache: Any) -> None:
    """Make each cache allocate exactly as much as its tokens need."""
    for part in single_caches(cache):
        if hasattr(part, "step"):
            part.step = 1


def _layer_cache(cache: Any, step: int, bytes_before: int, bytes_after: int) -> LayerCache:
    token_bytes = max(0, bytes_after - bytes_before) / TOKENS
    window = next(filter(None, (getattr(cache, name, None) for name in _WINDOWS)), None)
    fixed_bytes = max(0, round(bytes_after - token_bytes * (EARLIER + TOKENS)))
    return LayerCache(fixed_bytes, token_bytes, window, step)


def trace_footprint(
    architecture: Architecture, dtype: mx.Dtype, kv_bits: int | None = None
) -> MemoryFootprint:
    """Return the footprint of a model with floats of this type, and a cache of these bits."""
    layer_caches: list[LayerCache] = []

    def run(earlier: mx.array, tokens: mx.array) -> list[mx.array]:
        module = architecture.build_blank(dtype)
        cache = architecture.make_cache(module)
        steps = [getattr(part, "step", 1) for part in single_caches(cache)]
        _grow_by_single_tokens(cache)
        architecture.logits(module, earlier, cache)
        if kv_bits:
            cache = quantized(cache, kv_bits)
            _grow_by_single_tokens(cache)
        parts = list(single_caches(cache))
        before = list(map(cache_bytes, parts))
        architecture.logits(module, tokens, cache)
        layer_caches.extend(map(_layer_cache, parts, steps, before, map(cache_bytes, parts)))
        return [array for part in parts for array in cached_arrays(part)]

    prefill = PrefillMemory(run)
    unquantized = trace_footprint(architecture, dtype) if kv_bits else None
    return MemoryFootprint(layer_caches, prefill.peak, unquantized)
