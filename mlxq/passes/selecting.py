"""Which layers of a model in memory get which scheme."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.nn as nn

from mlxq.arch.advice import protected_layers
from mlxq.nn._lazy_model import LazyModel
from mlxq.nn._modules import CONVOLUTIONS, leaves
from mlxq.nn._quantizing import LayerSchemes, record_of
from mlxq.plan.config import QuantizationConfig
from mlxq.plan.plan import Plan
from mlxq.plan.planner import Advice, direct_read_advice, plan_layers
from mlxq.plan.rules import Rule
from mlxq.runtime.errors import OptionError
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import some_of
from mlxq.tensor.scheme import Scheme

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


def plan_model(
    model: LazyModel,
    default: Scheme,
    rules: Sequence[Rule],
    batches: Sequence[Any],
    spare_output: bool,
    progress: Progress,
) -> Plan:
    advice = protected_layers(model.module, model.layers)
    if spare_output and (last := output_layer(model, batches)) in model.layers:
        advice[last] = Advice(None, "the output layer needs output_layer=True")
    advice |= direct_read_advice(model.schedule(batches).read_directly)
    shapes = {path: model.weight(path).shape for path in model.layers}
    plan = Plan(
        default, plan_layers(shapes, dict.fromkeys(shapes, Advice(default, "")), rules, advice)
    )
    asked = {rule.reason for rule in rules} | {a.reason for a in advice.values() if not a.binding}
    if shapes and not plan.quantized:
        reasons = "; ".join(dict.fromkeys(reason for _, reason in plan.exceptions()))
        raise OptionError(f"no layer would be quantized: {reasons}")
    for (scheme, reason), paths in plan.exceptions().items():
        if reason not in asked:
            progress.warn(f"{some_of(paths)}: {scheme or 'left in float'}, since {reason}.")
    return plan


def layer_schemes(layer: nn.Module, scheme: Scheme, config: QuantizationConfig) -> LayerSchemes:
    """What a layer's planned scheme means for its weight, its bias and its input."""
    if scheme.is_cast:
        return LayerSchemes(scheme, scheme if "bias" in layer else None)
    shape = layer["weight"].shape
    if scheme.block == "channel" and scheme.axis is None and len(shape) > 2:
        # An output channel is a filter of a convolution, and a row of one matrix of a stack.
        if isinstance(layer, CONVOLUTIONS):
            scheme = Scheme(scheme.dtype, "channel", scheme.symmetric, axis=0)
        else:
            scheme = Scheme(scheme.dtype, (1, 1, shape[-1]), scheme.symmetric)
    has_bias = config.biases and "bias" in layer and scheme.is_integer
    bias = Scheme(scheme.dtype, "tensor", scheme.symmetric) if has_bias else None
    return LayerSchemes(scheme if config.weights else None, bias, config._input_scheme())
