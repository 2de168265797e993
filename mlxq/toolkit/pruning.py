"""Zeroing weights, and removing whole MLP channels.

With calibration data, a weight's score is that of Wanda (Sun et al., 2023, arXiv:2306.11695): its
magnitude times the norm of its input. A channel's score is the sum of those over the column that
reads it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.statistics import observe_inputs
from mlxq.model.engine.layers import float_layers, output_layer
from mlxq.model.engine.model import Forward, LazyModel, call_model, evaluating, listed_batches
from mlxq.nn.module_tree import CONVOLUTIONS, Model
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.long_work import long_work
from mlxq.runtime.streams import evaluated
from mlxq.tensor.names import parameter_name

# The layers that produce an MLP's hidden channels, followed by the layer that reads them.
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
    """Return the mean square of each layer's inputs, shaped to broadcast against its weight."""
    if not batches:
        return {}
    with evaluating(model.module):
        observed = replace(model, layers=float_layers(model))
        importance = observe_inputs(observed, batches, Progress()).importance
    stacks = {p for p, x in model.layers.items() if x["weight"].ndim == 3}
    return {p: x[:, None] if p in stacks else x.mean(0) for p, x in importance.items()}


def _without_lowest(scores: mx.array, count: int) -> mx.array:
    """Return a mask that drops the `count` lowest scores of each row."""
    lowest = mx.argpartition(scores, min(count, scores.shape[-1] - 1), -1)[..., :count]
    return mx.put_along_axis(mx.ones(scores.shape, mx.bool_), lowest, mx.array(False), -1)


def _n_of_m(sparsity: float | str) -> tuple[int, int] | None:
    """Parse `N:M`, or return None for a plain share."""
    match = re.fullmatch(r"(\d{1,4}):(\d{1,4})", sparsity) if isinstance(sparsity, str) else None
    if match and 0 < int(match[1]) <= int(match[2]):
        return int(match[1]), int(match[2])
    if isinstance(sparsity, str) or not 0 <= sparsity < 1:
        raise OptionError(f"sparsity is a share below 1, or N:M such as '2:4', not {sparsity!r}")
    return None


@long_work()
def prune(
    model: Model,
    sparsity: float | str = 0.5,
    *,
    calibration: Iterable[Any] | None = None,
    layers: Sequence[str] | None = None,
    forward: Forward = call_model,
) -> Model:
    """Zero the least important weights of float layers, in place.

    Args:
        model: A module that is not quantized yet.
        sparsity: The share to zero, or `"2:4"` to keep 2 of every 4 along the inputs.
        calibration: With batches, a weight is scored by its magnitude times the size of its input,
            and ranked within its row. Without them, it is scored by magnitude and ranked within its
            layer.
        layers: Patterns for the layers to prune. By default, all except embeddings and the output
            layer.
        forward: Takes the model and a batch. Use it if a plain call does not work.

    Returns:
        The same module.

    Raises:
        OptionError: The sparsity is not a share below 1 or an `N:M` that divides the inputs, or no
            float layer is selected.
    """
    pattern = _n_of_m(sparsity)
    lazy = LazyModel.of(model, forward)
    batches = [] if calibration is None else listed_batches(calibration)
    candidates = float_layers(lazy)
    if layers is None:
        with evaluating(model):
            last = output_layer(lazy, batches) if len(candidates) > 1 else None
        paths = [p for p, x in candidates.items() if p != last and not hasattr(x, "as_linear")]
    else:
        patterns = [layers] if isinstance(layers, str) else layers
        paths = [path for each in patterns for path in Rule(each, None).matching(candidates)]
    if not paths:
        raise OptionError("the model has no float layer to prune; prune before quantizing")
    sizes = _mean_squares(lazy, batches)
    pruned = {}
    for path in paths:
        weight = candidates[path]["weight"]
        scores = mx.abs(weight.astype(mx.float32)) * mx.sqrt(sizes.get(path, mx.array(1.0)))
        if pattern:
            width = weight.shape[-1]
            if width % pattern[1]:
                raise OptionError(
                    f"{path} has {width} inputs, which is not a multiple of {pattern[1]}"
                )
            rows = scores.reshape(-1, pattern[1])
            count = pattern[1] - pattern[0]
        else:
            row = weight[0].size if isinstance(candidates[path], CONVOLUTIONS) else weight.shape[-1]
            rows = scores.reshape(-1, row if batches else weight.size)
            count = round(float(sparsity) * rows.shape[-1])
        keep = _without_lowest(rows, count).reshape(weight.shape) if count else True
        pruned[path] = evaluated(mx.where(keep, weight, 0))
    for path, weight in pruned.items():
        candidates[path]["weight"] = weight
    return model


