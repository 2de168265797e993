"""The statistics of each layer's inputs, from a float pass over the calibration set.

They do not depend on the scheme, so one pass serves every size of a run.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxq.calibration import head as head_entries
from mlxq.calibration.cache import NO_CACHE, Entry, StatisticsCache
from mlxq.calibration.conversations import Conversations
from mlxq.calibration.grids import Grids
from mlxq.calibration.head import Head, HeadInputs
from mlxq.calibration.sets import CalibrationSet
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import on_streams, run_layer
from mlxq.model.engine.lockstep import Lockstep, lockstep, with_role
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.model.engine.passes import activation_bytes, groups_within, token_count
from mlxq.runtime import Progress
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated, launched
from mlxq.tensor.checks import is_finite
from mlxq.tensor.observers.directions import leading_directions
from mlxq.tensor.observers.hessian import Hessian
from mlxq.tensor.observers.moments import MeanSquares

_PEAK = "(peak)"
_DIRECTIONS = " (directions)"
# A little over the usual 8,192 tokens, which are rounded up to whole windows.
PASS_TOKENS = 9216


class Role(Enum):
    """What a lane of a float pass is for."""

    # Every layer's statistics.
    CALIBRATION = auto()
    # Only the output head's Hessian.
    HEAD = auto()
    # The source's outputs, for the smoke check.
    CHECK = auto()


@dataclass(frozen=True)
class Statistics:
    """The statistics that a method is given. Fields that it does not need stay empty.

    Attributes:
        importance: [matrices, width] for each layer: the mean square of each input column. This is
            the diagonal of the Hessian, and llama.cpp's "importance matrix".
        directions: [count, width] for each layer that is a single matrix: the principal directions
            of its inputs.
        hessians: The full Hessian of the output head, if the model has one.
        peak: The largest magnitude that entered or left a layer.
        batches: The full calibration set, for a method that runs the model itself.
        grids: The layers whose weights are already on a quantization grid.
        conversations: Text with the model's special tokens, for a method that corrects their error.
    """

    importance: Mapping[str, mx.array] = field(default_factory=dict)
    directions: Mapping[str, mx.array] = field(default_factory=dict)
    hessians: Mapping[str, Hessian] = field(default_factory=dict)
    peak: float = 0.0
    batches: Sequence[Any] = ()
    grids: Grids = field(default_factory=dict)
    conversations: Conversations | None = None


def _peak(call: LayerCall) -> mx.array:
    """Return the largest magnitude in a call's input and output."""
    values = [value for _, value in tree_flatten([call.x, call.result])]
    arrays = [value for value in values if getattr(value, "size", 0)]
    return mx.stack([mx.abs(array).max().astype(mx.float32) for array in arrays]).max()


def calibration_passes(model: LazyModel, batches: Sequence[Any]) -> list[list[int]]:
    """Return the batch indices of each pass, limited by `PASS_TOKENS` and by the memory."""
    count = math.ceil(sum(map(token_count, batches)) / PASS_TOKENS)
    sizes = activation_bytes(model, batches)
    room = usable_memory()
    passes = []
    for first in range(min(count, len(batches))):
        # Only the first pass measures the directions, so each pass samples from all over the data.
        numbers = range(first, len(batches), count)
        passes += groups_within(numbers, sizes[first::count], room)
    return passes


