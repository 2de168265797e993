"""Splitting batches into passes, so that each lockstep run fits in memory."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.model import LazyModel
from mlxq.tensor.dtypes import is_float

# The largest number of tokens that a batch with an image or an audio clip counts as.
MEDIA_TOKENS = 512
# The peak number of copies of the widest activation that one batch holds.
_LIVE_ACTIVATIONS = 4


def is_tokens(batch: Any) -> bool:
    """Return whether a batch is windows of token ids, [windows, length]."""
    return (
        isinstance(batch, mx.array) and batch.ndim == 2 and mx.issubdtype(batch.dtype, mx.integer)
    )


def token_count(batch: Any) -> int:
    """Return the number of tokens in a batch. In a batch of floats, each sample counts as one."""
    if isinstance(batch, mx.array):
        return len(batch) if is_float(batch.dtype) else batch.size
    if isinstance(batch, dict) and "input_ids" in batch:
        return min(batch["input_ids"].size, MEDIA_TOKENS)
    return MEDIA_TOKENS


def activation_bytes(model: LazyModel, batches: Sequence[Any]) -> list[int]:
    """Estimate the bytes of float32 activations that each batch holds, from shapes alone."""
    widest: dict[object, int] = {}
    sizes = []

    def measure(call: LayerCall) -> Any:
        inputs = (getattr(x, "size", 0) for _, x in tree_flatten(call.args))
        widest[shapes] = max([widest[shapes], *inputs])
        return model.traced(call)

    with hooked(model.layers, measure):
        for batch in batches:
            shapes = tuple(getattr(x, "shape", None) for _, x in tree_flatten(batch))
            if shapes not in widest:
                widest[shapes] = 0
                model.forward(model.module, batch)
            sizes.append(_LIVE_ACTIVATIONS * mx.float32.size * widest[shapes])
    return sizes


def groups_within(batches: Sequence[Any], costs: Sequence[float], limit: float) -> list[list[Any]]:
    """Split the batches in order, so that no group of several batches costs more than `limit`."""
    groups: list[list[Any]] = [[]]
    filled = 0.0
    for batch, cost in zip(batches, costs, strict=True):
        if filled and filled + cost > limit:
            groups.append([])
            filled = 0
        groups[-1].append(batch)
        filled += cost
    return groups
