"""A language model's memory footprint, from a run of its own code on shapes alone."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.kv_cache import quantized
from mlxq.model.memory.footprint import LayerCache, MemoryFootprint
from mlxq.model.memory.prefill import EARLIER, TOKENS, PrefillMemory

# The names under which the libraries' caches keep the size of a sliding window.
_WINDOWS = ("max_size", "chunk_size", "window_size")


def _single_caches(cache: Any) -> Iterator[Any]:
    """Yield the caches within any nesting of lists of them."""
    inner = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", None)
    if inner is not None:
        for each in inner:
            yield from _single_caches(each)
    elif cache is not None:
        yield cache


def _arrays(cache: Any) -> list[mx.array]:
    held = [
        value for _, value in tree_flatten(vars(cache) if hasattr(cache, "__dict__") else cache)
    ]
    arrays = list({id(value): value for value in held if isinstance(value, mx.array)}.values())
    for value in held:
        if hasattr(value, "update_and_fetch"):
            arrays += _arrays(value)
    return arrays


def _nbytes(cache: Any) -> int:
    return sum(array.nbytes for array in _arrays(cache))


def _grow_by_single_tokens(cache: Any) -> None:
    """Make each cache allocate exactly as much as its tokens need."""
    for part in _single_caches(cache):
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
        steps = [getattr(part, "step", 1) for part in _single_caches(cache)]
        _grow_by_single_tokens(cache)
        architecture.logits(module, earlier, cache)
        if kv_bits:
            cache = quantized(cache, kv_bits)
            _grow_by_single_tokens(cache)
        parts = list(_single_caches(cache))
        before = list(map(_nbytes, parts))
        architecture.logits(module, tokens, cache)
        layer_caches.extend(map(_layer_cache, parts, steps, before, map(_nbytes, parts)))
        return [array for part in parts for array in _arrays(part)]

    prefill = PrefillMemory(run)
    unquantized = trace_footprint(architecture, dtype) if kv_bits else None
    return MemoryFootprint(layer_caches, prefill.peak, unquantized)
