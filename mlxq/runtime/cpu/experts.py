"""Running experts on MLX's CPU build, which would otherwise multiply one token at a time."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np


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
