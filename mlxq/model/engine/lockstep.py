"""Running batches through a model side by side, so that they all reach each layer together.

Each batch is a lane: a coroutine that runs the model's own forward pass and stops at every
quantizable layer. The caller sees all the lanes' inputs to that layer at once, and supplies
their outputs. So a weight is read once for all batches and then dropped, whatever the batches'
shapes and whatever the architecture.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from greenlet import getcurrent, greenlet

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.runtime.streams import evaluated, streams


class Lockstep:
    """A run in progress. Iterating gives the calls that wait at one layer, to be given results."""

    def __init__(self, model: LazyModel, batches: Sequence[Any], schedule: Schedule) -> None:
        self.schedule = schedule
        self.outputs: list[Any] = [None] * len(batches)
        self._rank = {path: position for position, path in enumerate(schedule.order)}
        self.lanes = [greenlet(partial(model.forward, model.module, b)) for b in batches]
        self._waiting: dict[int, LayerCall] = {}

    def _resume(self, number: int, *result: Any) -> None:
        with mx.stream(streams()[number % len(streams())]):
            value = self.lanes[number].switch(*result)
        if self.lanes[number].dead:
            self.outputs[number] = value
        else:
            value.lane = number
            self._waiting[number] = value

    def __iter__(self) -> Iterator[list[LayerCall]]:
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
                if not self.lanes[call.lane].dead:
                    self._resume(call.lane, call.result)

    def end(self, call: LayerCall) -> None:
        """End the lane of a call that was yielded, in place of giving it a result."""
        self.lanes[call.lane].throw()

    def close(self) -> None:
        for lane in filter(None, self.lanes):
            lane.throw()


@contextmanager
def lockstep(
    model: LazyModel,
    batches: Sequence[Any],
    schedule: Schedule | None = None,
    as_stored: bool = False,
) -> Iterator[Lockstep]:
    """Start a run.

    Args:
        schedule: It may come from a shorter run through the same layers.
        as_stored: Norms, biases and the like keep their own type, and do not become float32.
    """
    schedule = schedule or model.schedule(batches)
    run = Lockstep(model, batches, schedule)
    with model.holding(schedule, as_stored), hooked(model.layers, getcurrent().switch):
        try:
            yield run
        finally:
            run.close()


def run_streamed(
    model: LazyModel, batches: Sequence[Any], schedule: Schedule | None = None
) -> list[Any]:
    """Return the model's outputs in float32, with one layer in memory at a time."""
    with lockstep(model, batches, schedule) as run:
        for calls in run:
            run_layer(calls, model.weight(calls[0].path))
        return evaluated(run.outputs)
