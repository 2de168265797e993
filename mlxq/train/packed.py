"""A student whose codes stay packed in their files, and are unpacked a run of rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.engine.backward import Backward, Wanted
from mlxq.engine.gradients import RowGradients
from mlxq.engine.lockstep import run_streamed
from mlxq.engine.model import LazyModel
from mlxq.nn._modules import leaves
from mlxq.quality.divergence import by_positions
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.solvers.search import reciprocal
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.names import parameter_name
from mlxq.train.parameters import Arrays, Grid, TrainableParams, tuned_floats
from mlxq.train.students import Pull

# Adam's noise is a random walk, so in a long run the rate falls with the root of the steps.
_STEPS_AT_THAT_RATE = 64
# (rate, momentum). Where layers already make up for each other's errors, little is left to
# gain in any one direction, and momentum overshoots. Elsewhere it pays.
_BOLD, _CAREFUL = (7.5e-4, 0.9), (6e-4, 0.0)


def _regridded(weight: LazyTensor, scales: mx.array, biases: mx.array) -> LazyTensor:
    def read(start: int, stop: int) -> mx.array:
        codes = stored_codes(weight, start, stop)
        return replace(codes, scales=scales[start:stop], biases=biases[start:stop]).dequantize()

    return LazyTensor(weight.shape, mx.float32, lambda: read)


class PackedStudent:
    """Scales, biases and norms are tuned. `batch` shows how the model runs.

    In a `compensated` model, each layer was fitted to the errors of those before it.
    """

    def __init__(self, model: LazyModel, batch: Any, compensated: bool = False) -> None:
        self._rate, self.momentum = _CAREFUL if compensated else _BOLD
        self._model, self._backward = model, Backward(model, batch)
        self._schedule, grids = model.schedule([batch]), {}
        names = tuned_floats(leaves(model.module), biases=False).keys() & model.tensors.keys()
        original = {name: evaluated(model.tensors[name].read()) for name in sorted(names)}
        for path in self._schedule.order:
            weight = model.weight(path)
            if weight.encoding and (scheme := weight.encoding.scheme) and scheme.is_integer:
                grid = grids[path] = Grid(f"{path}.scales", f"{path}.biases", scheme)
                codes = stored_codes(weight, 0, weight.rows)
                original |= evaluated({grid.scales: codes.scales, grid.biases: codes.biases})
        self._knobs = TrainableParams(original, grids)
        self.start = self._knobs.start

    def learning_rate(self, steps: int) -> float:
        return self._rate / math.sqrt(max(1, steps / _STEPS_AT_THAT_RATE))

    def _tensors(self, arrays: Arrays) -> dict[str, LazyTensor]:
        tensors = {name: LazyTensor.of(arrays[name]) for name in self._knobs.floats}
        for path, grid in self._knobs.grids.items():
            own = evaluated((arrays[grid.scales], arrays[grid.biases]))
            tensors[parameter_name(path)] = _regridded(self._model.weight(path), *own)
        return self._model.tensors | tensors

    def stored(self, variables: Arrays) -> Arrays:
        return self._knobs.tuned(variables, rounded=True)

    def outputs(self, variables: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        model = replace(self._model, tensors=self._tensors(self.stored(variables)))
        return run_streamed(model, batches, self._schedule)

    def gradients(
        self, variables: Arrays, batches: Sequence[Any], wanted: Sequence[mx.array], pull: Pull
    ) -> Arrays:
        arrays, grids = self._knobs.tuned(variables), self._knobs.grids
        tensors, floats = (
            self._tensors(arrays),
            evaluated({k: arrays[k] for k in self._knobs.floats}),
        )

        def of_batch(job: tuple[Any, mx.array]) -> dict[str, np.ndarray]:
            batch, target = job
            sums = {name: np.zeros(x.shape, np.float32) for name, x in arrays.items()}

            def observe(found: RowGradients) -> None:
                grid, rows = grids[found.path], mx.array(found.rows)
                ones = mx.ones(grid.scheme.group_size)
                pulls, values = (x.reshape(-1, len(ones)) for x in (found.gradient, found.values))
                of_bias, of_values = (
                    (x @ ones).reshape(len(rows), -1) for x in (pulls, pulls * values)
                )
                # A value is scale * code + bias, so the codes need not be read again.
                of_scale = of_values - arrays[grid.biases][rows] * of_bias
                of_scale = evaluated(of_scale * reciprocal(arrays[grid.scales][rows]))
                sums[grid.scales][found.rows] += np.asarray(of_scale)
                sums[grid.biases][found.rows] += np.asarray(of_bias)

            def pulled(logits: mx.array) -> mx.array:
                share = logits.shape[-1] / logits.size
                return by_positions(lambda *rows: share * pull(*rows), logits, target)

            found = self._backward(batch, pulled, Wanted(grids, observe, floats), tensors)
            return sums | {name: np.array(x) for name, x in found.items()}

        totals = {name: np.zeros(x.shape, np.float32) for name, x in arrays.items()}
        for sums in parallel_map(of_batch, zip(evaluated(batches), wanted, strict=True)):
            for name in totals:
                totals[name] += sums.pop(name)

        def linear(variables: Arrays) -> mx.array:
            tuned = self._knobs.tuned(variables)
            return sum((tuned[name] * mx.array(totals.pop(name))).sum() for name in tuned)

        return mx.grad(linear)(variables)
