"""What distillation tunes in a student, and how those values become its parameters."""

import copy
import math

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.nn._modules import is_packed, leaves, parameter_name
from mlxq.nn._quantize import dequantize
from mlxq.runtime.streams import on_cpu
from mlxq.tensor.packing import unpack

Arrays = dict[str, mx.array]


class FloatStudent:
    """Every trainable parameter is tuned."""

    learning_rate = 1e-3

    def __init__(self, student: nn.Module) -> None:
        self.working = copy.deepcopy(student)
        self.original: Arrays = dict(tree_flatten(student.trainable_parameters()))
        self.start = {name: array.astype(mx.float32) for name, array in self.original.items()}

    def tuned(self, variables: Arrays) -> Arrays:
        """The student's parameters for these values of what the optimizer moves."""
        return variables

    def stored(self, variables: Arrays) -> Arrays:
        return {k: a.astype(self.original[k].dtype) for k, a in self.tuned(variables).items()}

    def with_parameters(self, arrays: Arrays) -> nn.Module:
        return self.working.load_weights(list(arrays.items()), strict=False)


class QuantizedStudent(FloatStudent):
    """Scales, biases and norms are tuned, in steps relative to their own size. Codes stay.

    The working copy is dense: the gradient of `quantized_matmul` is far too slow on a CPU.
    """

    def __init__(self, student: nn.Module) -> None:
        self.working = dequantize(copy.deepcopy(student))
        if on_cpu():
            self.working.set_dtype(mx.float32)
        self._grids = {p: x for p, x in leaves(student).items() if is_packed(x) and "biases" in x}
        self.original = {
            parameter_name(path, key): array
            for path, layer in leaves(student).items()
            for key, array in layer.items()
            if isinstance(array, mx.array)
            and (key in ("scales", "biases") if path in self._grids else _is_norm(layer, key))
        }
        self.start = {name: mx.zeros(array.shape) for name, array in self.original.items()}
        # Adam moves every value at once, so the more there are, the less each may move.
        count = sum(array.size for array in self.start.values())
        self.learning_rate = min(2e-3, 0.3 / math.sqrt(count + 1))

    def tuned(self, variables: Arrays) -> Arrays:
        arrays = {name: array.astype(mx.float32) for name, array in self.original.items()}
        result = {k: a + variables[k] * mx.abs(a).mean() for k, a in arrays.items()}
        for path, layer in self._grids.items():
            scales, biases = (parameter_name(path, key) for key in ("scales", "biases"))
            middle = (2**layer.bits - 1) / 2
            # The grid stretches about its middle, and by the same share of a step at any width.
            stretch = variables[scales] * 7.5 / middle
            result[scales] = arrays[scales] * (1 + stretch)
            shift = 4 * variables[biases] - middle * stretch
            result[biases] = arrays[biases] + arrays[scales] * shift
        return result

    def with_parameters(self, arrays: Arrays) -> nn.Module:
        arrays = dict(arrays)
        for path, layer in self._grids.items():
            scales, biases = (arrays.pop(parameter_name(path, k)) for k in ("scales", "biases"))
            shape = (*scales.shape[:-1], scales.shape[-1] * layer.group_size)
            codes = unpack(layer["weight"].view(mx.uint8), layer.bits, shape)
            groups = codes.reshape(*scales.shape, -1).astype(mx.float32)
            weight = groups * scales[..., None] + biases[..., None]
            arrays[parameter_name(path)] = weight.reshape(shape)
        dtypes = {name: array.dtype for name, array in tree_flatten(self.working.parameters())}
        return super().with_parameters({k: a.astype(dtypes[k]) for k, a in arrays.items()})


def _is_norm(layer: nn.Module, key: str) -> bool:
    return key in ("weight", "bias") and "norm" in type(layer).__name__.lower()
