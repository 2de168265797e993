"""Finding the layers that add their output to a residual stream, such as `o_proj` and `down_proj`.

Such a layer can correct an error that never appears in its own inputs: the drift of the stream
itself. The stream is observed as the input of a norm.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxq.model.engine.hooks import Lane, LayerCall, hooked
from mlxq.model.engine.in_place import snapshot
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import Lockstep, lockstep
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import is_tokens
from mlxq.nn.module_tree import norms

# How many earlier norms to search for the stream.
_RECENT_NORMS = 6


@dataclass(frozen=True)
class ResidualProjection:
    """After this layer, the stream is the input of `norm` plus `gain` times the layer's output."""

    norm: str
    gain: float


def _gain(before: mx.array, added: mx.array, after: mx.array) -> float | None:
    """Return the g for which after = before + g * added, if there is one."""
    if not before.shape == added.shape == after.shape:
        return None
    change = after - before
    gain = (change * added).sum() / (added * added).sum()
    misfit = mx.square(change - gain * added).sum()
    return float(gain) if misfit < 1e-6 * (change * change).sum() else None


def find_residual_projections(
    model: LazyModel, batch: Any, up_to: str | None = None
) -> dict[str, ResidualProjection]:
    """Find them numerically from the float model's run on one batch, which works for any model.

    Args:
        up_to: The last layer to run.
    """
    projections: dict[str, ResidualProjection] = {}
    recent_norms: deque[tuple[str, mx.array]] = deque(maxlen=_RECENT_NORMS)
    last_layer: tuple[str, mx.array] | None = None

    def match(path: str, output: mx.array, stream: mx.array) -> None:
        for norm, earlier_stream in reversed(recent_norms):
            if gain := _gain(earlier_stream, output, stream):
                projections[path] = ResidualProjection(norm, gain)
                return

    def at_norm(norm: LayerCall) -> Any:
        nonlocal last_layer
        if isinstance(norm.x, mx.array):
            if last_layer:
                match(*last_layer, norm.x)
            last_layer = None
            recent_norms.append((norm.path, snapshot(norm.x)))
        return norm.run()

    if is_tokens(batch):
        batch = batch[:1]  # One window of tokens is enough.
    with lockstep(model, [batch]) as run, hooked(norms(model.module), at_norm):
        previous = ""
        for [call] in run:
            if previous == up_to:
                break
            previous = call.path
            run_layer([call], model.weight(call.path))
            last_layer = None
            if call.multiplies_rows and isinstance(call.result, mx.array):
                last_layer = call.path, snapshot(call.result)
    return projections


class ResidualStreams:
    """Records the residual stream that each lane of a lockstep run is about to add to."""

    def __init__(self, projections: Mapping[str, ResidualProjection]) -> None:
        self._projections = projections
        self._streams: dict[tuple[Lane, str], mx.array] = {}

    @contextmanager
    def watching(self, model: LazyModel, run: Lockstep) -> Iterator[None]:
        def record(norm: LayerCall) -> Any:
            self._streams[run.current_lane, norm.path] = snapshot(norm.x)
            return norm.run()

        wanted = {projection.norm for projection in self._projections.values()}
        watched = {path: norm for path, norm in norms(model.module).items() if path in wanted}
        with hooked(watched, record):
            yield

    def take(self, path: str, lane: Lane) -> mx.array | None:
        """Return a lane's stream in units of this layer's output, if the layer adds to one."""
        projection = self._projections.get(path)
        if projection is None:
            return None
        stream = self._streams.pop((lane, projection.norm), None)
        return None if stream is None else stream / projection.gain
