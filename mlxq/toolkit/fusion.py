"""Folding a BatchNorm or an adapter into the layer that it belongs to."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.in_place import Identity, identities, protecting_batches
from mlxq.model.engine.model import Forward, LazyModel, call_model, evaluating, listed_batches
from mlxq.nn.module_tree import CONVOLUTIONS, Model, become, leaves
from mlxq.runtime import OptionError, Progress, some_of
from mlxq.runtime.long_work import long_work
from mlxq.runtime.streams import evaluated
from mlxq.storage.formats.adapters.adapter import Adapter
from mlxq.storage.formats.folder import Folder
from mlxq.tensor.names import parameter_name

Pair = tuple[str, str]
_AFFINE = (nn.Linear, *CONVOLUTIONS)


def _is_affine(layer: nn.Module) -> bool:
    """Whether a layer is a plain Linear or convolution. A subclass's own call could do anything."""
    return any(type(layer).__call__ is kind.__call__ for kind in _AFFINE)


def _neighbours(model: nn.Module) -> list[Pair]:
    """Find the pairs that follow each other in an `nn.Sequential`."""
    pairs = []
    for path, module in model.named_modules():
        if not isinstance(module, nn.Sequential):
            continue
        for i, (layer, norm) in enumerate(pairwise(module.layers)):
            if isinstance(layer, _AFFINE) and isinstance(norm, nn.BatchNorm):
                pairs.append(
                    (parameter_name(path, f"layers.{i}"), parameter_name(path, f"layers.{i + 1}"))
                )
    return pairs


def _traced(model: nn.Module, example: Any, forward: Forward) -> list[Pair]:
    """Find the pairs where the norm, and nothing else, reads the layer's output."""
    layers = {p: x for p, x in leaves(model).items() if isinstance(x, (*_AFFINE, nn.BatchNorm))}
    calls: list[LayerCall] = []
    input_of: dict[LayerCall, Identity] = {}
    output_of: dict[LayerCall, Identity] = {}

    def record(call: LayerCall) -> Any:
        calls.append(call)
        call.result = call.run()
        input_of[call], output_of[call] = identity(call.x), identity(call.result)
        return call.result

    def has_other_readers(producer: LayerCall, norm: LayerCall) -> bool:
        # Set the layer's output to NaN but keep the norm's intact. NaN then reveals any other
        # reader.
        results = {producer.path: producer.result * mx.nan, norm.path: norm.result}
        with hooked({path: layers[path] for path in results}, lambda call: results[call.path]):
            outputs = tree_flatten([forward(model, example)])
        return any(mx.isnan(x).any() for _, x in outputs if isinstance(x, mx.array))

    with identities() as identity, hooked(layers, record):
        forward(model, example)
    uses = Counter(call.path for call in calls)
    once = [call for call in calls if uses[call.path] == 1]
    producers = {output_of[call]: call for call in once if isinstance(call.layer, _AFFINE)}
    pairs = []
    for norm in once:
        producer = producers.get(input_of[norm])
        is_norm = isinstance(norm.layer, nn.BatchNorm)
        if producer and is_norm and not has_other_readers(producer, norm):
            pairs.append((producer.path, norm.path))
    return pairs


def _folded(layer: nn.Module, norm: nn.Module) -> dict[str, mx.array]:
    weight = layer["weight"]
    factors = norm.get("weight", 1.0) * mx.rsqrt(norm["running_var"].astype(mx.float32) + norm.eps)
    bias = (layer.get("bias", 0.0) - norm["running_mean"]) * factors + norm.get("bias", 0.0)
    scaled = weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
    return evaluated({"weight": scaled.astype(weight.dtype), "bias": bias.astype(weight.dtype)})


def _foldable_pairs(model: nn.Module, example: Any, forward: Forward) -> list[Pair]:
    """Find the pairs to fold, and warn about norms that cannot be folded."""
    with evaluating(model):
        if example is None:
            candidates = _neighbours(model)
        else:
            [batch] = listed_batches([example])
            candidates = _traced(model, batch, protecting_batches(forward))
    layers = leaves(model)
    pairs = [
        (path, norm)
        for path, norm in candidates
        if _is_affine(layers[path]) and "running_mean" in layers[norm]
    ]
    folded = {norm for _, norm in pairs}
    left = [p for p, layer in layers.items() if isinstance(layer, nn.BatchNorm) and p not in folded]
    if left:
        hint = "; an example input would show more" if example is None else ""
        Progress().warn(f"{some_of(left)} cannot be folded into a layer{hint}.")
    return pairs


def fuse_batch_norms(
    model: Model,
    example: Any = None,
    *,
    pairs: Sequence[Pair] | None = None,
    forward: Forward = call_model,
) -> Model:
    """Fold each BatchNorm's running statistics into the Linear or convolution before it, in place.

    The norm is replaced by an Identity. The model's outputs then match those of evaluation mode.

    Args:
        model: A module with float layers.
        example: One batch, used to trace which layer feeds each norm in any model. Without it, only
            neighbours in an `nn.Sequential` are found.
        pairs: The paths of the layers and their norms, to specify them yourself.
        forward: Takes the model and a batch. Use it if a plain call does not work.

    Returns:
        The same module.

    Raises:
        OptionError: One of `pairs` is not a float layer and a BatchNorm of its width.
    """
    layers = leaves(model)
    if pairs is None:
        pairs = _foldable_pairs(model, example, forward)
    for path, norm in pairs:
        statistics = layers.get(norm, {}).get("running_mean")
        is_pair = isinstance(layers.get(path), _AFFINE) and statistics is not None
        if not is_pair or len(statistics) != len(layers[path]["weight"]):
            raise OptionError(f"{path} and {norm} are not a float layer and its BatchNorm")
    for path, norm in pairs:
        dict.update(layers[path], _folded(layers[path], layers[norm]))
        layers[path]._reshaped = True
        become(layers[norm], nn.Identity())
    return model


@long_work()
def fuse_lora(model: Model, adapter: str | os.PathLike[str] | None = None) -> Model:
    """Merge LoRA (Hu et al., 2021, arXiv:2106.09685) into its base layers, in place.

    Args:
        model: The base model, or one that holds LoRA layers.
        adapter: A folder saved by mlx-lm or PEFT, for a float model. Without it, the model's own
            LoRA and DoRA layers are merged, and any quantized base layers become float.

    Returns:
        The same module.

    Raises:
        OptionError: There is nothing to merge, or the adapter changes the model's config.
        SourceError: The adapter cannot be read, or belongs to another model.
    """
    if adapter is None:
        wrapped = [x for x in model.modules() if "lora_a" in x and hasattr(x, "fuse")]
        if not wrapped:
            raise OptionError("the model has no LoRA layers; give the folder of an adapter")
        for module, fused in [(module, module.fuse(dequantize=True)) for module in wrapped]:
            become(module, fused.train(module.training))
        return model
    lazy = LazyModel.of(model)
    merged = Adapter(Folder(Path(adapter).expanduser())).merged(lazy.tensors, lazy.embeddings)
    if merged.settings:
        raise OptionError(
            f"the adapter changes {', '.join(merged.settings)}, so it needs another model than "
            "this; merge it by convert_model(adapter=...)"
        )
    arrays = evaluated({name: t.read().astype(t.dtype) for name, t in merged.tensors.items()})
    return model.load_weights(list(arrays.items()), strict=False)
