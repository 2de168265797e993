"""Turning a `QuantizationConfig` into a plan for a module in memory, and ranges for its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.advice import take_inventory
from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.layers import float_layers, output_layer
from mlxq.model.engine.model import Forward, LazyModel, evaluating
from mlxq.nn.module_tree import CONVOLUTIONS, is_hidden, leaves
from mlxq.nn.quantize_layers import naming
from mlxq.nn.quantized_forms import LayerSchemes, record_of
from mlxq.plan.config import QuantizationConfig
from mlxq.plan.plan import Plan
from mlxq.plan.planner import make_plan
from mlxq.plan.request import Advice, Request
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError, Progress, some_of
from mlxq.tasks.task import Task
from mlxq.tensor.observers.ranges import fresh_observer
from mlxq.tensor.scheme import Scheme


def resident_model(
    module: nn.Module, forward: Forward, convolutions: bool, progress: Progress
) -> LazyModel:
    """Return the module as a lazy model, with just the layers that are still to be quantized."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not a {type(module).__name__}")
    model = LazyModel.of(module, forward)
    layers = {p: x for p, x in float_layers(model).items() if convolutions or p in model.layers}
    # A layer that is reachable by two paths counts once.
    layers = dict({id(layer): (path, layer) for path, layer in layers.items()}.values())
    if not layers and not any(map(record_of, module.modules())):
        raise OptionError("the model has no layer that can be quantized")
    quantizable = (path for path, x in leaves(module).items() if hasattr(x, "to_quantized"))
    if opaque := [p for p in quantizable if p not in model.layers and not is_hidden(p)]:
        progress.warn(f"{some_of(opaque)}: no `weight` matrix to solve; use nn.quantize.")
    ties = {head: table for head, table in model.ties.items() if {head, table} <= layers.keys()}
    return replace(model, layers=layers, ties=ties)


def plan_module(
    model: LazyModel,
    config: QuantizationConfig,
    rules: Sequence[Rule],
    batches: Sequence[Any],
    progress: Progress,
    task: Task | None = None,
) -> Plan:
    """Return the plan, and warn about each layer that does not get the requested scheme.

    The batches are used to trace the model. Without any, the task's example is used.
    """
    with evaluating(model.module):
        inventory = task.inventory(model) if task else take_inventory(model, batches)
        last = None if config.output_layer else output_layer(model, batches)
    advice = dict(inventory.advice)
    if last in model.layers and not (last in advice and advice[last].binding):
        advice[last] = Advice(None, "the output layer needs output_layer=True")
    # Only a stock checkpoint is opened by a loader that ties layers again.
    schemes = (config.scheme, *(rule.scheme for rule in rules if rule.scheme))
    ties = model.ties if last is None and all(scheme.is_stock for scheme in schemes) else {}
    plan = make_plan(replace(inventory, advice=advice, ties=ties), Request(config.scheme, rules))
    asked = {rule.reason for rule in rules} | {a.reason for a in advice.values() if not a.binding}
    for (scheme, reason), paths in plan.exceptions().items():
        if reason not in asked:
            progress.warn(f"{some_of(paths)}: {scheme or 'left in float'}, since {reason}.")
    return plan


def _layer_schemes(layer: nn.Module, scheme: Scheme, config: QuantizationConfig) -> LayerSchemes:
    """Derive the schemes of a layer's weight, bias and input from its planned scheme."""
    if scheme.is_cast:
        return LayerSchemes(scheme, scheme if "bias" in layer else None)
    shape = layer["weight"].shape
    if scheme.block == "channel" and scheme.axis is None and len(shape) > 2:
        # An output channel is one filter of a convolution, or one row of a matrix in a stack.
        if isinstance(layer, CONVOLUTIONS):
            scheme = Scheme(scheme.dtype, "channel", scheme.symmetric, axis=0)
        else:
            scheme = Scheme(scheme.dtype, (1, 1, shape[-1]), scheme.symmetric)
    has_bias = config.biases and "bias" in layer and scheme.is_integer
    bias = Scheme(scheme.dtype, "tensor", scheme.symmetric) if has_bias else None
    return LayerSchemes(scheme if config.weights else None, bias, config._input_scheme())


def schemes_and_ranges(
    model: LazyModel,
    plan: Plan,
    batches: Sequence[Any],
    config: QuantizationConfig,
    progress: Progress,
) -> tuple[dict[str, LayerSchemes], dict[str, mx.array]]:
    """Return each layer's schemes and static ranges. An input that no batch reached stays float."""
    schemes = {p: _layer_schemes(model.layers[p], s, config) for p, s in plan.quantized.items()}
    if config.activations != "static" or not batches:
        return schemes, {}
    kind = config.activation_observer
    observers = {
        path: fresh_observer(kind)
        for path, layer_schemes in schemes.items()
        if layer_schemes.inputs
    }
    layers = {path: model.layers[path] for path in observers}

    def observe(call: LayerCall) -> Any:
        if not call.is_lookup:
            with naming(call.path, call.layer, "calibrate"):
                observers[call.path].update(call.x)
        return call.run()

    with evaluating(model.module), hooked(layers, observe):
        for batch in batches:
            model.forward(model.module, batch)
    unseen = [path for path, observer in observers.items() if not observer.count]
    if idle := [path for path in unseen if not hasattr(layers[path], "as_linear")]:
        progress.warn(f"No batch reached {some_of(idle)}, whose inputs stay float.")
    ranges = {p: mx.array(o.range(schemes[p].inputs)) for p, o in observers.items() if o.count}
    return schemes | {path: replace(schemes[path], inputs=None) for path in unseen}, ranges
