"""Learning some weights against a loss, and keeping them only if the held-out loss improves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from statistics import median
from typing import Generic, TypeVar

import mlx.core as mx
import numpy as np

from mlxq.methods.learned.weight import LearnedWeight
from mlxq.model.engine.differentiable import gradient_on_any_stream
from mlxq.runtime import Progress, some_of
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import differentiating, evaluated, paced, streams
from mlxq.tensor.quantized import QuantizedTensor

Example = TypeVar("Example")
# Each layer's weight in float32, by its path.
Weights = Mapping[str, mx.array]

_BATCHES_A_STEP = 2
_MOST_STEPS = 256
_CURVATURE_STEPS = 4
# With few batches, more steps would only overfit them.
_MOST_EPOCHS = 8


class NotLearned(Exception):
    """A part of the model keeps GPTQ's result. The message completes "since ..."."""


@dataclass(frozen=True)
class Objective(Generic[Example]):
    """The objective to minimise.

    Attributes:
        loss: Returns a scalar that has the same gradient as the loss on an example.
        probe: Also takes a random key. The mean square of its gradient is the loss's curvature,
            as in Hutchinson's estimator of the diagonal of the Gauss-Newton matrix.
        score: Returns the loss itself.
        training, held_out: This rank's examples, one for each batch.
    """

    loss: Callable[[Weights, Example], mx.array]
    probe: Callable[[Weights, Example, mx.array], mx.array]
    score: Callable[[Weights, Example], mx.array]
    training: Sequence[Example]
    held_out: Sequence[Example]


@dataclass(frozen=True)
class Learned:
    """The layers' new codes, and the held-out loss as a share of its starting value."""

    layers: dict[str, QuantizedTensor]
    loss_left: float


def check_batches(training: int, held_out: int, ranks: Ranks) -> None:
    """Raise NotLearned unless each rank has batches to train on, and some rank holds one out."""
    of_training, of_held_out = zip(*ranks.gather([training, held_out]), strict=True)
    if not (all(of_training) and any(of_held_out)):
        raise NotLearned("the calibration data is too short to hold some of it out")


def _shuffled(examples: Sequence[Example]) -> Iterator[Example]:
    generator = np.random.default_rng(0)
    while True:
        yield from (examples[number] for number in generator.permutation(len(examples)))


class _Training(Generic[Example]):
    def __init__(
        self, layers: Mapping[str, LearnedWeight], objective: Objective[Example], ranks: Ranks
    ) -> None:
        self._layers = layers
        self._objective = objective
        self._ranks = ranks
        self._examples = _shuffled(objective.training)

    def _each_layer(self) -> Iterator[tuple[str, LearnedWeight]]:
        """Yield each layer, with its own stream set as the current stream."""
        for (path, layer), stream in zip(self._layers.items(), cycle(streams())):
            with mx.stream(stream):
                yield path, layer

    def _values(self) -> dict[str, mx.array]:
        return {path: layer.values() for path, layer in self._each_layer()}

    def _as_weights(self, values: Weights) -> Weights:
        return {path: layer.as_weight(values[path]) for path, layer in self._layers.items()}

    def held_out_loss(self) -> float:
        weights = self._as_weights(paced(self._values()))
        scores = []
        for example, stream in zip(self._objective.held_out, cycle(streams())):
            with mx.stream(stream):
                scores.append(self._objective.score(weights, example))
        return float(sum(self._ranks.gather(sum(map(float, evaluated(scores))))))

    def _gradients(self, loss: Callable[[Weights, Example], mx.array]) -> list[Weights]:
        """Return the gradient of the layers' values on each of this rank's examples of a step."""
        values = self._values()

        def of_values(values: Weights, example: Example) -> mx.array:
            return loss(self._as_weights(values), example)

        share = math.ceil(_BATCHES_A_STEP / self._ranks.size)
        gradients = []
        for example, stream in zip(islice(self._examples, share), cycle(streams())):
            with mx.stream(stream), differentiating():
                gradients.append(gradient_on_any_stream(of_values, values, example))
        return gradients

    def check_gradient(self) -> None:
        """Build one gradient's graph, and raise NotLearned on every rank if that fails on any."""
        try:
            self._gradients(self._objective.loss)
            has_gradient = True
        except ValueError:  # MLX's "[Primitive::vjp] Not implemented".
            has_gradient = False
        if not all(self._ranks.gather(has_gradient)):
            raise NotLearned("MLX has no gradient for it")

    def measure_curvature(self) -> None:
        keys = map(mx.random.key, count(self._ranks.rank, self._ranks.size))

        def probe(weights: Weights, example: Example) -> mx.array:
            return self._objective.probe(weights, example, next(keys))

        squares = dict.fromkeys(self._layers, mx.zeros(()))
        for _ in range(_CURVATURE_STEPS):
            for gradients in self._gradients(probe):
                squares = {path: x + mx.square(gradients[path]) for path, x in squares.items()}
            mx.eval(squares)
        for path, layer in self._layers.items():
            layer.set_curvature(self._ranks.total(squares[path]) / _CURVATURE_STEPS)

    def run(self) -> None:
        """Run all the steps, synchronising with the device once per step."""
        examples = sum(self._ranks.gather(len(self._objective.training)))
        steps = min(_MOST_STEPS, math.ceil(_MOST_EPOCHS * examples / _BATCHES_A_STEP))
        for step in range(steps):
            first, *others = self._gradients(self._objective.loss)
            for path, layer in self._each_layer():
                gradient = sum((other[path] for other in others), first[path])
                layer.step(self._ranks.total(gradient), step + 1, 1 - step / steps)
            del first, others, gradient
            mx.eval([layer.arrays for layer in self._layers.values()])


def learn(
    layers: Mapping[str, LearnedWeight], objective: Objective[Example], ranks: Ranks
) -> Learned:
    """Learn the layers together. Every rank takes each step, on its own examples.

    Raises:
        NotLearned: There is no gradient, or the held-out loss did not improve.
    """
    mx.eval([layer.arrays for layer in layers.values()])
    training = _Training(layers, objective, ranks)
    training.check_gradient()
    before = training.held_out_loss()
    training.measure_curvature()
    training.run()
    after = training.held_out_loss()
    if not after < before:
        raise NotLearned("learning did not help on held-out data")
    return Learned({path: layer.quantized() for path, layer in layers.items()}, after / before)


class Outcomes:
    """Gathers the outcome of each block, and of the head."""

    def __init__(self) -> None:
        self._losses_left: list[float] = []
        self._by_reason: dict[str, list[str]] = defaultdict(list)
        self._unweighted: list[str] = []

    def learned(self, path: str, loss_left: float, is_weighted: bool = True) -> None:
        self._losses_left.append(loss_left)
        if not is_weighted:
            self._unweighted.append(path)

    def not_learned(self, path: str, reason: str) -> None:
        self._by_reason[reason].append(path)

    def tell(self, progress: Progress) -> None:
        parts = len(self._losses_left) + sum(map(len, self._by_reason.values()))
        if not parts:
            progress.note("There is no block to learn, so the result is gptq's.")
        if self._losses_left:
            progress.note(
                f"Learning lowered the held-out loss in {len(self._losses_left)} of {parts} parts, "
                f"by {1 - median(self._losses_left):.0%} at the median."
            )
        for reason, paths in self._by_reason.items():
            progress.note(f"{some_of(paths)}: gptq's result is kept, since {reason}.")
        if self._unweighted:
            progress.note(
                f"{some_of(self._unweighted)}: learned with the unweighted error of the output, "
                "since MLX has no gradient for a later part."
            )
