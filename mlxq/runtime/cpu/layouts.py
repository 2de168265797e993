"""Memory layouts and batching that make the same arithmetic faster on MLX's CPU build."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np


def store_by_columns(module: nn.Module) -> nn.Module:
    """Store each weight in column-major order, which BLAS multiplies faster for a few rows."""
    for layer in module.modules():
        if type(layer) in (nn.Linear, nn.Embedding):
            layer.weight = mx.contiguous(layer.weight.T).T
            mx.eval(layer.weight)
    return module


def run_by_expert(layer: Callable[..., mx.array], x: mx.array, experts: mx.array) -> mx.array:
    """Run a stack of experts with one matrix product per expert instead of one per token.

    Args:
        x: [tokens, 1, width].
        experts: [tokens], in ascending order.
    """
    mx.eval(experts)
    routes = np.array(experts)
    starts = np.flatnonzero(np.diff(routes)) + 1
    matrices = mx.split(x.swapaxes(0, 1), starts.tolist(), 1)
    their_experts = routes[np.r_[0, starts]].tolist()
    pairs = zip(matrices, their_experts, strict=True)
    return mx.concatenate([layer(x, mx.array([expert])) for x, expert in pairs], 1).swapaxes(0, 1)
