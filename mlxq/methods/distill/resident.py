"""A student that is a module in memory, which MLX differentiates directly."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.methods.distill.parameters import Arrays, Grid, TrainableParams, tunable_floats
from mlxq.methods.distill.student import LossGradient, Student, loss_gradients
from mlxq.model.engine.model import Forward
from mlxq.nn.maybe_quantized import replace_in_place
from mlxq.nn.module_tree import deep_copy, leaves
from mlxq.nn.quantized_forms import dense_form, held_tensor, record_of
from mlxq.runtime.streams import evaluated, has_gpu
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

_RATE_FOR_FLOATS = 1e-3


@dataclass(frozen=True)
class _QuantizedWeight:
    """A layer's codes and its grid's names. `on_kernels` means that MLX can run it packed."""

    tensor: QuantizedTensor
    grid: Grid
    on_kernels: bool

    def on_grid(self, parameters: Arrays) -> QuantizedTensor:
        scales = parameters[self.grid.scales]
        return replace(self.tensor, scales=scales, biases=parameters[self.grid.biases])


class ResidentNetwork:
    """A dense working copy of the module, which supports any scheme and quantized activations."""

    def __init__(
        self, module: nn.Module, forward: Forward, weights: Mapping[str, _QuantizedWeight]
    ) -> None:
        self._module = module
        self._forward = forward
        self._weights = weights
        self._dtypes = {name: array.dtype for name, array in tree_flatten(module.parameters())}

    def _load(self, parameters: Arrays) -> nn.Module:
        arrays = dict(parameters)
        for path, weight in self._weights.items():
            arrays[parameter_name(path)] = weight.on_grid(parameters).dequantize()
            del arrays[weight.grid.scales], arrays[weight.grid.biases]
        typed = [(name, array.astype(self._dtypes[name])) for name, array in arrays.items()]
        return self._module.load_weights(typed, strict=False)

    def outputs(self, parameters: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        module = self._load(parameters).eval()
        return [evaluated(self._forward(module, batch)) for batch in batches]

    def gradients(
        self,
        parameters: Arrays,
        batches: Sequence[Any],
        targets: Sequence[mx.array],
        loss_gradient: LossGradient,
    ) -> Arrays:
        def logits(parameters: Arrays, batch: Any) -> mx.array:
            # Training mode also turns off kernels that have no gradient.
            module = self._load(parameters).train()
            for layer in module.modules():
                if isinstance(layer, nn.BatchNorm):  # Its running statistics are not tuned.
                    layer.eval()
            return self._forward(module, batch)

        return loss_gradients(logits, parameters, batches, targets, loss_gradient)

    def stored(self, parameters: Arrays) -> Arrays:
        arrays = dict(parameters)
        for weight in self._weights.values():
            if weight.on_kernels:
                tensor = weight.on_grid(parameters).as_stock()
                arrays[weight.grid.scales] = tensor.scales
                arrays[weight.grid.biases] = tensor.biases
        return arrays


def _weight_scheme(layer: nn.Module) -> Scheme | None:
    record = record_of(layer)
    return record.weight.scheme if record and record.weight else None


def _integer_weights(layers: Mapping[str, nn.Module]) -> dict[str, _QuantizedWeight]:
    weights = {}
    for path, layer in layers.items():
        scheme = _weight_scheme(layer)
        if not (scheme and scheme.is_integer):
            continue
        tensor = held_tensor(layer, "weight")
        on_kernels = "scales" in layer
        prefix = parameter_name(path, "" if on_kernels else "weight_")
        grid = Grid(f"{prefix}scales", f"{prefix}biases", tensor.scheme)
        weights[path] = _QuantizedWeight(tensor, grid, on_kernels)
    return weights


def _float_student(module: nn.Module, forward: Forward) -> Student:
    original = dict(tree_flatten(module.trainable_parameters()))
    working = deep_copy(module)
    working.load_weights(
        [(name, x.astype(mx.float32)) for name, x in original.items()], strict=False
    )
    params = TrainableParams(original, {}, relative=False)
    return Student(params, ResidentNetwork(working, forward, {}), lambda _: _RATE_FOR_FLOATS)


def _quantized_student(module: nn.Module, forward: Forward) -> Student:
    working = deep_copy(module)
    for layer in filter(record_of, leaves(working).values()):
        replace_in_place(layer, dense_form(layer), quantized=False)
    if not has_gpu():
        working.set_dtype(mx.float32)

    layers = leaves(module)
    weights = _integer_weights(layers)
    # Microscaled layers have no tunable grid, so tune their layer biases instead.
    original = tunable_floats(layers, biases=not weights)
    for weight in weights.values():
        original[weight.grid.scales] = weight.tensor.scales
        original[weight.grid.biases] = weight.tensor.biases
    params = TrainableParams(original, {path: weight.grid for path, weight in weights.items()})

    # Adam moves all the values at once, so with more values, each must move less.
    count = sum(array.size for array in original.values())
    rate = min(2e-3, 0.3 / math.sqrt(count + 1))
    return Student(params, ResidentNetwork(working, forward, weights), lambda _: rate)


def resident_student(module: nn.Module, forward: Forward) -> Student:
    """Tune a quantized module's scales, biases and norms, or all of any other's parameters."""
    schemes = map(_weight_scheme, module.modules())
    if any(scheme and not scheme.is_cast for scheme in schemes):
        return _quantized_student(module, forward)
    return _float_student(module, forward)
