"""The student of a distillation: its tuned parameters, and the network that they run in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlxq.methods.distill.parameters import Arrays, TrainableParams

# Takes the student's and the teacher's logits, and returns the loss's gradient for the student's,
# row by row.
LossGradient = Callable[[mx.array, mx.array], mx.array]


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