def _find_mlps(layers: dict[str, nn.Module]) -> list[Sequence[str]]:
    by_parent: dict[str, Sequence[str]] = {}
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in layers):
        for names in _MLPS:
            if all(parameter_name(parent, name) in layers for name in names):
                by_parent.setdefault(parent, [parameter_name(parent, name) for name in names])
    return list(by_parent.values())


def _narrowed(
    producers: list[nn.Module], reader: nn.Module, sizes: mx.array | None, kept: int
) -> list[dict[str, mx.array]]:
    """Return each layer's arrays for the `kept` best channels.

    Each expert keeps its own channels.
    """
    width = reader["weight"].shape[-1]

    def parts(weight: mx.array) -> mx.array:  # A fused gate and up projection has two parts.
        return mx.unflatten(weight, -2, (-1, width))

    scores = mx.square(reader["weight"].astype(mx.float32)).sum(-2, keepdims=True)
    if sizes is not None:
        scores = scores * sizes
    else:
        for producer in producers:
            norms = mx.square(parts(producer["weight"]).astype(mx.float32)).sum(-1)
            scores = scores * norms.prod(-2, keepdims=True)
    channels = mx.sort(mx.argsort(-scores, -1)[..., :kept], -1)

    def rows(array: mx.array) -> mx.array:
        return mx.take_along_axis(parts(array), channels[..., None], -2).flatten(-3, -2)

    narrowed = []
    for producer in producers:
        arrays = {"weight": rows(producer["weight"])}
        if "bias" in producer:
            arrays["bias"] = rows(producer["bias"][..., None])[..., 0]
        narrowed.append(arrays)
    narrowed.append({"weight": mx.take_along_axis(reader["weight"], channels, -1)})
    return evaluated(narrowed)


@long_work()
def prune_channels(
    model: Model,
    share: float,
    *,
    calibration: Iterable[Any] | None = None,
    mlps: Sequence[Sequence[str]] | None = None,
    multiple_of: int = 64,
    forward: Forward = call_model,
) -> Model:
    """Remove a share of every MLP's hidden channels, in place.

    Args:
        model: A module that is not quantized yet.
        share: The share of the channels to remove, between 0 and 1.
        calibration: With batches, a channel is scored by its contribution to the MLP's output.
            Without them, it is scored by the size of its weights.
        mlps: For each MLP, the paths of the layers that produce its channels, followed by the path
            of the layer that reads them. MLPs with common layer names are found without this.
        multiple_of: A width that is a multiple of this remains one, so that it can still be
            quantized.
        forward: Takes the model and a batch. Use it if a plain call does not work.

    Returns:
        The same module.

    Raises:
        OptionError: No MLP is found, its layers do not fit together, or the share rounds to none.
    """
    if not 0 < share < 1 or multiple_of < 1:
        raise OptionError("share must be between 0 and 1, and multiple_of must be positive")
    lazy = LazyModel.of(model, forward)
    paths_by_mlp = _find_mlps(lazy.layers) if mlps is None else mlps
    if not paths_by_mlp:
        raise OptionError("found no MLP of float layers; name their layers with mlps=")
    if unknown := [path for mlp in paths_by_mlp for path in mlp if path not in lazy.layers]:
        raise OptionError(f"{unknown[0]} is not a float linear layer of the model")
    sizes = _mean_squares(lazy, [] if calibration is None else listed_batches(calibration))
    changes: list[tuple[nn.Module, dict[str, mx.array]]] = []
    for mlp in paths_by_mlp:
        *producers, reader = layers = [lazy.layers[path] for path in mlp]
        width = reader["weight"].shape[-1]
        step = multiple_of if width % multiple_of == 0 else 1
        kept = max(1, round(width * (1 - share) / step)) * step
        if not producers or any(producer["weight"].shape[-2] % width for producer in producers):
            raise OptionError(f"{', '.join(mlp)} do not share one set of channels")
        if kept == width:
            raise OptionError(f"{share} of {width} channels rounds to none; lower multiple_of")
        changes += zip(layers, _narrowed(producers, reader, sizes.get(mlp[-1]), kept), strict=True)
    for layer, arrays in changes:
        layer.update(arrays)
        layer._reshaped = True
    return model
