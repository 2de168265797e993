"""The steps that quantizing a model in memory shares with preparing it for training."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn._lazy_model import Forward, LazyModel, evaluating, listed_batches
from mlxq.nn._maybe import replace_in_place
from mlxq.nn._modules import leaves, parameter_name
from mlxq.nn._quantize import naming
from mlxq.nn._quantizing import (
    LayerSchemes,
    record_of,
)
from mlxq.nn._taps import Call, tapped
from mlxq.observers.ranges import fresh_observer
from mlxq.passes.gptq import gptq_layers
from mlxq.passes.probe import probe
from mlxq.passes.rounding import round_layers
from mlxq.passes.selecting import float_layers, layer_schemes, plan_model
from mlxq.plan.config import QuantizationConfig
from mlxq.runtime.errors import OptionError
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import some_of
from mlxq.tensor.checks import checked
from mlxq.tensor.quantized import QuantizedTensor, join_rows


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
