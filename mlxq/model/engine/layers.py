"""Finding a model's layers by their role."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import mlx.nn as nn

from mlxq.model.engine.model import LazyModel
from mlxq.nn.module_tree import CONVOLUTIONS, leaves
from mlxq.nn.quantized_forms import record_of

_HEADS = ("lm_head", "head", "output", "classifier", "embed_out")
_TIED_HEADS = ("embed_tokens", "wte", "tok_embeddings", "embeddings")


def float_layers(model: LazyModel) -> dict[str, nn.Module]:
    """List the layers with a weight to quantize or prune, convolutions included, in order."""
    layers = {path: x for path, x in leaves(model.module).items() if not record_of(x)}
    return {p: x for p, x in layers.items() if p in model.layers or isinstance(x, CONVOLUTIONS)}


def output_layer(model: LazyModel, batches: Sequence[Any]) -> str | None:
    """Find the layer that a batch calls last. Without batches, use the layer's name or position."""
    layers = {
        path: layer
        for path, layer in leaves(model.module).items()
        if getattr(layer.get("weight"), "ndim", 0) > 1 or record_of(layer)
    }
    if batches:
        return replace(model, layers=layers).schedule(batches[:1]).last
    outside_blocks = [path for path in layers if not any(map(str.isdigit, path.split(".")))]
    # Only a language model can use its token embedding as its head.
    names = _HEADS + _TIED_HEADS if hasattr(model.module, "model_type") else _HEADS
    for name in names:
        for path in outside_blocks:
            if path.split(".")[-1] == name:
                return path
    return next(reversed(layers), None)


def parts_of(paths: Collection[str], among: Iterable[str]) -> list[str]:
    """Name the largest modules that contain these layers and no other layer from `among`."""

    def holders(path: str) -> list[str]:
        return list(accumulate(re.sub(r"\d+(?=\.)", "*", path).split("."), "{}.{}".format))

    shared = {holder for path in among if path not in paths for holder in holders(path)}
    unshared = ([holder for holder in holders(path) if holder not in shared] for path in paths)
    return sorted({outermost_first[0] for outermost_first in unshared if outermost_first})


def unreached_parts(model: LazyModel, batches: Sequence[Any]) -> list[str]:
    """Name the parts, such as a tower, whose quantized layers these batches do not reach."""
    reached = model.schedule(batches).order
    return parts_of({p for p in model.layers.keys() - reached if model.weight(p).encoding}, reached)
