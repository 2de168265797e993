"""Which layers add their output to a residual stream, and how far that stream has drifted.

Such a layer can undo error that never shows in its own inputs. Norms are where a stream is seen.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import mlx.core as mx
from greenlet import getcurrent

from mlxq.engine.answering import answer
from mlxq.engine.in_place import snapshot
from mlxq.engine.lockstep import lockstep
from mlxq.engine.model import LazyModel
from mlxq.engine.taps import Call, tapped
from mlxq.nn._modules import norms

_RECENT_NORMS = 6


@dataclass(frozen=True)
class Writer:
    """The stream becomes the input of `norm`, plus `gain` times the layer's output."""

    norm: str
    gain: float


def _gain(before: mx.array, added: mx.array, after: mx.array) -> float | None:
    if not before.shape == added.shape == after.shape:
        return None
    gap = after - before
    gain = (gap * added).sum() / (added * added).sum()
    return float(gain) if mx.square(gap - gain * added).sum() < 1e-6 * (gap * gap).sum() else None


def find_writers(model: LazyModel, batch: Any) -> dict[str, Writer]:
    """By what the float model computes for one batch, so for any architecture."""
    writers: dict[str, Writer] = {}
    recent: deque[tuple[str, mx.array]] = deque(maxlen=_RECENT_NORMS)
    latest: list[tuple[str, mx.array]] = []

    def watch(norm: Call) -> Any:
        if isinstance(norm.x, mx.array):
            for (layer, added), (earlier, stream) in product(latest, reversed(recent)):
                if gain := _gain(stream, added, norm.x):
                    writers[layer] = Writer(earlier, gain)
                    break
            latest.clear()
            recent.append((norm.path, snapshot(norm.x)))
        return norm.run()

    if isinstance(batch, mx.array) and batch.ndim == 2 and mx.issubdtype(batch.dtype, mx.integer):
        batch = batch[:1]  # One window of tokens shows as much as many.
    with lockstep(model, [batch]) as run, tapped(norms(model.module), watch):
        for [call] in run:
            answer([call], model.weight(call.path))
            may_write = call.multiplies_rows and isinstance(call.result, mx.array)
            latest[:] = [(call.path, snapshot(call.result))] * may_write
    return writers


class Streams:
    """The residual stream that each lane of a lockstep run is about to add to."""

    def __init__(self, writers: Mapping[str, Writer]) -> None:
        self._writers = writers
        self._seen: dict[tuple[object, str], mx.array] = {}

    @contextmanager
    def watching(self, model: LazyModel) -> Iterator[None]:
        def watch(norm: Call) -> Any:
            self._seen[getcurrent(), norm.path] = snapshot(norm.x)
            return norm.run()

        wanted = {writer.norm for writer in self._writers.values()}
        with tapped({p: norm for p, norm in norms(model.module).items() if p in wanted}, watch):
            yield

    def take(self, path: str, lane: object) -> mx.array | None:
        """In units of the output of the layer at `path`."""
        writer = self._writers.get(path)
        stream = self._seen.pop((lane, writer.norm), None) if writer else None
        return stream / writer.gain if writer and stream is not None else None
