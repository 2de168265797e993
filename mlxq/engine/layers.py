"""Finding a model's layers by their role."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import mlx.nn as nn

from mlxq.engine.model import LazyModel
from mlxq.nn._modules import CONVOLUTIONS, leaves
from mlxq.nn._quantizing import record_of

_HEADS = ("lm_head", "head", "output", "classifier", "embed_out")
_TIED_HEADS = ("embed_tokens", "wte", "tok_embeddings", "embeddings")


def float_layers(model: LazyModel) -> dict[str, nn.Module]:
    """Those with a weight to quantize or prune, convolutions included, in the model's order."""
    layers = {path: x for path, x in leaves(model.module).items() if not record_of(x)}
    return {p: x for p, x in layers.items() if p in model.layers or isinstance(x, CONVOLUTIONS)}


def output_layer(model: LazyModel, batches: Sequence[Any]) -> str | None:
    """The last one that a batch calls. Without batches, a usual name decides, or else the order."""
    found = leaves(model.module).items()
    layers = {p: x for p, x in found if getattr(x.get("weight"), "ndim", 0) > 1 or record_of(x)}
    if batches:
        return replace(model, layers=layers).schedule(batches[:1]).last
    blockless = [path for path in layers if not any(part.isdigit() for part in path.split("."))]
    # Only a language model has its token embedding for a head.
    tied = _TIED_HEADS if hasattr(model.module, "model_type") else ()
    named = [path for name in (*_HEADS, *tied) for path in blockless if path.split(".")[-1] == name]
    return named[0] if named else next(reversed(layers), None)


def parts_of(paths: Collection[str], among: Iterable[str]) -> list[str]:
    """The largest modules that hold these layers and none of the others."""

    def holders(path: str) -> list[str]:
        return list(accumulate(re.sub(r"\d+(?=\.)", "*", path).split("."), "{}.{}".format))

    shared = {holder for path in among if path not in paths for holder in holders(path)}
    unshared = ([holder for holder in holders(path) if holder not in shared] for path in paths)
    return sorted({own[0] for own in unshared if own})


def unreached_parts(model: LazyModel, batches: Sequence[Any]) -> list[str]:
    """Those with quantized layers that these batches do not pass through, such as a tower."""
    reached = model.schedule(batches).order
    return parts_of({p for p in model.layers.keys() - reached if model.weight(p).encoding}, reached)
