"""The steps that quantizing a model in memory shares with preparing it for training."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.arch.advice import protected_layers
from mlxq.engine.layers import float_layers, output_layer
from mlxq.engine.model import Forward, LazyModel, evaluating, listed_batches
from mlxq.engine.taps import Call, tapped
from mlxq.methods.gptq import gptq_layers
from mlxq.methods.method import round_layers
from mlxq.methods.statistics import probe
from mlxq.nn._maybe import replace_in_place
from mlxq.nn._modules import CONVOLUTIONS, leaves, parameter_name
from mlxq.nn._quantize import naming
from mlxq.nn._quantizing import (
    LayerSchemes,
    record_of,
)
from mlxq.observers.ranges import fresh_observer
from mlxq.plan.config import QuantizationConfig
from mlxq.plan.plan import Plan
from mlxq.plan.planner import Advice, direct_read_advice, plan_layers
from mlxq.plan.rules import Rule
from mlxq.runtime.errors import OptionError
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import some_of
from mlxq.tensor.checks import checked
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme


class Setup:
    """A model, its batches, and the schemes that a config gives its layers."""

    def __init__(
        self,
        module: nn.Module,
        config: QuantizationConfig,
        calibration: Iterable[Any] | None,
        forward: Forward,
        convolutions: bool,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"the model must be an nn.Module, not a {type(module).__name__}")
        self.config, self.progress = config, Progress()
        self.batches = [] if calibration is None else listed_batches(calibration)
        model = LazyModel.of(module, forward)
        layers = {p: x for p, x in float_layers(model).items() if convolutions or p in model.layers}
        # A layer that is reached by two paths is one layer.
        layers = dict({id(layer): (path, layer) for path, layer in layers.items()}.values())
        if not layers and not any(map(record_of, module.modules())):
            raise OptionError("the model has no layer that can be quantized")
        opaque = [
            p
            for p, x in leaves(module).items()
            if hasattr(x, "to_quantized") and p not in model.layers
        ]
        if opaque:
            self.progress.warn(f"{some_of(opaque)}: no `weight` matrix to solve; use nn.quantize.")
        self.model = replace(model, layers=layers)
        rules, spare_output = config._rules(), not config.output_layer
        with evaluating(module):
            plan = plan_model(
                self.model, config.scheme, rules, self.batches, spare_output, self.progress
            )
        self.schemes: dict[str, LayerSchemes] = {
            path: layer_schemes(layers[path], scheme, config)
            for path, scheme in plan.quantized.items()
        }

    def input_ranges(self) -> dict[str, mx.array]:
        """Static ranges. A layer that is only looked up has no input to quantize."""
        wanted = {path: s.inputs for path, s in self.schemes.items() if s.inputs}
        observers = {path: fresh_observer(self.config.activation_observer) for path in wanted}

        def observe(call: Call) -> Any:
            if not call.is_lookup:
                with naming(call.path, call.layer, "calibrate"):
                    observers[call.path].update(call.x)
            return call.run()

        layers = {path: self.model.layers[path] for path in wanted}
        with evaluating(self.model.module), tapped(layers, observe):
            for batch in self.batches:
                self.model.forward(self.model.module, batch)
        unseen = [path for path, observer in observers.items() if not observer.count]
        self.schemes |= {path: replace(self.schemes[path], inputs=None) for path in unseen}
        if idle := [path for path in unseen if not hasattr(layers[path], "as_linear")]:
            self.progress.warn(f"No batch reached {some_of(idle)}, whose inputs stay float.")
        return {p: mx.array(o.range(wanted[p])) for p, o in observers.items() if o.count}

    def solved_weights(self, method: str) -> dict[str, QuantizedTensor]:
        model, batches = self.model, self.batches
        schemes = {
            p: s.weight for p, s in self.schemes.items() if s.weight and not s.weight.is_cast
        }
        for path, scheme in schemes.items():
            if not scheme.is_stock or not (
                method == "rtn" or scheme.is_integer or self.config.scheme.is_integer
            ):
                raise OptionError(f"{method} cannot solve {path} as {scheme}; use MLX's own groups")
        weights = {path: checked(parameter_name(path), model.weight(path)) for path in schemes}
        rows = defaultdict(list)
        with evaluating(model.module):
            if method == "gptq":
                pieces = gptq_layers(model, weights, schemes, batches, self.progress)
            else:
                importance = (
                    None if method == "rtn" else probe(model, batches, self.progress).importance
                )
                pieces = round_layers(weights, schemes, importance)
            for piece in pieces:
                rows[piece.path].append(piece.rows)
        return {path: join_rows(rows[path], weights[path].shape) for path in schemes}

    def install(self, forms: Mapping[str, nn.Module]) -> None:
        for path, form in forms.items():
            replace_in_place(self.model.layers[path], form)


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
