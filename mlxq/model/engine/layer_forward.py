"""Computing a layer's outputs for several calls, from a weight that is read in parts."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlxq.model.engine.experts import expert_runs, sorted_routes
from mlxq.model.engine.hooks import LayerCall
from mlxq.runtime.streams import (
    bulk_elements,
    chunk_elements,
    evaluated,
    even_runs,
    paced,
    parallel_map,
    pipelined,
    stream_count,
    streams,
)
from mlxq.tensor.lazy import LazyTensor

Result = TypeVar("Result")

# Above this, joining the calls' inputs costs more than preparing the weight for each call.
_MOST_JOINED_SAMPLES = 1024
_LEAST_WEIGHTS_FOR_A_CORE = 1 << 15


def on_streams(calls: Sequence[LayerCall], work: Callable[[LayerCall], Result]) -> Iterator[Result]:
    """Run `work` for each call, with one call per stream at a time, so that memory is bounded."""
    for start in range(0, len(calls), len(streams())):
        results = []
        for call, stream in zip(calls[start:], streams(), strict=False):
            with mx.stream(stream):
                results.append(work(call))
        yield from paced(results)


def read_rows(weight: LazyTensor, ids: np.ndarray) -> mx.array:
    """Read some rows of a table in float32. The `ids` must be in ascending order."""
    read = weight.open()
    pages = ids // max(1, chunk_elements() // weight.width)

    def load(run: np.ndarray) -> mx.array:
        rows = read(int(run[0]), int(run[-1]) + 1)
        return paced(rows[mx.array(run - run[0])].astype(mx.float32))

    runs = np.split(ids, np.flatnonzero(np.diff(pages)) + 1)
    return mx.concatenate(list(parallel_map(load, runs)))


def rows_looked_up(
    calls: Sequence[LayerCall], weight: LazyTensor
) -> tuple[np.ndarray, mx.array, list[mx.array]]:
    """Read the embedding rows that the calls use.

    Return their ids, values and each call's indices.
    """
    asked = [np.array(evaluated(call.x)) for call in calls]
    ids = np.unique(np.concatenate([each.ravel() for each in asked]))
    if len(ids) and not -weight.rows <= ids[0] <= ids[-1] < weight.rows:
        raise ValueError(f"{calls[0].path} has {weight.rows} rows, and was asked for row {ids[-1]}")
    ids = np.unique(ids % weight.rows) if len(ids) else np.zeros(1, int)
    table = read_rows(weight, ids)
    return ids, table, [mx.array(np.searchsorted(ids, each % weight.rows)) for each in asked]


def _map_parts(
    call: LayerCall,
    weight: LazyTensor,
    runs: Sequence[slice],
    work: Callable[[dict[str, mx.array]], Result],
) -> Iterator[Result]:
    """Apply `work` to the part of the weight and bias that produces each run of the outputs."""
    read = weight.open()
    height = weight.shape[-2]

    def read_part(run: slice) -> list[mx.array]:
        if run == slice(0, height):
            return [read(0, weight.rows)]
        return [read(top + run.start, top + run.stop) for top in range(0, weight.rows, height)]

    def use_part(run: slice, parts: list[mx.array]) -> Result:
        rows = mx.concatenate(parts).reshape(*weight.shape[:-2], -1, weight.width)
        arrays = {"weight": rows.astype(mx.float32)}
        if "bias" in call.layer and run != slice(0, height):
            arrays["bias"] = call.layer["bias"][..., run]
        return paced(work(arrays))

    return pipelined(read_part, use_part, runs, bool(weight.stored))


def weight_parts(
    call: LayerCall, weight: LazyTensor
) -> Iterator[tuple[slice, dict[str, mx.array]]]:
    """Yield the layer in parts of bounded size, each as its output range and its float32 arrays."""
    if len(weight.shape) > 2 and not call.is_stack:  # A convolution.
        yield slice(None), {"weight": weight.read().astype(mx.float32)}
        return
    count = math.ceil(weight.size / bulk_elements())
    runs = even_runs(weight.shape[-2], count if call.is_divisible else 1)
    loaded = _map_parts(call, weight, runs, lambda arrays: arrays)
    yield from zip(runs if len(runs) > 1 else [slice(None)], loaded, strict=True)


def _are_few(calls: Sequence[LayerCall], weight: LazyTensor) -> bool:
    """Whether these calls of a plain layer are small enough to be combined into one product."""
    return (
        all(call.is_plain and call.multiplies_rows and call.x.size for call in calls)
        and sum(call.x.size for call in calls) <= _MOST_JOINED_SAMPLES * weight.width
    )


def _joined_outputs(calls: Sequence[LayerCall], weight: LazyTensor) -> Iterator[mx.array]:
    """Multiply all the calls' inputs as one matrix, dividing the weight's rows among the cores."""
    inputs = [call.samples()[0] for call in calls]
    x = paced(mx.concatenate(inputs))
    first = calls[0]
    cores = min(stream_count(), math.ceil(weight.size / _LEAST_WEIGHTS_FOR_A_CORE))
    runs = even_runs(weight.rows, cores * math.ceil(weight.size / (cores * bulk_elements())))

    parts = list(_map_parts(first, weight, runs, lambda arrays: first.run(x, **arrays)))
    spans = dict(zip(calls, pairwise(accumulate(map(len, inputs), initial=0)), strict=True))

    def output_of(call: LayerCall) -> mx.array:
        rows = mx.concatenate([part[slice(*spans[call])] for part in parts], -1)
        return rows.reshape(*call.x.shape[:-1], -1)

    return on_streams(calls, output_of)


def _separate_outputs(calls: Sequence[LayerCall], weight: LazyTensor) -> Iterator[Any]:
    """Run each call separately on each part of the weight, and join its outputs."""
    shares: Iterator[tuple[Sequence[LayerCall], dict[str, mx.array]]]
    if routes := sorted_routes(calls, weight):
        shares = ((run.calls, run.arrays) for run in expert_runs(calls, routes, weight))
    else:
        shares = ((calls, arrays) for _, arrays in weight_parts(calls[0], weight))
    outputs: list[list[Any]] = [[] for _ in calls]
    for part_calls, arrays in shares:
        results = on_streams(part_calls, partial(LayerCall.by_expert, **arrays))
        for parts, result in zip(outputs, results, strict=True):
            parts.append(result)
    # Parts of an expert stack split the tokens. Parts of a matrix split the outputs.
    axis = 0 if routes else -1
    for parts in outputs:
        # Join one call at a time, so that only one holds both its parts and the joined result.
        yield paced(mx.concatenate(parts, axis)) if len(parts) > 1 else parts[0]
        parts.clear()


def _looked_up(calls: Sequence[LayerCall], weight: LazyTensor) -> Iterator[Any]:
    _, table, places = rows_looked_up(calls, weight)
    return (paced(call.run(ids, weight=table)) for call, ids in zip(calls, places, strict=True))


def run_layer(calls: Sequence[LayerCall], weight: LazyTensor) -> None:
    """Set each call's result to the float32 output of its layer with `weight`."""
    if calls[0].is_lookup:
        outputs = _looked_up(calls, weight)
    elif _are_few(calls, weight):
        outputs = _joined_outputs(calls, weight)
    else:
        outputs = _separate_outputs(calls, weight)
    for call, output in zip(calls, outputs, strict=True):
        call.result = output
