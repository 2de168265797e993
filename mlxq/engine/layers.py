"""Finding a model's layers by their role."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.nn as nn

from mlxq.engine.model import LazyModel
from mlxq.nn._modules import CONVOLUTIONS, leaves
from mlxq.nn._quantizing import record_of

_HEADS = ("lm_head", "head", "output", "classifier", "embed_out")
_TIED_HEADS = ("embed_tokens", "wte", "tok_embeddings", "embeddings")


def float_layers(model: LazyModel) -> dict[str, nn.Module]:
    """Those with a weight to quantize or prune, convolutions included, in the model's order."""
    return {
        path: layer
        for path, layer in leaves(model.module).items()
        if (path in model.layers or isinstance(layer, CONVOLUTIONS)) and not record_of(layer)
    }


def output_layer(model: LazyModel, batches: Sequence[Any]) -> str | None:
    """The last one that a batch calls. Without batches, a usual name decides, or else the order."""
    layers = {
        path: x
        for path, x in leaves(model.module).items()
        if getattr(x.get("weight"), "ndim", 0) > 1 or record_of(x)
    }
    if batches:
        return replace(model, layers=layers).schedule(batches[:1]).last
    blockless = [path for path in layers if not any(part.isdigit() for part in path.split("."))]
    # Only a language model has its token embedding for a head.
    tied = _TIED_HEADS if hasattr(model.module, "model_type") else ()
    named = [path for name in (*_HEADS, *tied) for path in blockless if path.split(".")[-1] == name]
    return named[0] if named else next(reversed(layers), None)