class InputObserver:
    """Accumulates each layer's inputs from the float model, over any number of passes."""

    def __init__(self, model: LazyModel, find_peak: bool, head: Head | None) -> None:
        self._model = model
        self._head_inputs = HeadInputs(head) if head else None
        self._find_peak = find_peak
        self._observers: dict[str, MeanSquares] = {}
        self._directions: dict[str, mx.array] = {}
        self._peak = 0.0

    def _observe(self, call: LayerCall) -> tuple[mx.array, mx.array]:
        weight = self._model.weight(call.path)
        if call.path not in self._observers:
            matrices = weight.shape[0] if call.is_stack else 1
            self._observers[call.path] = MeanSquares(weight.width, matrices)
        observer = self._observers[call.path]
        observer.update(*call.samples())
        return observer.sums, observer.counts

    def _find_directions(self, calls: list[LayerCall], schedule: Schedule) -> None:
        path = calls[0].path
        # The layer's weight would have to be read again for each token.
        if path not in schedule.siblings:
            raise ValueError(f"it chooses layers such as {path} dynamically in Python")
        [importance] = self._observers[path].importance()
        directions = launched(leading_directions([x.samples()[0] for x in calls], importance))
        self._directions |= dict.fromkeys(schedule.siblings[path], directions)

    def observe(self, calls: list[LayerCall], schedule: Schedule) -> int:
        """Observe the calls that wait at a layer. Return how many of them multiply an input."""
        inputs = [call for call in calls if call.multiplies_rows]
        filled = [call for call in inputs if call.x.size]
        list(on_streams(filled, self._observe))
        if filled and not filled[0].is_stack and filled[0].path not in self._directions:
            self._find_directions(filled, schedule)
        if self._head_inputs:
            self._head_inputs.observe(filled)
        return len(inputs)

    def end_at_head(self, calls: list[LayerCall], run: Lockstep) -> list[LayerCall]:
        """Observe the calls of the lanes that only run for the head. Return those that continue."""
        arrived = self._head_inputs.observe(calls, are_extra=True) if self._head_inputs else []
        for call in arrived:
            run.end(call)
        return [call for call in calls if call not in arrived]

    def run(self, batches: Sequence[Any], progress: Progress, for_head: Sequence[Any] = ()) -> None:
        """Run one pass, which advances the progress by a total of 1.

        Args:
            for_head: Extra batches that only the head observes.
        """
        schedule = self._model.schedule(batches)
        lanes = {Role.CALIBRATION: batches, Role.HEAD: for_head}
        with lockstep(self._model, lanes, schedule) as run:
            unseen = expected = schedule.inputs.total()
            for calls in run:
                weight = self._model.weight(calls[0].path)
                calibrating = with_role(calls, Role.CALIBRATION)
                seen = self.observe(calibrating, schedule)
                progress.advance(seen / max(expected, 1))
                unseen -= seen
                further = self.end_at_head(with_role(calls, Role.HEAD), run)
                # Only the peak needs the last layer's output, which is often the costliest.
                if unseen == 0 and not self._find_peak:
                    for call in calibrating:
                        run.end(call)
                    calibrating = []
                for group in filter(None, (calibrating, further)):
                    run_layer(group, weight)
                if self._find_peak and seen:
                    inputs = [call for call in calibrating if call.multiplies_rows]
                    self._peak = max(self._peak, *map(float, on_streams(inputs, _peak)))
        mx.eval([observer.sums for observer in self._observers.values()], self._directions)

    def statistics(self, paths: Iterable[str] | None = None) -> Statistics:
        """Return the statistics so far of these layers, or of all."""
        paths = list(self._observers if paths is None else paths)
        observers = {path: self._observers[path] for path in paths if path in self._observers}
        for path, observer in observers.items():
            if not is_finite(observer.sums):
                raise FloatingPointError(f"the input of {path} is not finite")
        importance = {path: observer.importance() for path, observer in observers.items()}
        directions = {path: self._directions[path] for path in paths if path in self._directions}
        hessians = {}
        if self._head_inputs and self._head_inputs.head.path in observers:
            hessians[self._head_inputs.head.path] = self._head_inputs.hessian()
        return Statistics(evaluated(importance), evaluated(directions), hessians, self._peak)


def observe_inputs(
    model: LazyModel,
    batches: Sequence[Any],
    progress: Progress,
    find_peak: bool = False,
    head: Head | None = None,
) -> Statistics:
    """Run the float model on the batches, in passes whose memory does not grow with their number.

    Raises:
        FloatingPointError: The activations are not finite.
    """
    passes = calibration_passes(model, batches)
    progress.stage("Calibrating", len(passes))
    sums = InputObserver(model, find_peak, head)
    for numbers in passes:
        for_head = head.batches if head and numbers is passes[-1] else ()
        sums.run([batches[number] for number in numbers], progress, for_head)
    return sums.statistics()


def _to_entry(statistics: Statistics) -> Entry:
    entry = {path + _DIRECTIONS: np.asarray(x) for path, x in statistics.directions.items()}
    entry |= {path: np.asarray(x) for path, x in statistics.importance.items()}
    entry[_PEAK] = np.array([statistics.peak])
    return entry


def _from_entry(entry: Entry) -> Statistics:
    importance = {}
    directions = {}
    for name, array in entry.items():
        if name.endswith(_DIRECTIONS):
            directions[name.removesuffix(_DIRECTIONS)] = mx.array(array)
        elif name != _PEAK:
            importance[name] = mx.array(array)
    return Statistics(importance, directions, peak=float(entry[_PEAK][0]))


def gather_statistics(
    model: LazyModel,
    calibration: CalibrationSet,
    needs: Collection[str],
    progress: Progress,
    cache: StatisticsCache = NO_CACHE,
    head: Head | None = None,
) -> Statistics:
    """Return statistics with the fields that `needs` names: importance and peak.

    Args:
        head: The output head, if its Hessian is needed as well as the importance.
    """
    statistics = Statistics()
    if "importance" in needs or "peak" in needs:
        batches = calibration.short()
        find_peak = "peak" in needs

        # One pass computes both entries, but a statistics file may contain only the first.
        observed = functools.cache(
            lambda: observe_inputs(model, batches, progress, find_peak, head)
        )
        entry = cache.get_or_compute(
            "calibration", (batches, find_peak), lambda: _to_entry(observed()), all_ranks=True
        )
        statistics = _from_entry(entry)
        if head:
            special = sorted(head.conversations.special) if head.conversations else []
            entry = cache.get_or_compute(
                "head's Hessian",
                (batches, head.batches, special),
                lambda: head_entries.to_entry(observed().hessians[head.path]),
                all_ranks=True,
            )
            hessians = {head.path: head_entries.from_entry(entry)}
            statistics = replace(statistics, hessians=hessians)
    return statistics
