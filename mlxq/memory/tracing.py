"""A language model's memory footprint, from a run of its own code on shapes alone."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.arch.architecture import Architecture
from mlxq.memory.footprint import LayerCache, MemoryFootprint
from mlxq.memory.prefill import EARLIER, TOKENS, PrefillMemory
from mlxq.tensor.dtypes import is_float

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


def _quantizes(cache: Any) -> bool:
    with suppress(AttributeError, NotImplementedError, TypeError):
        return type(cache)().to_quantized() is not None
    return False


def _layer_cache(cache: Any, step: int, bytes_before: int, bytes_after: int) -> LayerCache:
    token_bytes = max(0, bytes_after - bytes_before) / TOKENS
    window = next(filter(None, (getattr(cache, name, None) for name in _WINDOWS)), None)
    fixed_bytes = max(0, round(bytes_after - token_bytes * (EARLIER + TOKENS)))
    return LayerCache(fixed_bytes, token_bytes, window, step, _quantizes(cache))


def trace_footprint(architecture: Architecture, dtype: mx.Dtype) -> MemoryFootprint:
    """Return the footprint of a model whose floats are of this type."""
    layer_caches: list[LayerCache] = []

    def blank(array: mx.array) -> mx.array:
        zero = mx.array(0, dtype if is_float(array.dtype) else array.dtype)
        return mx.broadcast_to(zero, array.shape)

    def run(earlier: mx.array, tokens: mx.array) -> list[mx.array]:
        module = architecture.build().apply(blank)
        cache = architecture.make_cache(module)
        parts = list(_single_caches(cache))
        steps = [getattr(part, "step", 1) for part in parts]
        for part in parts:
            if hasattr(part, "step"):
                part.step = 1  # So that its size is that of its tokens.
        sizes = []
        for batch in (earlier, tokens):
            architecture.logits(module, batch, cache)
            sizes.append([sum(array.nbytes for array in _arrays(part)) for part in parts])
        layer_caches.extend(map(_layer_cache, parts, steps, *sizes))
        return [array for part in parts for array in _arrays(part)]

    prefill = PrefillMemory(run)
    return MemoryFootprint(layer_caches, prefill.peak)
