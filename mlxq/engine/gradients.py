"""One layer's part of a backward pass, a run of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from mlxq.engine.experts import expert_runs, sorted_routes
from mlxq.engine.hooks import LayerCall
from mlxq.engine.layer_forward import layer_parts, rows_looked_up
from mlxq.engine.tape import detached, floats_of, with_floats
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
    args, kwargs = with_floats((call.args, call.kwargs), floats)
    return replace(call, args=args, kwargs=kwargs)


def _of_part(call: LayerCall, arrays: dict[str, mx.array], pull: mx.array) -> list[mx.array]:
    """For the weight, and then for each float input."""
    weight, inputs = arrays["weight"], floats_of((call.args, call.kwargs))
    if call.is_plain:  # MLX's own gradient of the weight comes transposed, and is slow to read.
        rows = pull.reshape(-1, len(weight))
        return [rows.T @ call.samples()[0], (rows @ weight).reshape(call.x.shape)]

    def run(weight: mx.array, *inputs: mx.array) -> mx.array:
        return with_inputs(call, list(inputs)).run(**arrays | {"weight": weight})

    found = mx.vjp(run, [weight, *inputs], [pull])[1]
    if call.is_sorted:
        found[1:] = mx.vjp(partial(call.by_expert, **arrays), inputs, [pull])[1]
    return found


def layer_gradients(
    call: LayerCall, weight: LazyTensor, pull: mx.array, observe: Observe | None
) -> list[mx.array]:
    """The cotangents of the call's float inputs, from that of its output."""
    totals = list(map(mx.zeros_like, floats_of((call.args, call.kwargs))))
    if call.is_lookup:
        if observe:
            rows, table, [places] = rows_looked_up([call], weight)
            [gradient] = mx.vjp(lambda table: call.run(places, weight=table), [table], [pull])[1]
            observe(RowGradients(call.path, rows, table, gradient))
        return totals
    every_row = np.arange(weight.rows).reshape(weight.shape[:-1])

    def back(
        own: LayerCall, arrays: dict[str, mx.array], pull: mx.array, rows: np.ndarray
    ) -> list[mx.array]:
        gradient, *parts = _of_part(own, arrays, pull)
        if observe:
            values, gradient = (x.reshape(-1, weight.width) for x in (arrays["weight"], gradient))
            observe(RowGradients(call.path, rows.ravel(), values, gradient))
        return parts

    if routes := sorted_routes([call], weight):
        by_run = [
            detached(back(run.calls[0], run.arrays, pull[run.tokens[0]], every_row[run.experts]))
            for run in expert_runs([call], routes, weight)
        ]
        return detached([mx.concatenate([of_x for [of_x] in by_run])])
    for outputs, arrays in layer_parts(call, weight):
        parts = back(call, arrays, pull[..., outputs], every_row[..., outputs])
        totals = detached([total + part for total, part in zip(totals, parts, strict=True)])
    return totals
