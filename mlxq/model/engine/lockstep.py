"""Running batches through a model side by side, so that they all reach each layer together.

Each batch is a lane: a coroutine that runs the model's own forward pass and stops at every
quantizable layer. The caller sees all the lanes' inputs to that layer at once, and supplies
their outputs. So a weight is read once for all batches and then dropped, whatever the batches'
shapes and whatever the architecture.

Lanes that serve different purposes, such as calibrating and checking, are given different roles.
A run can also stop after whole blocks, where the caller may replace the block's output.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
from greenlet import getcurrent, greenlet

from mlxq.model.engine.blocks import layers_within, modules_at
from mlxq.model.engine.hooks import Lane, LayerCall, hooked
from mlxq.model.engine.in_place import snapshot
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, streams

BatchesByRole = Mapping[Any, Sequence[Any]]
# Takes the share of a pass that has just been done.
Advance = Callable[[float], None]


def in_units(progress: Progress, total: float) -> Advance:
    """Report a pass as this many units of the current stage."""
    return lambda share: progress.advance(share * total)


def with_role(calls: Sequence[LayerCall], *roles: Hashable) -> list[LayerCall]:
    """Return the calls of the lanes that have one of these roles."""
    return [call for call in calls if call.lane.role in roles]


class Lockstep:
    """A run in progress.

    Iterating yields the calls that wait at one layer or block, in the order of their lanes. Set
    each call's `result` before the next iteration.
    """

    def __init__(
        self, model: LazyModel, batches: BatchesByRole, schedule: Schedule, blocks: Sequence[str]
    ) -> None:
        self.schedule = schedule
        order = list(schedule.order)
        for block in blocks:
            order.insert(max(map(order.index, layers_within(block, schedule.uses))) + 1, block)
        self._rank = {path: position for position, path in enumerate(order)}
        self._coroutines = {
            Lane(role, number): greenlet(partial(model.forward, model.module, batch))
            for role, group in batches.items()
            for number, batch in enumerate(group)
        }
        self._position = {lane: number for number, lane in enumerate(self._coroutines)}
        self._outputs: dict[Lane, Any] = dict.fromkeys(self._coroutines)
        self._waiting: dict[Lane, LayerCall] = {}
        # The lane whose forward pass is executing, for hooks on other modules such as norms.
        self.current_lane = Lane()

    @property
    def lanes(self) -> list[Lane]:
        return list(self._coroutines)

    def outputs(self, role: Hashable = None) -> list[Any]:
        """Return the model's output for each batch of a role. An unfinished lane has None."""
        return [output for lane, output in self._outputs.items() if lane.role == role]

    def _resume(self, lane: Lane, *result: Any) -> None:
        self.current_lane = lane
        with mx.stream(streams()[self._position[lane] % len(streams())]):
            value = self._coroutines[lane].switch(*result)
        if self._coroutines[lane].dead:
            self._outputs[lane] = value
        else:
            value.lane = lane
            self._waiting[lane] = value

    def __iter__(self) -> Iterator[list[LayerCall]]:
        for lane in self._coroutines:
            self._resume(lane)
        while self._waiting:
            # Lanes diverge where control flow depends on the data. Those furthest behind go first.
            first = min(self._waiting.values(), key=lambda c: self._rank.get(c.path, -1))
            place = first.path, first.method
            lanes = [x for x, call in self._waiting.items() if (call.path, call.method) == place]
            lanes.sort(key=self._position.__getitem__)
            calls = [self._waiting.pop(lane) for lane in lanes]
            yield calls
            for call in calls:
                if not self._coroutines[call.lane].dead:
                    self._resume(call.lane, call.result)

    def advancing(self, advance: Advance) -> Iterator[list[LayerCall]]:
        """Iterate, and report each layer as an equal share of the whole run."""
        waiting = set(self.schedule.order)
        for calls in self:
            yield calls
            if calls[0].path in waiting:
                waiting.remove(calls[0].path)
                advance(1 / len(self.schedule.order))
        advance(len(waiting) / len(self.schedule.order) if self.schedule.order else 1)

    def end(self, call: LayerCall) -> None:
        """End the lane of a call that was yielded, instead of giving it a result."""
        self._coroutines[call.lane].throw()

    def close(self) -> None:
        for coroutine in filter(None, self._coroutines.values()):
            coroutine.throw()


@contextmanager
def lockstep(
    model: LazyModel,
    batches: Sequence[Any] | BatchesByRole,
    schedule: Schedule | None = None,
    as_stored: bool = False,
    blocks: Sequence[str] = (),
) -> Iterator[Lockstep]:
    """Start a run.

    Args:
        batches: A list of batches, or one list for each role.
        schedule: The order of the layers. It may come from a shorter run through the same layers.
        as_stored: Keep norms, biases and other small tensors in their own type instead of float32.
        blocks: Also stop after each of these blocks. Such a call has the block's arguments, and
            its `result` already holds the block's output.
    """
    by_role = batches if isinstance(batches, Mapping) else {None: batches}
    schedule = schedule or model.schedule([x for group in by_role.values() for x in group])
    run = Lockstep(model, by_role, schedule, blocks)
    stop = getcurrent().switch

    def stop_after(call: LayerCall) -> Any:
        # The block may change its arguments in place.
        finished = replace(call, args=snapshot(call.args), kwargs=snapshot(call.kwargs))
        finished.result = call.run()
        return stop(finished)

    with (
        model.holding(schedule, as_stored),
        hooked(model.layers, stop),
        hooked(modules_at(model, blocks), stop_after),
    ):
        try:
            yield run
        finally:
            run.close()


def run_streamed(
    model: LazyModel,
    batches: Sequence[Any],
    schedule: Schedule | None = None,
    advance: Advance = lambda _: None,
) -> list[Any]:
    """Return the model's outputs in float32, with one layer in memory at a time."""
    with lockstep(model, batches, schedule) as run:
        for calls in run.advancing(advance):
            run_layer(calls, model.weight(calls[0].path))
        return evaluated(run.outputs())
