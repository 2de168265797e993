"""The student of a distillation: its tuned parameters, and the network that they run in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlxq.methods.distill.parameters import Arrays, TrainableParams

# (the student's logits, the teacher's) -> the loss's gradient for the student's, row by row
LossGradient = Callable[[mx.array, mx.array], mx.array]


class Network(Protocol):
    """Runs a model with other values of its tuned parameters, from memory or from its files."""

    def outputs(self, parameters: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        """Return the logits of each batch."""

    def gradients(
        self,
        parameters: Arrays,
        batches: Sequence[Any],
        targets: Sequence[mx.array],
        loss_gradient: LossGradient,
    ) -> Arrays:
        """Return the sum over the batches of the gradient of each one's mean loss."""

    def stored(self, parameters: Arrays) -> Arrays:
        """Return the parameters in the form in which the model keeps them."""


@dataclass(frozen=True)
class Student:
    """A model as a function of the variables that the optimizer moves.

    Attributes:
        learning_rate: Gives Adam's peak rate for a run of so many steps.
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
        """Take the network's gradients, and carry them back to the variables."""
        parameters = self.params.tuned(variables)
        gradients = self.network.gradients(parameters, batches, targets, loss_gradient)

        def linearized_loss(variables: Arrays) -> mx.array:
            tuned = self.params.tuned(variables)
            return sum((tuned[name] * gradients.pop(name)).sum() for name in tuned)

        return mx.grad(linearized_loss)(variables)
