"""Zeroing weights, and removing whole MLP channels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.statistics import probe
from mlxq.engine.layers import float_layers, output_layer
from mlxq.engine.model import Forward, LazyModel, call_model, evaluating, listed_batches
from mlxq.nn._modules import CONVOLUTIONS
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.long_work import long_work
from mlxq.runtime.streams import evaluated
from mlxq.tensor.names import parameter_name

# The layers that make an MLP's channels, and last the one that reads them.
_MLPS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("linear1", "linear2"),
    ("dense_h_to_4h", "dense_4h_to_h"),
)


def _mean_squares(model: LazyModel, batches: Sequence[Any]) -> dict[str, mx.array]:
    """Of each layer's inputs, shaped to broadcast against its weight."""
    if not batches:
        return {}
    with evaluating(model.module):
        found = probe(replace(model, layers=float_layers(model)), batches, Progress()).importance
    stacks = {p for p, x in model.layers.items() if x["weight"].ndim == 3}
    return {p: x[:, None] if p in stacks else x.mean(0) for p, x in found.items()}


def _without_lowest(scores: mx.array, count: int) -> mx.array:
    """A mask that drops the `count` lowest of each row."""
    lowest = mx.argpartition(scores, min(count, scores.shape[-1] - 1), -1)[..., :count]
    return mx.put_along_axis(mx.ones(scores.shape, mx.bool_), lowest, mx.array(False), -1)


def _kept_of(sparsity: float | str) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d{1,4}):(\d{1,4})", sparsity) if isinstance(sparsity, str) else None
    if match and 0 < int(match[1]) <= int(match[2]):
        return int(match[1]), int(match[2])
    if isinstance(sparsity, str) or not 0 <= sparsity < 1:
        raise OptionError(f"sparsity is a share below 1, or N:M such as '2:4', not {sparsity!r}")
    return None


@long_work()
def prune(
    model: nn.Module,
    sparsity: float | str = 0.5,
    *,
    calibration: Iterable[Any] | None = None,
    layers: Sequence[str] | None = None,
    forward: Forward = call_model,
) -> nn.Module:
    """Zero the least important weights of float layers, in place, and return the model.

    Args:
        sparsity: The share to zero, or `"2:4"` to keep 2 of every 4 along the inputs.
        calibration: With batches, a weight counts by its magnitude times the size of its input,
            and competes within its row. Without, by magnitude alone and within its layer.
        layers: Patterns. By default, all layers but embeddings and the output layer.
    """
    pattern, lazy = _kept_of(sparsity), LazyModel.of(model, forward)
    batches = [] if calibration is None else listed_batches(calibration)
    found = float_layers(lazy)
    if layers is None:
        with evaluating(model):
            last = output_layer(lazy, batches) if len(found) > 1 else None
        paths = [p for p, x in found.items() if p != last and not hasattr(x, "as_linear")]
    else:
        patterns = [layers] if isinstance(layers, str) else layers
        paths = [path for each in patterns for path in Rule(each, None).matching(found)]
    if not paths:
        raise OptionError("the model has no float layer to prune; prune before quantizing")
    sizes, pruned = _mean_squares(lazy, batches), {}
    for path in paths:
        weight = found[path]["weight"]
        scores = mx.abs(weight.astype(mx.float32)) * mx.sqrt(sizes.get(path, mx.array(1.0)))
        if pattern:
            if (width := weight.shape[-1]) % pattern[1]:
                raise OptionError(f"{path} has {width} inputs, no multiple of {pattern[1]}")
            rows, count = scores.reshape(-1, pattern[1]), pattern[1] - pattern[0]
        else:
            row = weight[0].size if isinstance(found[path], CONVOLUTIONS) else weight.shape[-1]
            rows = scores.reshape(-1, row if batches else weight.size)
            count = round(float(sparsity) * rows.shape[-1])
        keep = _without_lowest(rows, count).reshape(weight.shape) if count else True
        pruned[path] = evaluated(mx.where(keep, weight, 0))
    for path, weight in pruned.items():
        found[path]["weight"] = weight
    return model


