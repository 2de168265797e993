"""What a model that writes text keeps in memory, found by running its own code on shapes alone."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.arch.architecture import Architecture
from mlxq.arch.private import without_metal_kernels
from mlxq.arch.scratch import EARLIER, TOKENS, Scratch
from mlxq.plan.memory import Appetite, LayerCache
from mlxq.tensor.dtypes import is_float

_WINDOWS = ("max_size", "chunk_size", "window_size")


def _parts(cache: Any) -> Iterator[Any]:
    inner = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", None)
    if inner is not None:
        yield from (part for each in inner for part in _parts(each))
    elif cache is not None:
        yield cache


def _arrays(cache: Any) -> list[mx.array]:
    held = tree_flatten(vars(cache) if hasattr(cache, "__dict__") else cache)
    nested = [x for _, x in held if hasattr(x, "update_and_fetch")]
    own = {id(x): x for _, x in held if isinstance(x, mx.array)}
    return [*own.values(), *(array for part in nested for array in _arrays(part))]


def _quantizes(cache: Any) -> bool:
    with suppress(AttributeError, NotImplementedError, TypeError):
        return type(cache)().to_quantized() is not None
    return False


def _layer_cache(cache: Any, step: int, before: int, after: int) -> LayerCache:
    growth = max(0, after - before) / TOKENS
    window = next(filter(None, (getattr(cache, name, None) for name in _WINDOWS)), None)
    fixed = max(0, round(after - growth * (EARLIER + TOKENS)))
    return LayerCache(fixed, growth, window, step, _quantizes(cache))


def find_appetite(architecture: Architecture, dtype: mx.Dtype) -> Appetite:
    """Of a model whose floats are of this type."""
    layers: list[LayerCache] = []

    def blank(array: mx.array) -> mx.array:
        return mx.broadcast_to(
            mx.array(0, dtype if is_float(array.dtype) else array.dtype), array.shape
        )

    def run(earlier: mx.array, tokens: mx.array) -> list[mx.array]:
        module = architecture.build().apply(blank)
        parts = list(_parts(cache := architecture.make_cache(module)))
        steps, sizes = [getattr(part, "step", 1) for part in parts], []
        for part in (part for part in parts if hasattr(part, "step")):
            part.step = 1
        for batch in (earlier, tokens):
            architecture.logits(module, batch, cache)
            sizes.append([sum(array.nbytes for array in _arrays(part)) for part in parts])
        layers.extend(map(_layer_cache, parts, steps, *sizes))
        return [array for part in parts for array in _arrays(part)]

    with without_metal_kernels():  # A trace cannot look into them.
        scratch = Scratch(run)
    return Appetite(layers, scratch.peak)
