"""The stock libraries' quantized KV cache."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.model.arch.architecture import Architecture
from mlxq.runtime import OptionError, blaming, choices
from mlxq.tensor.scheme import BITS

# The libraries' default.
_GROUP_SIZE = 64


def check_kv_bits(bits: int | None) -> None:
    if bits is not None and bits not in BITS:
        raise OptionError(f"--kv-bits must be {choices(BITS)}, not {bits}")


def quantized(cache: list[Any], bits: int) -> list[Any]:
    """Quantize a non-empty cache, as stock generation does after its first step."""
    return [
        part.to_quantized(group_size=_GROUP_SIZE, bits=bits)
        if hasattr(part, "to_quantized")
        else part
        for part in cache
    ]


def logits_through_quantized_cache(
    architecture: Architecture, module: nn.Module, tokens: mx.array, bits: int
) -> mx.array:
    """Return the logits of tokens [batch, length], attending only to quantized keys and values.

    The first token is run separately, because an empty cache cannot be quantized at every width.
    """
    cache = architecture.make_cache(module)
    first = architecture.logits(module, tokens[:, :1], cache)
    rest = architecture.logits(module, tokens[:, 1:], quantized(cache, bits))
    return mx.concatenate([first, rest], 1)


def check_cache_quantizes(architecture: Architecture, bits: int) -> None:
    """Test the cache on placeholder weights, and raise OptionError if the stock code fails."""
    module = architecture.build_blank(mx.float32)
    refusal = f"--kv-bits cannot be used, since {architecture}"
    if not any(hasattr(part, "to_quantized") for part in architecture.make_cache(module)):
        raise OptionError(f"{refusal} has no KV cache that can be quantized")
    with blaming(OptionError, f"{refusal} cannot run with a quantized KV cache"):
        logits_through_quantized_cache(architecture, module, mx.zeros((1, 3), mx.int32), bits)


def single_caches(cache: Any) -> Iterator[Any]:
    """Yield the caches within any nesting of lists of them."""
    inner = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", None)
    if inner is not None:
        for each in inner:
            yield from single_caches(each)
    elif cache is not None:
        yield cache


def cached_arrays(cache: Any) -> list[mx.array]:
    held = [
        value for _, value in tree_flatten(vars(cache) if hasattr(cache, "__dict__") else cache)
    ]
    arrays = list({id(value): value for value in held if isinstance(value, mx.array)}.values())
    for value in held:
        if hasattr(value, "update_and_fetch"):
            arrays += cached_arrays(value)
    return arrays


def cache_bytes(cache: Any) -> int:
    return sum(array.nbytes for part in single_caches(cache) for array in cached_arrays(part))
