"""Quantizing a model in memory, after training or during it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn._lazy_model import Forward, LazyModel, call_model, evaluating, listed_batches
from mlxq.nn._maybe import bare, replace_in_place
from mlxq.nn._modules import leaves, parameter_name
from mlxq.nn._quantize import naming
from mlxq.nn._quantizing import (
    FakeQuantizedLayer,
    LayerSchemes,
    held_tensor,
    observed_tensors,
    record_of,
    with_tensors,
)
from mlxq.nn._taps import Call, tapped
from mlxq.observers.ranges import fresh_observer
from mlxq.passes.gptq import gptq_layers
from mlxq.passes.probe import probe
from mlxq.passes.rounding import METHODS, round_layers
from mlxq.passes.selecting import float_layers, layer_schemes, plan_model
from mlxq.plan.config import Precision, QuantizationConfig
from mlxq.runtime.errors import OptionError, QuantizationError
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import choices, some_of
from mlxq.tensor.checks import checked
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme


class _Setup:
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
            if not scheme.is_stock or (method != "rtn" and not scheme.is_integer):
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


def _stock_config(
    bits: int | None, group_size: int | None, layers: Mapping[str, Precision] | Sequence[str]
) -> QuantizationConfig:
    if not isinstance(layers, Mapping):
        layers = {rule.rpartition("=")[0]: rule.rpartition("=")[2] for rule in layers}
    scheme = Scheme.for_mlx(bits, group_size)
    return QuantizationConfig(scheme.dtype, scheme.block, output_layer=True, layers=layers)


def quantize_model(
    model: nn.Module,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    method: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    layers: Mapping[str, Precision] | Sequence[str] = (),
    forward: Forward = call_model,
) -> nn.Module:
    """Quantize any module in place, and return it. After a failure it is as it was.

    Args:
        config: For any scheme, and for biases and activations. Without it, the model gets MLX's
            own groups as the converter makes them, from `bits`, `group_size` and `layers`.
        calibration: Batches, each an array, a tuple of arguments or a dict of them.
        method: `imatrix`, `gptq` or `rtn`. The default is the config's observer; without a config,
            `imatrix` if there is calibration and `rtn` if not.
        forward: Takes the model and a batch, where a plain call will not do.
    """
    if config is None:
        config = _stock_config(bits, group_size, layers)
        method = method or ("rtn" if calibration is None else "imatrix")
    elif bits or group_size or layers:
        raise OptionError("with a config, set the type, the block and the layers there")
    if method not in (None, *METHODS):
        raise OptionError(f"unknown method {method!r}; choose from {choices(METHODS)}")
    static = config.activations == "static"
    if calibration is None and (static or method in ("imatrix", "gptq")):
        raise OptionError(
            f"{'static activations need' if static else f'{method} needs'} calibration="
        )
    setup = _Setup(model, config, calibration, forward, convolutions=method is None)
    ranges = setup.input_ranges() if static else {}
    try:
        solved = setup.solved_weights(method) if method else {}
    except FloatingPointError as error:
        raise QuantizationError(f"cannot calibrate: {error}") from None
    forms = {}
    for path, schemes in setup.schemes.items():
        with naming(path, layer := bare(setup.model.layers[path]), "quantize"):
            rest = replace(schemes, weight=None) if path in solved else schemes
            tensors = observed_tensors(layer, rest, fresh_observer(config.observer))
            tensors |= {"weight": solved[path]} if path in solved else {}
            forms[path] = with_tensors(layer, tensors, schemes.inputs, ranges.get(path))
            mx.eval(forms[path].parameters())
    setup.install(forms)
    return model


def quantized_tensors(model: nn.Module) -> dict[str, QuantizedTensor]:
    """Each quantized weight and bias by its parameter's path, such as `layers.0.weight`."""
    return {
        parameter_name(path, key): held_tensor(layer, key)
        for path, layer in leaves(model).items()
        for key in ("weight", "bias")
        if getattr(record_of(layer), key, None)
    }


def prepare_qat(
    model: nn.Module,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    forward: Forward = call_model,
) -> nn.Module:
    """Make the model compute with quantized values while its float parameters stay trainable.

    Static input ranges start from `calibration` or else from the first batch, and follow a moving
    average in training mode. Changes the model in place, and returns it.
    """
    config = config or QuantizationConfig()
    setup = _Setup(model, config, calibration, forward, convolutions=True)
    static = config.activations == "static"
    ranges = setup.input_ranges() if static and setup.batches else {}
    forms = {}
    for path, schemes in setup.schemes.items():
        layer = bare(setup.model.layers[path])
        ends = ranges.get(path, mx.zeros(2)) if static and schemes.inputs else None
        forms[path] = FakeQuantizedLayer(layer, schemes, fresh_observer(config.observer), ends)
    setup.install(forms)
    return model


def convert_qat(model: nn.Module) -> nn.Module:
    """Pack a prepared model's weights, in place. It gives the outputs that it gave in training."""
    prepared = {p: x for p, x in leaves(model).items() if isinstance(x, FakeQuantizedLayer)}
    if not prepared:
        raise OptionError("the model has no layer from prepare_qat")
    forms = {}
    for path, layer in prepared.items():
        with naming(path, layer, "convert"):
            forms[path] = layer.converted()
    for path, form in forms.items():
        replace_in_place(prepared[path], form)
    return model
