"""Running batches through a model side by side, so that they all reach each layer together.

Each batch is a lane: a coroutine that runs the model's own forward pass and stops at every
quantizable layer. The caller sees all the lanes' inputs to that layer at once, and answers with
their outputs. So a weight is read once for all batches and then dropped, whatever the batches'
shapes and whatever the architecture.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from greenlet import getcurrent, greenlet

from mlxq.engine.experts import expert_runs, sorted_routes
from mlxq.engine.model import LazyModel, Schedule
from mlxq.engine.taps import Call, tapped
from mlxq.runtime.streams import (
    bulk_elements,
    chunk_elements,
    evaluated,
    paced,
    parallel_map,
    streams,
)
from mlxq.tensor.lazy import LazyTensor

Result = TypeVar("Result")


class Lockstep:
    """Iterating gives the calls that wait at one layer. Set each one's `result`, as by `answer`."""

    def __init__(self, model: LazyModel, batches: Sequence[Any], schedule: Schedule) -> None:
        self.schedule = schedule
        self.outputs: list[Any] = [None] * len(batches)
        self._rank = {path: position for position, path in enumerate(schedule.order)}
        self.lanes = [greenlet(partial(model.forward, model.module, b)) for b in batches]
        self._waiting: dict[int, Call] = {}

    def _resume(self, number: int, *result: Any) -> None:
        with mx.stream(streams()[number % len(streams())]):
            value = self.lanes[number].switch(*result)
        if self.lanes[number].dead:
            self.outputs[number] = value
        else:
            value.lane = number
            self._waiting[number] = value

    def __iter__(self) -> Iterator[list[Call]]:
        for number in range(len(self.lanes)):
            self._resume(number)
        while self._waiting:
            # Lanes part ways where control flow depends on the data. Those furthest behind go on.
            first = min(self._waiting.values(), key=lambda c: self._rank.get(c.path, -1))
            place = first.path, first.method
            lanes = [n for n, call in self._waiting.items() if (call.path, call.method) == place]
            calls = [self._waiting.pop(number) for number in sorted(lanes)]
            yield calls
            for call in calls:
                self._resume(call.lane, call.result)

    def close(self) -> None:
        for lane in filter(None, self.lanes):
            lane.throw()


@contextmanager
def lockstep(
    model: LazyModel, batches: Sequence[Any], schedule: Schedule | None = None
) -> Iterator[Lockstep]:
    """`schedule` may come from a shorter run through the same layers."""
    schedule = schedule or model.schedule(batches)
    run = Lockstep(model, batches, schedule)
    with model.holding(schedule), tapped(model.layers, getcurrent().switch):
        try:
            yield run
        finally:
            run.close()


def on_streams(calls: Sequence[Call], work: Callable[[Call], Result]) -> Iterator[Result]:
    """`work` for each call, evaluated one to a stream: side by side, in bounded memory."""
    for start in range(0, len(calls), len(streams())):
        results = []
        for call, stream in zip(calls[start:], streams(), strict=False):
            with mx.stream(stream):
                results.append(work(call))
        yield from paced(results)


def rows_looked_up(
    calls: Sequence[Call], weight: LazyTensor
) -> tuple[np.ndarray, mx.array, list[mx.array]]:
    """The rows that some call asks for, their values, and each call's places among them."""
    asked, read = [np.array(evaluated(call.x)) for call in calls], weight.open()
    ids = np.unique(np.concatenate([each.ravel() for each in asked]))
    if len(ids) and not -weight.rows <= ids[0] <= ids[-1] < weight.rows:
        raise ValueError(f"{calls[0].path} has {weight.rows} rows, and was asked for row {ids[-1]}")
    ids = np.unique(ids % weight.rows) if len(ids) else np.zeros(1, int)
    pages = ids // max(1, chunk_elements() // weight.width)

    def load(run: np.ndarray) -> mx.array:
        rows = read(int(run[0]), int(run[-1]) + 1)
        return paced(rows[mx.array(run - run[0])].astype(mx.float32))

    runs = np.split(ids, np.flatnonzero(np.diff(pages)) + 1)
    table = mx.concatenate(list(parallel_map(load, runs)))
    return ids, table, [mx.array(np.searchsorted(ids, each % weight.rows)) for each in asked]


def layer_parts(call: Call, weight: LazyTensor) -> Iterator[tuple[slice, dict[str, mx.array]]]:
    """The layer in parts of bounded size: the outputs that each gives, and its float32 arrays."""
    if len(weight.shape) > 2 and not call.is_stack:  # A convolution.
        yield slice(None), {"weight": weight.read().astype(mx.float32)}
        return
    read, height = weight.open(), weight.shape[-2]
    pieces = math.ceil(weight.size / bulk_elements())
    step = math.ceil(height / pieces) if call.is_divisible else height

    def load(start: int) -> dict[str, mx.array]:
        stop = min(start + step, height)
        parts = [read(top + start, top + stop) for top in range(0, weight.rows, height)]
        rows = mx.stack(parts) if len(weight.shape) == 3 else parts[0]
        return paced({"weight": rows.astype(mx.float32)})

    starts = range(0, height, step)
    for start, arrays in zip(starts, parallel_map(load, starts), strict=True):
        outputs = slice(start, start + step) if starts[1:] else slice(None)
        if starts[1:] and "bias" in call.layer:
            arrays["bias"] = call.layer["bias"][..., outputs]
        yield outputs, arrays


def answer(calls: Sequence[Call], weight: LazyTensor) -> None:
    """Give each call the float32 output that its layer would have with `weight`."""
    if calls[0].is_lookup:
        _, table, places = rows_looked_up(calls, weight)
        for call, own in zip(calls, places, strict=True):
            call.result = paced(call.run(own, weight=table))
        return
    shares: Iterator[tuple[Sequence[Call], dict[str, mx.array]]]
    if routes := sorted_routes(calls, weight):
        shares = ((run.calls, run.arrays) for run in expert_runs(calls, routes, weight))
    else:
        shares = ((calls, arrays) for _, arrays in layer_parts(calls[0], weight))
    outputs: list[list[Any]] = [[] for _ in calls]
    for own, arrays in shares:
        results = on_streams(own, partial(Call.by_expert, **arrays))
        for parts, result in zip(outputs, results, strict=True):
            parts.append(result)
    for call, parts in zip(calls, outputs, strict=True):
        call.result = mx.concatenate(parts, 0 if routes else -1) if parts[1:] else parts[0]


def run_streamed(
    model: LazyModel, batches: Sequence[Any], schedule: Schedule | None = None
) -> list[Any]:
    """The model's outputs in float32, with one layer in memory at a time."""
    with lockstep(model, batches, schedule) as run:
        for calls in run:
            answer(calls, model.weight(calls[0].path))
        return evaluated(run.outputs)
