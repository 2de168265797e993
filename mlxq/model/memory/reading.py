"""How much of each weight is read to generate one token, which is what limits a Mac's speed."""

from collections import defaultdict
from typing import Any

import mlx.core as mx

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.model import LazyModel


def shares_read(model: LazyModel, tokens: mx.array) -> dict[str, float]:
    """Return the share of each layer's weight that one token needs, from shapes alone.

    That is one row of an embedding, the chosen experts of a stack, and nothing of a tower.
    """
    shares: dict[str, float] = defaultdict(float)

    def count(call: LayerCall) -> Any:
        weight = model.weight(call.path)
        share = 1.0
        if call.is_lookup:
            share = call.x.size / tokens.size / weight.rows
        elif call.is_routed and (experts := call.samples()[1]) is not None:
            share = experts.size / tokens.size / weight.shape[0]
        shares[call.path] += share
        return model.traced(call)

    with hooked(model.layers, count) as read_directly:
        model.forward(model.module, tokens)
    return dict.fromkeys(read_directly, 1.0) | shares
