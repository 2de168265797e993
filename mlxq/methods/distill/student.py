"""The student of a distillation: its tuned parameters, and the network that they run in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Protocol

import mlx.core as mx

from mlxq.methods.distill.parameters import Arrays, TrainableParams
from mlxq.model.engine.differentiable import gradient_on_any_stream
from mlxq.runtime.streams import paced, streams

# Takes the student's and the teacher's logits, and returns the loss's gradient for the student's,
# row by row.
LossGradient = Callable[[mx.array, mx.array], mx.array]


def loss_gradients(
    logits: Callable[[Arrays, Any], mx.array],
    parameters: Arrays,
    batches: Sequence[Any],
    targets: Sequence[mx.array],
    loss_gradient: LossGradient,
) -> Arrays:
    """Return `Network.gradients` for a network that MLX can differentiate as a whole."""

    def linearized_loss(parameters: Arrays, batch: Any, target: mx.array) -> mx.array:
        own = logits(parameters, batch).astype(mx.float32)
        return (mx.stop_gradient(loss_gradient(own, target)) * own).sum(-1).mean()

    by_batch = []
    for batch, target, stream in zip(batches, targets, cycle(streams())):
        with mx.stream(stream):
            by_batch.append(gradient_on_any_stream(linearized_loss, parameters, batch, target))
    paced(by_batch)
    return {
        name: sum((gradients[name] for gradients in by_batch), mx.zeros_like(array))
        for name, array in parameters.items()
    }


class Network(Protocol):
    """Runs a model with given values of its tuned parameters, in memory or from its files."""

    def outputs(self, parameters: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        """Return the logits of each batch."""

    def gradients(
        self,
        parameters: Arrays,
        batches: Sequence[Any],
        targets: Sequence[mx.array],
        loss_gradient: LossGradient,
    ) -> Arrays:
        """Return the gradient of each batch's mean loss, summed over the batches."""

    def stored(self, parameters: Arrays) -> Arrays:
        """Return the parameters in the form that the model stores them in."""


@dataclass(frozen=True)
class Student:
    """A model as a function of the optimizer's variables.

    Attributes:
        learning_rate: Returns Adam's peak learning rate for a given number of steps.
        momentum: Adam's first beta.
    """

    params: TrainableParams
    network: Network
    learning_rate: Callable[[int], float]
    momentum: float = 0.9

    def outputs(self, variables: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        """Return the logits, with the parameters rounded as they will be stored."""
        return self.network.outputs(self.params.tuned(variables, rounded=True), batches)

    def stored(self, variables: Arrays) -> Arrays:
        return self.network.stored(self.params.tuned(variables, rounded=True))

    def gradients(
        self,
        variables: Arrays,
        batches: Sequence[Any],
        targets: Sequence[mx.array],
        loss_gradient: LossGradient,
    ) -> Arrays:
        """Compute the network's gradients, and propagate them back to the variables."""
        parameters = self.params.tuned(variables)
        gradients = self.network.gradients(parameters, batches, targets, loss_gradient)

        def linearized_loss(variables: Arrays) -> mx.array:
            tuned = self.params.tuned(variables)
            return sum((tuned[name] * gradients.pop(name)).sum() for name in tuned)

        return mx.grad(linearized_loss)(variables)
