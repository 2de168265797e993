"""A teacher and a student whose weights all stay on the GPU, so a step needs only one wait."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.methods.distill.parameters import Arrays, TrainableParams
from mlxq.methods.distill.student import LossGradient, loss_gradients
from mlxq.model.engine.gradients import with_inputs
from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.model.engine.tape import float_arrays
from mlxq.nn.module_tree import deep_copy, for_gradients
from mlxq.runtime.streams import evaluated, launched
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.quantized import QuantizedTensor

# Takes a layer's tuned scales and biases, if it has any, and returns its weight.
Weight = Callable[..., mx.array]

# The backward pass keeps about this many arrays the size of each layer's output.
_KEPT_OUTPUTS = 4
# While a layer is differentiated, it has this many float32 copies.
_COPIES_OF_A_LAYER = 4


def _decoded(codes: QuantizedTensor, shape: tuple[int, ...], *grid: mx.array) -> mx.array:
    tuned = replace(codes, scales=grid[0], biases=grid[1]) if grid else codes
    return tuned.dequantize().reshape(shape)


def _loaded(weight: LazyTensor) -> Weight:
    """Load a weight in the form that it is stored in."""
    if weight.encoding and weight.encoding.read:
        return partial(_decoded, stored_codes(weight, 0, weight.rows)._evaluated(), weight.shape)
    return partial(evaluated(weight.read()).astype, mx.float32)


def _stored_bytes(weight: LazyTensor) -> int:
    encoding = weight.encoding
    if encoding is None:
        return weight.size * weight.dtype.size
    return weight.size * (encoding.bits + 1) // 8 if encoding.read else 4 * weight.size


def memory_on_device(teacher: LazyModel, student: LazyModel, batches: Sequence[Any]) -> int:
    """Estimate the memory for both models and a step on these batches, from shapes alone."""
    outputs = 0

    def measure(call: LayerCall) -> Any:
        nonlocal outputs
        result = teacher.traced(call)
        outputs += sum(array.size for array in float_arrays(result))
        return result

    with hooked(teacher.layers, measure):
        for batch in batches:
            teacher.forward(teacher.module, batch)
    weights = [model.weight(path) for model in (teacher, student) for path in model.layers]
    floats = _KEPT_OUTPUTS * outputs + _COPIES_OF_A_LAYER * max(x.size for x in weights)
    return sum(map(_stored_bytes, weights)) + mx.float32.size * floats


@dataclass(frozen=True)
class DeviceModel:
    """Runs in float32. A weight is decoded when it is used, and again for its gradient."""

    model: LazyModel
    module: nn.Module
    weights: Mapping[str, Weight]

    @classmethod
    def of(cls, model: LazyModel, schedule: Schedule) -> "DeviceModel":
        with model.holding(schedule):
            module = for_gradients(deep_copy(model.module))
        return cls(model, module, {path: _loaded(model.weight(path)) for path in schedule.order})

    def logits(self, batch: Any, grids: Mapping[str, Sequence[mx.array]]) -> mx.array:
        def run(call: LayerCall) -> Any:
            def layer(floats: list[mx.array], grid: Sequence[mx.array]) -> Any:
                return with_inputs(call, floats).run(weight=self.weights[call.path](*grid))

            inputs = float_arrays((call.args, call.kwargs))
            return mx.checkpoint(layer)(inputs, grids.get(call.path, ()))

        layers = {path: x for path, x in self.module.named_modules() if path in self.weights}
        with hooked(layers, run):
            return self.model.forward(self.module, batch)

    def __call__(self, batches: Sequence[Any]) -> list[mx.array]:
        return launched([self.logits(batch, {}) for batch in batches])


@dataclass(frozen=True)
class DeviceNetwork:
    """A student's `Network`."""

    model: DeviceModel
    params: TrainableParams

    def _logits(self, parameters: Arrays, batch: Any) -> mx.array:
        floats = [(name, parameters[name].astype(mx.float32)) for name in self.params.floats]
        self.model.module.load_weights(floats, strict=False)
        grids = self.params.grids.items()
        tuned = {path: (parameters[x.scales], parameters[x.biases]) for path, x in grids}
        return self.model.logits(batch, tuned)

    def outputs(self, parameters: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        return evaluated([self._logits(parameters, batch) for batch in batches])

    def gradients(
        self,
        parameters: Arrays,
        batches: Sequence[Any],
        targets: Sequence[mx.array],
        loss_gradient: LossGradient,
    ) -> Arrays:
        return loss_gradients(self._logits, parameters, batches, targets, loss_gradient)

    def stored(self, parameters: Arrays) -> Arrays:
        return parameters
