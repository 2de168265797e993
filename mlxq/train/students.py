"""What distillation tunes in a student, and how those values become its parameters."""

import copy
import math
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.nn._maybe import replace_in_place
from mlxq.nn._modules import leaves
from mlxq.nn._quantizing import dense_form, held_tensor, record_of
from mlxq.runtime.streams import on_cpu
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

Arrays = dict[str, mx.array]


class FloatStudent:
    """Every trainable parameter is tuned."""

    learning_rate = 1e-3

    def __init__(self, student: nn.Module) -> None:
        self.working = copy.deepcopy(student)
        self.original: Arrays = dict(tree_flatten(student.trainable_parameters()))
        self.start = {name: array.astype(mx.float32) for name, array in self.original.items()}

    def tuned(self, variables: Arrays) -> Arrays:
        """The student's values for these values of what the optimizer moves."""
        return variables

    def rounded(self, variables: Arrays) -> Arrays:
        return {k: a.astype(self.original[k].dtype) for k, a in self.tuned(variables).items()}

    def stored(self, variables: Arrays) -> Arrays:
        """As the student's own parameters."""
        return self.rounded(variables)

    def with_parameters(self, arrays: Arrays) -> nn.Module:
        return self.working.load_weights(list(arrays.items()), strict=False)

    def in_training(self, variables: Arrays) -> nn.Module:
        """That mode also turns off kernels that have no gradient."""
        model = self.with_parameters(self.tuned(variables)).train()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm):  # Its statistics are not among what is tuned.
                layer.eval()
        return model


class _Grid:
    """A layer's integer weight, and the names of the parameters that hold its scales and biases."""

    def __init__(self, path: str, layer: nn.Module) -> None:
        self.path, self.tensor = path, held_tensor(layer, "weight")
        self.on_kernel = "scales" in layer
        prefix = "" if self.on_kernel else "weight_"
        self.scales, self.biases = (parameter_name(path, prefix + k) for k in ("scales", "biases"))

    def tuned(self, arrays: Arrays, variables: Arrays) -> Arrays:
        scales, biases, scheme = arrays[self.scales], arrays[self.biases], self.tensor.scheme
        middle = (2**scheme.bits - 1) / 2
        # The grid stretches by the same share of a step at any width.
        stretch = variables[self.scales] * 7.5 / middle
        if scheme.is_stock:  # About its middle, which moves too.
            biases = biases + scales * (4 * variables[self.biases] - middle * stretch)
        else:  # About zero, since such a scheme promises a zero point.
            biases = biases * (1 + stretch)
        return {self.scales: scales * (1 + stretch), self.biases: biases}

    def take(self, arrays: Arrays) -> QuantizedTensor:
        return replace(self.tensor, scales=arrays.pop(self.scales), biases=arrays.pop(self.biases))


def _weight_scheme(layer: nn.Module) -> Scheme | None:
    record = record_of(layer)
    return record.weight.scheme if record and record.weight else None


class QuantizedStudent(FloatStudent):
    """Scales, biases and norms are tuned, in steps relative to their own size. Codes stay.

    The working copy is dense: the gradient of `quantized_matmul` is far too slow on a CPU.
    """

    def __init__(self, student: nn.Module) -> None:
        self.working, layers = copy.deepcopy(student), leaves(student)
        for layer in filter(record_of, leaves(self.working).values()):
            replace_in_place(layer, dense_form(layer), quantized=False)
        if on_cpu():
            self.working.set_dtype(mx.float32)
        schemes = {path: _weight_scheme(layer) for path, layer in layers.items()}
        on_grids = [path for path, scheme in schemes.items() if scheme and scheme.is_integer]
        self._grids = [_Grid(path, layers[path]) for path in on_grids]
        self.original = {
            parameter_name(path, key): array
            for path, layer in layers.items()
            for key, array in layer.items()
            # Microscaled layers have no grid that can move, which leaves their own biases.
            if _is_norm(layer, key) or (key == "bias" and not self._grids)
            if isinstance(array, mx.array) and is_float(array.dtype)
        }
        for grid in self._grids:
            self.original |= {grid.scales: grid.tensor.scales, grid.biases: grid.tensor.biases}
        self.start = {name: mx.zeros(array.shape) for name, array in self.original.items()}
        # Adam moves every value at once, so the more there are, the less each may move.
        count = sum(array.size for array in self.start.values())
        self.learning_rate = min(2e-3, 0.3 / math.sqrt(count + 1))

    def tuned(self, variables: Arrays) -> Arrays:
        arrays = {name: array.astype(mx.float32) for name, array in self.original.items()}
        result = {k: a + variables[k] * mx.abs(a).mean() for k, a in arrays.items()}
        for grid in self._grids:
            result |= grid.tuned(arrays, variables)
        return result

    def stored(self, variables: Arrays) -> Arrays:
        arrays = self.rounded(variables)
        for grid in self._grids:
            tensor = grid.take(arrays).as_stock() if grid.on_kernel else grid.take(arrays)
            arrays |= {grid.scales: tensor.scales, grid.biases: tensor.biases}
        return arrays

    def with_parameters(self, arrays: Arrays) -> nn.Module:
        arrays = dict(arrays)
        for grid in self._grids:
            arrays[parameter_name(grid.path)] = grid.take(arrays).dequantize()
        dtypes = {name: array.dtype for name, array in tree_flatten(self.working.parameters())}
        return super().with_parameters({k: a.astype(dtypes[k]) for k, a in arrays.items()})


def _is_norm(layer: nn.Module, key: str) -> bool:
    return key in ("weight", "bias") and "norm" in type(layer).__name__.lower()


def student_of(model: nn.Module) -> FloatStudent:
    has_codes = any((s := _weight_scheme(layer)) and not s.is_cast for layer in model.modules())
    return (QuantizedStudent if has_codes else FloatStudent)(model)
