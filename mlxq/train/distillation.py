"""Tuning a student to give a teacher's predictions."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.engine.in_place import sparing_batches
from mlxq.engine.model import Forward, call_model, evaluating, listed_batches
from mlxq.quality.divergence import Predictions, by_positions, softmax
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.long_work import long_work
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.train.parameters import Arrays
from mlxq.train.state import Distillation, State
from mlxq.train.students import Student, student_of

_BATCHES_A_STEP = 2
_VALIDATIONS = 4
_WARM_UP = 0.05


def held_out(batches: Sequence[Any], most: int | None = None) -> tuple[list[Any], list[Any]]:
    """The batches to train on, and every eighth to validate on, or fewer."""
    stride = max(8, math.ceil(len(batches) / most) if most else 0)
    return [batch for i, batch in enumerate(batches) if i % stride], list(batches[::stride])


def _kl(pair: tuple[mx.array, mx.array]) -> float:
    def of_rows(wanted: mx.array, found: mx.array) -> mx.array:
        return Predictions.of(wanted).kl_to(Predictions.of(found))

    return float(by_positions(of_rows, *pair).sum())


@dataclass(frozen=True)
class Tuning:
    """`teacher` gives the logits of some batches. Each rank has all the batches."""

    teacher: Callable[[Sequence[Any]], list[mx.array]]
    student: Student
    batches: Sequence[Any]
    validation: Sequence[Any]
    epochs: int = 1
    learning_rate: float | None = None
    temperature: float = 1.0
    seed: int = 0
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        if not self.batches or not self.validation:
            raise OptionError("distillation needs at least two batches, since one is held out")
        if not self.student.start:
            raise OptionError("the student has no scales, norms or trainable floats to tune")

    def _validate(self, variables: Arrays) -> float:
        total, count, own = 0.0, 0, self.ranks.share(self.validation)
        for start in range(0, len(own), _BATCHES_A_STEP):
            batches = own[start : start + _BATCHES_A_STEP]
            outputs = self.teacher(batches), self.student.outputs(variables, batches)
            for wanted, found in (pairs := list(zip(*outputs, strict=True))):
                if wanted.shape != found.shape:
                    raise OptionError(
                        f"the teacher gives {wanted.shape}, the student {found.shape}"
                    )
                count += math.prod(found.shape[:-1])
            total += sum(parallel_map(_kl, pairs))
        totals, counts = zip(*self.ranks.gather([total, count]), strict=True)
        return float(sum(totals) / sum(counts))

    def _pull(self, logits: mx.array, wanted: mx.array) -> mx.array:
        """The gradient of the KL."""
        if self.temperature != 1:
            logits, wanted = logits / self.temperature, wanted / self.temperature
        return softmax(logits) - softmax(wanted.astype(mx.float32))

    def _gradients(self, variables: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        own = self.ranks.share(batches)
        sums = self.student.gradients(variables, own, self.teacher(own) if own else [], self._pull)
        return [self.ranks.total(sums[name]) / len(batches) for name in variables]

    def run(self, progress: Progress, state: State | None = None) -> Iterator[State]:
        """The state after each step. An earlier run's `state` gives the same result as that run."""
        generator, batches = np.random.default_rng(self.seed), self.batches
        order = [
            batches[i] for _ in range(self.epochs) for i in generator.permutation(len(batches))
        ]
        size = max(_BATCHES_A_STEP, self.ranks.size)
        steps = math.ceil(len(order) / size)
        rate = self.learning_rate or self.student.learning_rate(steps)
        betas = [self.student.momentum, 0.999]
        optimizer = optimizers.Adam(rate, betas, eps=1e-12, bias_correction=True)
        progress.stage("Distilling", steps - (state.result.steps if state else 0))
        if state:
            optimizer.state = tree_unflatten(state.optimizer)
        else:
            before = self._validate(start := self.student.start)
            state = State(Distillation(before, before, 0, 0), start, start, [])
        for step in range(state.result.steps + 1, steps + 1):
            gradients = self._gradients(state.variables, order[(step - 1) * size : step * size])
            optimizer.learning_rate = rate * min(step / (_WARM_UP * steps), 1 - (step - 1) / steps)
            # The optimizer would read the dots in names as a tree.
            moved = optimizer.apply_gradients(
                {"all": gradients}, {"all": [*state.variables.values()]}
            )
            del gradients
            variables = dict(zip(state.variables, moved["all"], strict=True))
            moments = tree_flatten(optimizer.state)
            mx.eval(variables, moments)
            state = State(replace(state.result, steps=step), variables, state.best, moments)
            due = (steps - step) % math.ceil(steps / _VALIDATIONS) == 0
            if due and (kl := self._validate(variables)) < state.result.kl_after:
                result = replace(state.result, kl_after=kl, best_step=step)
                state = replace(state, result=result, best=variables)
            yield state
            progress.advance()

    def tuned(self, state: State) -> Arrays:
        """The student's parameters that change."""
        return evaluated(self.student.stored(state.best)) if state.result.improved else {}


@long_work()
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
    sets = listed_batches(batches), None if validation is None else listed_batches(validation)
    training, held = held_out(sets[0]) if sets[1] is None else (sets[0], sets[1])
    forward = sparing_batches(forward)

    def teach(batches: Sequence[Any]) -> list[mx.array]:
        return [evaluated(forward(teacher, batch)) for batch in batches]

    settings = epochs, learning_rate, temperature, seed
    with evaluating(teacher):
        tuning = Tuning(teach, student_of(student, forward), training, held, *settings)
        [state] = deque(tuning.run(Progress()), maxlen=1)
    student.load_weights(list(tuning.tuned(state).items()), strict=False)
    return state.result
