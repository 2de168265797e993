"""What calibration learns of a source, whatever scheme it is then given."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxq.engine.answering import answer, on_streams
from mlxq.engine.lockstep import lockstep
from mlxq.engine.model import LazyModel, Schedule
from mlxq.engine.passes import activation_bytes, groups_within, token_count
from mlxq.engine.taps import Call
from mlxq.methods.grids import Grids
from mlxq.observers.directions import leading_directions
from mlxq.observers.moments import MeanSquares
from mlxq.output.notebook import FORGETFUL, Entry, Notebook
from mlxq.runtime import Progress
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated, launched
from mlxq.tasks.task import Samples
from mlxq.tensor.checks import is_finite

_PEAK, _DIRECTIONS = "(peak)", " (directions)"
# A little over the usual 8,192 tokens, which are rounded up to whole windows.
_PASS_TOKENS = 9216


@dataclass(frozen=True)
class Statistics:
    """A value: it refers to no model, scheme or method.

    Attributes:
        importance: [matrices, width] for each layer that multiplies something: how much each of
            its input columns matters.
        directions: For each of those that is one matrix, where its inputs vary together.
        peak: The largest input or output of any of those layers, if that was asked for.
        batches: Inputs enough for second moments, which a method takes one layer at a time.
        grids: For each layer that was rounded before, the schemes that hold it as it is.
    """

    importance: Mapping[str, mx.array] = field(default_factory=dict)
    directions: Mapping[str, mx.array] = field(default_factory=dict)
    peak: float = 0.0
    batches: Sequence[Any] = ()
    grids: Grids = field(default_factory=dict)


def _peak(call: Call) -> mx.array:
    seen = [x for _, x in tree_flatten([call.x, call.result]) if isinstance(x, mx.array)]
    return mx.stack([mx.abs(x).max().astype(mx.float32) for x in seen]).max()


def _passes(model: LazyModel, batches: Sequence[Any]) -> list[list[int]]:
    """Return the numbers of each pass's batches: about the usual tokens, or what memory holds."""
    count = math.ceil(sum(map(token_count, batches)) / _PASS_TOKENS)
    sizes, room = activation_bytes(model, batches), usable_memory()
    passes = []
    for first in range(min(count, len(batches))):
        # The first pass alone gives the directions, so each pass takes from all over the data.
        numbers = range(first, len(batches), count)
        passes += groups_within(numbers, sizes[first::count], room)
    return passes


class _Probe:
    """Sums up what the float model feeds each layer, over any number of passes."""

    def __init__(self, model: LazyModel, find_peak: bool) -> None:
        self._model, self._find_peak = model, find_peak
        self._observers: dict[str, MeanSquares] = {}
        self._directions: dict[str, mx.array] = {}
        self._peak = 0.0

    def _observe(self, call: Call) -> tuple[mx.array, mx.array]:
        weight = self._model.weight(call.path)
        if call.path not in self._observers:
            matrices = weight.shape[0] if call.is_stack else 1
            self._observers[call.path] = MeanSquares(weight.width, matrices)
        observer = self._observers[call.path]
        observer.update(*call.samples())
        return observer.sums, observer.counts

    def _find_directions(self, calls: list[Call], schedule: Schedule) -> None:
        path = calls[0].path
        if path not in schedule.siblings:  # Each token would read its weights anew.
            raise ValueError(f"it picks layers such as {path} in Python as it goes")
        [importance] = self._observers[path].importance()
        directions = launched(leading_directions([x.samples()[0] for x in calls], importance))
        self._directions |= dict.fromkeys(schedule.siblings[path], directions)

    def run(self, batches: Sequence[Any], progress: Progress) -> None:
        """Take one pass, which advances the progress by 1 in all."""
        with lockstep(self._model, batches) as run:
            unseen = expected = run.schedule.inputs.total()
            for calls in run:
                path = calls[0].path
                inputs = [call for call in calls if call.multiplies_rows]
                filled = [call for call in inputs if call.x.size]
                list(on_streams(filled, self._observe))
                if filled and not filled[0].is_stack and path not in self._directions:
                    self._find_directions(filled, run.schedule)
                progress.advance(len(inputs) / max(expected, 1))
                unseen -= len(inputs)
                # Only the peak needs the last layer's output, which is often the costliest.
                if unseen == 0 and not self._find_peak:
                    break
                answer(calls, self._model.weight(path))
                if self._find_peak and inputs:
                    self._peak = max(self._peak, *map(float, on_streams(inputs, _peak)))
        mx.eval([observer.sums for observer in self._observers.values()], self._directions)

    def statistics(self) -> Statistics:
        for path, observer in self._observers.items():
            if not is_finite(observer.sums):
                raise FloatingPointError(f"the input of {path} is not finite")
        importance = {path: observer.importance() for path, observer in self._observers.items()}
        return Statistics(evaluated(importance), self._directions, self._peak)


def probe(
    model: LazyModel, batches: Sequence[Any], progress: Progress, find_peak: bool = False
) -> Statistics:
    """Run the float model on the batches, in passes whose memory does not grow with their number.

    Raises:
        FloatingPointError: The activations are not finite.
    """
    passes = _passes(model, batches)
    progress.stage("Calibrating", len(passes))
    sums = _Probe(model, find_peak)
    for numbers in passes:
        sums.run([batches[number] for number in numbers], progress)
    return sums.statistics()


def gather_statistics(
    model: LazyModel,
    samples: Samples,
    needs: Collection[str],
    progress: Progress,
    notebook: Notebook = FORGETFUL,
) -> Statistics:
    """`needs` names the fields to fill."""
    found = Statistics()
    if "importance" in needs or "peak" in needs:
        batches, finds_peak = samples.few(), "peak" in needs

        def learn() -> Entry:
            probed = probe(model, batches, progress, finds_peak)
            arrays = {path + _DIRECTIONS: rows for path, rows in probed.directions.items()}
            arrays |= probed.importance
            return {k: np.asarray(x) for k, x in arrays.items()} | {_PEAK: np.array([probed.peak])}

        entry = dict(notebook.recall("calibration", (batches, finds_peak), learn, True))
        peak = float(entry.pop(_PEAK)[0])
        importance = {k: mx.array(x) for k, x in entry.items() if not k.endswith(_DIRECTIONS)}
        directions = {
            k: mx.array(entry[k + _DIRECTIONS]) for k in importance if k + _DIRECTIONS in entry
        }
        found = Statistics(importance, directions, peak)
    return replace(found, batches=samples.many()) if "batches" in needs else found
