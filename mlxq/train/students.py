"""Students that are modules in memory, and what the loop of distillation asks of any student."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.engine.differentiable import gradient_on_any_stream
from mlxq.engine.model import Forward
from mlxq.nn._maybe import replace_in_place
from mlxq.nn._modules import deep_copy, leaves
from mlxq.nn._quantizing import dense_form, held_tensor, record_of
from mlxq.runtime.streams import evaluated, has_gpu, streams
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.train.parameters import Arrays, Grid, TrainableParams, tuned_floats

# (the student's logits, the teacher's) -> the loss's gradient for the student's, row by row
Pull = Callable[[mx.array, mx.array], mx.array]


class Student(Protocol):
    """`start` has the first values of the variables, which are what the optimizer moves."""

    start: Arrays
    momentum: float

    def learning_rate(self, steps: int) -> float: ...

    def outputs(self, variables: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        """With the values rounded as they will be stored."""

    def gradients(
        self, variables: Arrays, batches: Sequence[Any], wanted: Sequence[mx.array], pull: Pull
    ) -> Arrays:
        """The sum over the batches, of the mean over each one's positions."""

    def stored(self, variables: Arrays) -> Arrays:
        """As the student's own parameters."""


class FloatStudent:
    """Every trainable parameter is tuned."""

    momentum = 0.9

    def __init__(self, student: nn.Module, forward: Forward) -> None:
        self.working, self.forward = deep_copy(student), forward
        self._original: Arrays = dict(tree_flatten(student.trainable_parameters()))
        self.start = {name: array.astype(mx.float32) for name, array in self._original.items()}

    def learning_rate(self, steps: int) -> float:
        return 1e-3

    def tuned(self, variables: Arrays, rounded: bool = False) -> Arrays:
        return {
            k: a.astype(self._original[k].dtype) if rounded else a for k, a in variables.items()
        }

    def stored(self, variables: Arrays) -> Arrays:
        return self.tuned(variables, rounded=True)

    def with_parameters(self, arrays: Arrays) -> nn.Module:
        return self.working.load_weights(list(arrays.items()), strict=False)

    def outputs(self, variables: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        model = self.with_parameters(self.tuned(variables, rounded=True)).eval()
        return [evaluated(self.forward(model, batch)) for batch in batches]

    def gradients(
        self, variables: Arrays, batches: Sequence[Any], wanted: Sequence[mx.array], pull: Pull
    ) -> Arrays:
        def surrogate(variables: Arrays, batch: Any, target: mx.array) -> mx.array:
            # Training mode also turns off kernels that have no gradient.
            model = self.with_parameters(self.tuned(variables)).train()
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm):  # Its statistics are not among what is tuned.
                    layer.eval()
            logits = self.forward(model, batch).astype(mx.float32)
            return (mx.stop_gradient(pull(logits, target)) * logits).sum(-1).mean()

        parts = []
        for number, pair in enumerate(zip(batches, wanted, strict=True)):
            with mx.stream(streams()[number % len(streams())]):
                parts.append(gradient_on_any_stream(surrogate, variables, *pair))
        mx.eval(parts)
        return {k: sum((part[k] for part in parts), mx.zeros_like(v)) for k, v in variables.items()}


def _weight_scheme(layer: nn.Module) -> Scheme | None:
    record = record_of(layer)
    return record.weight.scheme if record and record.weight else None


class QuantizedStudent(FloatStudent):
    """Scales, biases and norms are tuned. Codes stay.

    The working copy is dense, so that it serves any scheme, and quantized activations too.
    """

    def __init__(self, student: nn.Module, forward: Forward) -> None:
        self.working, self.forward, layers = deep_copy(student), forward, leaves(student)
        for layer in filter(record_of, leaves(self.working).values()):
            replace_in_place(layer, dense_form(layer), quantized=False)
        if not has_gpu():
            self.working.set_dtype(mx.float32)
        on_grids = [p for p, x in layers.items() if (own := _weight_scheme(x)) and own.is_integer]
        self._tensors = {path: held_tensor(layers[path], "weight") for path in on_grids}
        self._on_kernels = {path for path in on_grids if "scales" in layers[path]}
        # Microscaled layers have no grid that can move, which leaves their own biases.
        original, grids = tuned_floats(layers, biases=not on_grids), {}
        for path, tensor in self._tensors.items():
            prefix = "" if path in self._on_kernels else "weight_"
            scales, biases = (parameter_name(path, prefix + k) for k in ("scales", "biases"))
            grids[path] = Grid(scales, biases, tensor.scheme)
            original |= {scales: tensor.scales, biases: tensor.biases}
        self._knobs = TrainableParams(original, grids)
        self.start = self._knobs.start

    def learning_rate(self, steps: int) -> float:
        # Adam moves every value at once, so the more there are, the less each may move.
        return min(2e-3, 0.3 / math.sqrt(sum(x.size for x in self.start.values()) + 1))

    def tuned(self, variables: Arrays, rounded: bool = False) -> Arrays:
        return self._knobs.tuned(variables, rounded)

    def _take(self, path: str, arrays: Arrays) -> QuantizedTensor:
        grid = self._knobs.grids[path]
        scales, biases = arrays.pop(grid.scales), arrays.pop(grid.biases)
        return replace(self._tensors[path], scales=scales, biases=biases)

    def stored(self, variables: Arrays) -> Arrays:
        arrays = super().stored(variables)
        for path in self._on_kernels:
            grid, tensor = self._knobs.grids[path], self._take(path, arrays).as_stock()
            arrays |= {grid.scales: tensor.scales, grid.biases: tensor.biases}
        return arrays

    def with_parameters(self, arrays: Arrays) -> nn.Module:
        arrays = dict(arrays)
        for path in self._tensors:
            arrays[parameter_name(path)] = self._take(path, arrays).dequantize()
        dtypes = {name: array.dtype for name, array in tree_flatten(self.working.parameters())}
        return super().with_parameters({k: a.astype(dtypes[k]) for k, a in arrays.items()})


def student_of(model: nn.Module, forward: Forward) -> Student:
    has_codes = any((s := _weight_scheme(layer)) and not s.is_cast for layer in model.modules())
    return (QuantizedStudent if has_codes else FloatStudent)(model, forward)