def _find_mlps(layers: dict[str, nn.Module]) -> list[Sequence[str]]:
    found: dict[str, Sequence[str]] = {}
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in layers):
        for names in _MLPS:
            if all(parameter_name(parent, name) in layers for name in names):
                found.setdefault(parent, [parameter_name(parent, name) for name in names])
    return list(found.values())


def _narrowed(
    makers: list[nn.Module], reader: nn.Module, sizes: mx.array | None, kept: int
) -> list[dict[str, mx.array]]:
    """The new arrays of each layer. Every expert of a stack keeps its own best channels."""
    width = reader["weight"].shape[-1]

    def parts(weight: mx.array) -> mx.array:  # A fused gate and up projection has two.
        return mx.unflatten(weight, -2, (-1, width))

    scores = mx.square(reader["weight"].astype(mx.float32)).sum(-2, keepdims=True)
    if sizes is not None:
        scores = scores * sizes
    for maker in makers if sizes is None else ():
        norms = mx.square(parts(maker["weight"]).astype(mx.float32)).sum(-1)
        scores = scores * norms.prod(-2, keepdims=True)
    channels = mx.sort(mx.argsort(-scores, -1)[..., :kept], -1)

    def rows(array: mx.array) -> mx.array:
        return mx.take_along_axis(parts(array), channels[..., None], -2).flatten(-3, -2)

    made = [
        {"weight": rows(x["weight"])}
        | ({"bias": rows(x["bias"][..., None])[..., 0]} if "bias" in x else {})
        for x in makers
    ]
    return evaluated([*made, {"weight": mx.take_along_axis(reader["weight"], channels, -1)}])


@long_work()
def prune_channels(
    model: nn.Module,
    share: float,
    *,
    calibration: Iterable[Any] | None = None,
    mlps: Sequence[Sequence[str]] | None = None,
    multiple_of: int = 64,
    forward: Forward = call_model,
) -> nn.Module:
    """Remove a share of every MLP's hidden channels, in place, and return the model.

    Args:
        calibration: With batches, a channel counts by what it adds to the MLP's output. Without,
            by the size of its weights.
        mlps: For each MLP, the paths of the layers that make its channels, then that of the layer
            that reads them. The usual names are found without this.
        multiple_of: A width that is a multiple of this stays one, so that it can be quantized.
    """
    if not 0 < share < 1 or multiple_of < 1:
        raise OptionError("share must lie between 0 and 1, and multiple_of be positive")
    lazy = LazyModel.of(model, forward)
    found = _find_mlps(lazy.layers) if mlps is None else mlps
    if not found:
        raise OptionError("found no MLP of float layers; name their layers with mlps=")
    if unknown := [path for mlp in found for path in mlp if path not in lazy.layers]:
        raise OptionError(f"{unknown[0]} is not a float linear layer of the model")
    sizes = _mean_squares(lazy, [] if calibration is None else listed_batches(calibration))
    changes: list[tuple[nn.Module, dict[str, mx.array]]] = []
    for mlp in found:
        *makers, reader = layers = [lazy.layers[path] for path in mlp]
        width = reader["weight"].shape[-1]
        step = multiple_of if width % multiple_of == 0 else 1
        kept = max(1, round(width * (1 - share) / step)) * step
        if not makers or any(maker["weight"].shape[-2] % width for maker in makers):
            raise OptionError(f"{', '.join(mlp)} do not share one set of channels")
        if kept == width:
            raise OptionError(f"{share} of {width} channels rounds to none; lower multiple_of")
        changes += zip(layers, _narrowed(makers, reader, sizes.get(mlp[-1]), kept), strict=True)
    for layer, arrays in changes:
        layer.update(arrays)
        layer._reshaped = True
    return model
