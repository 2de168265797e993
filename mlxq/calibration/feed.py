"""Handing layers to the quantization stage as their statistics become ready."""

from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Protocol

import mlx.core as mx

from mlxq.calibration.statistics import Statistics
from mlxq.model.engine.head import Recording
from mlxq.runtime import Progress
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import block_of, natural_key


@dataclass(frozen=True)
class ReadyLayers:
    """Layers whose statistics are complete.

    Attributes:
        weights: The weights that the feed has already read, to be used instead of the model's.
    """

    paths: Collection[str]
    weights: Mapping[str, LazyTensor]
    statistics: Statistics


class ResumePoint(Protocol):
    def save(self, file: Path) -> None: ...


class LayerFeed:
    """Statistics that were gathered in advance, so that all the layers are ready at once.

    Attributes:
        statistics: Of every layer. In a subclass, they are complete once `layers` has finished.
        recording: The source's outputs for the smoke check, if the feed has computed them.
        samples: The rows that each layer's error is measured on, if they were saved while the
            layer was at hand.
        is_single_pass: The source is streamed, and all the work on a layer should be done as soon
            as it is ready.
    """

    is_single_pass = False

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.samples: dict[str, mx.array] = {}
        self.recording: Recording | None = None

    def layers(self, paths: Collection[str]) -> Generator[ReadyLayers, None, None]:
        """Yield each of these layers once."""
        yield ReadyLayers(paths, {}, self.statistics)

    def resume_point(self) -> ResumePoint | None:
        """Return the state that a later run could resume from, if there is a new one."""
        return None

    def resume(self, file: Path, unsolved: Collection[str], progress: Progress) -> None:
        """Skip the work that precedes a saved resume point, if that is possible."""


class BlockFeed(LayerFeed):
    """Gives the layers of a streamed source one block at a time."""

    is_single_pass = True

    def layers(self, paths: Collection[str]) -> Generator[ReadyLayers, None, None]:
        yield ReadyLayers((), {}, self.statistics)
        for _, block in groupby(sorted(paths, key=natural_key), block_of):
            yield ReadyLayers(list(block), {}, self.statistics)
