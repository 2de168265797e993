"""A student whose codes stay packed in their files, and are unpacked a few rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.methods.distill.parameters import Arrays, Grid, TrainableParams
from mlxq.methods.distill.student import LossGradient
from mlxq.model.engine.backward import Backward, GradientRequest
from mlxq.model.engine.gradients import RowGradients
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.quality.divergence import map_positions
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.names import parameter_name
from mlxq.tensor.solvers.search import reciprocal

Sums = dict[str, np.ndarray]


def _on_grid(weight: LazyTensor, scales: mx.array, biases: mx.array) -> LazyTensor:
    """Return the weight that the stored codes give with other scales and biases."""

    def read(start: int, stop: int) -> mx.array:
        codes = stored_codes(weight, start, stop)
        return replace(codes, scales=scales[start:stop], biases=biases[start:stop]).dequantize()

    return LazyTensor(weight.shape, mx.float32, lambda: read)


def _zeros_like(parameters: Arrays) -> Sums:
    return {name: np.zeros(array.shape, np.float32) for name, array in parameters.items()}


def _add_grid_gradients(
    sums: Sums, parameters: Arrays, grids: Mapping[str, Grid], part: RowGradients
) -> None:
    """Convert the gradient of some rows of a weight into gradients of their scales and biases."""
    grid = grids[part.path]
    rows = mx.array(part.rows)
    ones = mx.ones(grid.scheme.group_size)
    gradient = part.gradient.reshape(-1, len(ones))  # [groups, group size]
    values = part.values.reshape(-1, len(ones))
    of_biases = (gradient @ ones).reshape(len(rows), -1)
    with_values = ((gradient * values) @ ones).reshape(len(rows), -1)
    # A code is (value - bias) / scale, so the codes need not be read again.
    of_scales = with_values - parameters[grid.biases][rows] * of_biases
    of_scales = evaluated(of_scales * reciprocal(parameters[grid.scales][rows]))
    sums[grid.scales][part.rows] += np.asarray(of_scales)
    sums[grid.biases][part.rows] += np.asarray(of_biases)


class StreamedNetwork:
    """Runs both passes with one layer's weight in memory."""

    def __init__(
        self, model: LazyModel, backward: Backward, schedule: Schedule, params: TrainableParams
    ) -> None:
        self._model = model
        self._backward = backward
        self._schedule = schedule
        self._params = params

    def _tensors(self, parameters: Arrays) -> dict[str, LazyTensor]:
        tensors = {name: LazyTensor.of(parameters[name]) for name in self._params.floats}
        for path, grid in self._params.grids.items():
            scales, biases = evaluated((parameters[grid.scales], parameters[grid.biases]))
            tensors[parameter_name(path)] = _on_grid(self._model.weight(path), scales, biases)
        return self._model.tensors | tensors

    def outputs(self, parameters: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        model = replace(self._model, tensors=self._tensors(parameters))
        return run_streamed(model, batches, self._schedule)

    def gradients(
        self,
        parameters: Arrays,
        batches: Sequence[Any],
        targets: Sequence[mx.array],
        loss_gradient: LossGradient,
    ) -> Arrays:
        grids = self._params.grids
        tensors = self._tensors(parameters)
        floats = evaluated({name: parameters[name] for name in self._params.floats})

        def batch_gradients(pair: tuple[Any, mx.array]) -> Sums:
            batch, target = pair

            def cotangent(logits: mx.array) -> mx.array:
                share = logits.shape[-1] / logits.size  # The weight of one position in the mean.
                return map_positions(lambda *rows: share * loss_gradient(*rows), logits, target)

            sums = _zeros_like(parameters)
            observe = partial(_add_grid_gradients, sums, parameters, grids)
            request = GradientRequest(grids, observe, floats)
            of_floats = self._backward(batch, cotangent, request, tensors)
            return sums | {name: np.array(gradient) for name, gradient in of_floats.items()}

        totals = _zeros_like(parameters)
        for sums in parallel_map(batch_gradients, zip(evaluated(batches), targets, strict=True)):
            for name in totals:
                totals[name] += sums.pop(name)
        return {name: mx.array(totals.pop(name)) for name in parameters}

    def stored(self, parameters: Arrays) -> Arrays:
        return parameters
