"""What calibration learns of a source, whatever scheme it is then given."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxq.engine.answering import answer, on_streams
from mlxq.engine.lockstep import lockstep
from mlxq.engine.model import LazyModel
from mlxq.engine.taps import Call
from mlxq.methods.grids import Grids
from mlxq.observers.directions import leading_directions
from mlxq.observers.moments import MeanSquares
from mlxq.output.notebook import FORGETFUL, Entry, Notebook
from mlxq.runtime import Progress
from mlxq.runtime.streams import launched
from mlxq.tasks.task import Samples
from mlxq.tensor.checks import is_finite

_PEAK, _DIRECTIONS = "(peak)", " (directions)"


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


def probe(
    model: LazyModel, batches: Sequence[Any], progress: Progress, find_peak: bool = False
) -> Statistics:
    """One float pass. Raises FloatingPointError if the activations are not finite."""
    observers: dict[str, MeanSquares] = {}
    directions: dict[str, mx.array] = {}
    peak = 0.0

    def observe(call: Call) -> tuple[mx.array, mx.array]:
        weight = model.weight(call.path)
        if call.path not in observers:
            matrices = weight.shape[0] if call.is_stack else 1
            observers[call.path] = MeanSquares(weight.width, matrices)
        observer = observers[call.path]
        observer.update(*call.samples())
        return observer.sums, observer.counts

    with lockstep(model, batches) as run:
        unseen = run.schedule.inputs.total()
        progress.stage("Calibrating", unseen)
        for calls in run:
            inputs = [call for call in calls if call.multiplies_rows]
            list(on_streams(filled := [call for call in inputs if call.x.size], observe))
            if filled and not filled[0].is_stack and (path := filled[0].path) not in directions:
                if path not in run.schedule.siblings:  # Each token would read its weights anew.
                    raise ValueError(f"it picks layers such as {path} in Python as it goes")
                samples, [sizes] = [x.samples()[0] for x in filled], observers[path].importance()
                found = launched(leading_directions(samples, sizes))
                directions |= dict.fromkeys(run.schedule.siblings[path], found)
            progress.advance(len(inputs))
            unseen -= len(inputs)
            # Only the peak needs the last layer's output, which is often the costliest.
            if unseen == 0 and not find_peak:
                break
            answer(calls, model.weight(calls[0].path))
            if find_peak and inputs:
                peak = max(peak, *map(float, on_streams(inputs, _peak)))
    importance = {path: observer.importance() for path, observer in observers.items()}
    mx.eval(importance, directions)
    for path in (path for path, observer in observers.items() if not is_finite(observer.sums)):
        raise FloatingPointError(f"the input of {path} is not finite")
    return Statistics(importance, directions, peak)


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
