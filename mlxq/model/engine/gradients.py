"""One layer's part of a backward pass, a run of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from mlxq.model.engine.experts import expert_runs, sorted_routes
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import rows_looked_up, weight_parts
from mlxq.model.engine.tape import detached, float_arrays, replace_floats
from mlxq.tensor.lazy import LazyTensor


@dataclass(frozen=True)
class RowGradients:
    """Some `rows` of a layer's weight: their `values`, and the `gradient` from one call."""

    path: str
    rows: np.ndarray
    values: mx.array
    gradient: mx.array


Observe = Callable[[RowGradients], None]


def with_inputs(call: LayerCall, floats: list[mx.array]) -> LayerCall:
    args, kwargs = replace_floats((call.args, call.kwargs), floats)
    return replace(call, args=args, kwargs=kwargs)


def _part_gradients(
    call: LayerCall, arrays: dict[str, mx.array], cotangent: mx.array
) -> list[mx.array]:
    """Return the gradient of a part of the weight, and then that of each float input."""
    weight = arrays["weight"]
    inputs = float_arrays((call.args, call.kwargs))
    if call.is_plain:  # MLX's own gradient of the weight comes transposed, and is slow to read.
        rows = cotangent.reshape(-1, len(weight))
        return [rows.T @ call.samples()[0], (rows @ weight).reshape(call.x.shape)]

    def run(weight: mx.array, *inputs: mx.array) -> mx.array:
        return with_inputs(call, list(inputs)).run(**arrays | {"weight": weight})

    gradients = mx.vjp(run, [weight, *inputs], [cotangent])[1]
    if call.is_sorted:
        gradients[1:] = mx.vjp(partial(call.by_expert, **arrays), inputs, [cotangent])[1]
    return gradients


def layer_gradients(
    call: LayerCall, weight: LazyTensor, cotangent: mx.array, observe: Observe | None
) -> list[mx.array]:
    """Return the cotangents of the float inputs, and pass the weight's gradient to `observe`."""
    totals = list(map(mx.zeros_like, float_arrays((call.args, call.kwargs))))
    if call.is_lookup:
        if observe:
            rows, table, [places] = rows_looked_up([call], weight)
            [gradient] = mx.vjp(lambda table: call.run(places, weight=table), [table], [cotangent])[
                1
            ]
            observe(RowGradients(call.path, rows, table, gradient))
        return totals
    every_row = np.arange(weight.rows).reshape(weight.shape[:-1])

    def back(
        part_call: LayerCall, arrays: dict[str, mx.array], cotangent: mx.array, rows: np.ndarray
    ) -> list[mx.array]:
        gradient, *parts = _part_gradients(part_call, arrays, cotangent)
        if observe:
            values, gradient = (x.reshape(-1, weight.width) for x in (arrays["weight"], gradient))
            observe(RowGradients(call.path, rows.ravel(), values, gradient))
        return parts

    if routes := sorted_routes([call], weight):
        by_run = [
            detached(
                back(run.calls[0], run.arrays, cotangent[run.tokens[0]], every_row[run.experts])
            )
            for run in expert_runs([call], routes, weight)
        ]
        return detached([mx.concatenate([of_x for [of_x] in by_run])])
    for outputs, arrays in weight_parts(call, weight):
        parts = back(call, arrays, cotangent[..., outputs], every_row[..., outputs])
        totals = detached([total + part for total, part in zip(totals, parts, strict=True)])
    return totals
