"""Tuning a student to give a teacher's predictions."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np

from mlxq.engine.model import Forward, call_model, evaluating, listed_batches
from mlxq.quality.divergence import Predictions, exp
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import evaluated, streams
from mlxq.train.students import Arrays, student_of

_BATCHES_A_STEP = 2
_VALIDATIONS = 4


@dataclass(frozen=True)
class Distillation:
    """Mean KL(teacher ‖ student) on held-out batches. The student is that of `best_step`."""

    kl_before: float
    kl_after: float
    steps: int
    best_step: int

    @property
    def improved(self) -> bool:
        return self.best_step > 0


def _rows(logits: mx.array, temperature: float) -> mx.array:
    return logits.reshape(-1, logits.shape[-1]).astype(mx.float32) / temperature


def _softmax(rows: mx.array) -> mx.array:
    powers = exp(rows - rows.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class _Loop:
    def __init__(
        self, teacher: Callable[[Any], mx.array], student: nn.Module, forward: Forward, ranks: Ranks
    ) -> None:
        self.student = student_of(student)
        self._teacher, self._forward, self._ranks = teacher, forward, ranks
        if not self.student.start:
            raise OptionError("the student has no scales, norms or trainable floats to tune")

    def validate(self, variables: Arrays, batches: Sequence[Any]) -> float:
        """With the values rounded as they will be stored."""
        model = self.student.with_parameters(self.student.rounded(variables)).eval()
        total = mx.zeros(2)
        for batch in self._ranks.share(batches):
            wanted, logits = self._teacher(batch), self._forward(model, batch)
            if wanted.shape != logits.shape:
                raise OptionError(f"the teacher gives {wanted.shape}, the student {logits.shape}")
            kl = Predictions.of(_rows(wanted, 1)).kl_to(Predictions.of(_rows(logits, 1)))
            total = evaluated(total + mx.stack([kl.sum(), mx.array(float(len(kl)))]))
        kl_sum, count = self._ranks.total(total).tolist()
        return float(kl_sum / count)

    def gradients(self, variables: Arrays, batches: Sequence[Any], temperature: float) -> Arrays:
        def surrogate(variables: Arrays, batch: Any, wanted: mx.array) -> mx.array:
            model = self.student.in_training(variables)
            rows = _rows(self._forward(model, batch), temperature)
            # This has the gradient of the KL, and spares the backward pass a softmax.
            pull = mx.stop_gradient(_softmax(rows) - _softmax(_rows(wanted, temperature)))
            return (pull * rows).sum(-1).mean()

        own, parts = self._ranks.share(batches), []
        for number, (batch, wanted) in enumerate([(b, self._teacher(b)) for b in own]):
            with mx.stream(streams()[number % len(streams())]):
                parts.append(mx.grad(surrogate)(variables, batch, wanted))
        mx.eval(parts)
        sums = {k: sum((part[k] for part in parts), mx.zeros_like(v)) for k, v in variables.items()}
        return {name: self._ranks.total(array) / len(batches) for name, array in sums.items()}


def tune(
    teacher: Callable[[Any], mx.array],
    student: nn.Module,
    batches: Sequence[Any],
    validation: Sequence[Any] | None = None,
    epochs: int = 1,
    learning_rate: float | None = None,
    temperature: float = 1.0,
    forward: Forward = call_model,
    seed: int = 0,
    progress: Progress | None = None,
    ranks: Ranks = ALONE,
) -> tuple[Distillation, Arrays]:
    """`distill`, with the tuned parameters returned, not installed. Each rank has all batches."""
    if validation is None:
        validation, batches = batches[::8], [b for i, b in enumerate(batches) if i % 8]
    if not batches or not validation:
        raise OptionError("distillation needs at least two batches, since one is held out")
    loop, generator = _Loop(teacher, student, forward, ranks), np.random.default_rng(seed)
    order = [batches[i] for _ in range(epochs) for i in generator.permutation(len(batches))]
    size = max(_BATCHES_A_STEP, ranks.size)
    steps = math.ceil(len(order) / size)
    rate = optimizers.cosine_decay(learning_rate or loop.student.learning_rate, steps + 1)
    optimizer = optimizers.Adam(rate, eps=1e-12, bias_correction=True)
    progress = progress or Progress()
    progress.stage("Distilling", steps)

    best = variables = loop.student.start
    before = least = loop.validate(variables, validation)
    best_step = 0
    for step in range(1, steps + 1):
        gradients = loop.gradients(variables, order[(step - 1) * size : step * size], temperature)
        # The optimizer would read the dots in names as a tree.
        trees = ({"": [*arrays.values()]} for arrays in (gradients, variables))
        updated = optimizer.apply_gradients(*trees)
        variables = dict(zip(variables, updated[""], strict=True))
        mx.eval(variables, optimizer.state)
        due = (steps - step) % math.ceil(steps / _VALIDATIONS) == 0
        if due and (kl := loop.validate(variables, validation)) < least:
            best, least, best_step = variables, kl, step
        progress.advance()
    tuned = evaluated(loop.student.stored(best)) if best_step else {}
    return Distillation(before, least, steps, best_step), tuned


@bounded_cache()
def distill(
    teacher: nn.Module,
    student: nn.Module,
    batches: Iterable[Any],
    *,
    validation: Iterable[Any] | None = None,
    epochs: int = 1,
    learning_rate: float | None = None,
    temperature: float = 1.0,
    forward: Forward = call_model,
    seed: int = 0,
) -> Distillation:
    """Tune `student` in place towards the teacher's logits, and keep its best state.

    A student with quantized weights keeps its codes, and has its scales, biases and norms
    tuned. Any other student has all its trainable parameters tuned. If no step improves on the
    held-out batches, the student stays as it was.

    Args:
        batches: Inputs for both models: an array, a tuple of arguments or a dict of them.
        validation: Held-out batches. By default, every eighth of `batches`.
        forward: Takes a model and a batch and gives logits, where a plain call does not.
    """
    if epochs < 1 or not temperature > 0 or not (learning_rate is None or learning_rate > 0):
        raise OptionError("epochs, learning_rate and temperature must be positive")
    held_out = None if validation is None else listed_batches(validation)
    batches, settings = listed_batches(batches), (epochs, learning_rate, temperature, forward, seed)
    with evaluating(teacher):
        result, tuned = tune(
            lambda b: evaluated(forward(teacher, b)), student, batches, held_out, *settings
        )
    student.load_weights(list(tuned.items()), strict=False)
    return result
