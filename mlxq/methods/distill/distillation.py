"""Tuning a student model to match a teacher's predictions.

This is knowledge distillation (Hinton et al., 2015, arXiv:1503.02531), using Adam on the mean of
KL(teacher ‖ student). For a quantized student, it is like the end-to-end phase of EfficientQAT
(Chen et al., 2024, arXiv:2407.11062), but it uses the teacher's logits and also tunes the norms.
The state that does best on held-out batches is kept, so tuning never makes the held-out loss worse.
"""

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

from mlxq.calibration.sets import hold_out
from mlxq.methods.distill.parameters import Arrays
from mlxq.methods.distill.resident import resident_student
from mlxq.methods.distill.state import Distillation, State
from mlxq.methods.distill.student import Student
from mlxq.model.engine.in_place import protecting_batches
from mlxq.model.engine.model import Forward, call_model, evaluating, listed_batches
from mlxq.quality.divergence import Predictions, map_positions, softmax
from mlxq.runtime import OptionError, Progress
from mlxq.runtime.long_work import long_work
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import evaluated, paced, parallel_map

# Returns the logits of each batch.
Teacher = Callable[[Sequence[Any]], list[mx.array]]

BATCHES_A_STEP = 2
_VALIDATIONS = 4
_WARM_UP = 0.05


# One batch in this many is held out for validation.
HELD_OUT_STRIDE = 8


def _summed_kl(logits: tuple[mx.array, mx.array]) -> float:
    def kl(teacher: mx.array, student: mx.array) -> mx.array:
        return Predictions.of(teacher).kl_to(Predictions.of(student))

    return float(map_positions(kl, *logits).sum())


@dataclass(frozen=True)
class Tuning:
    """One distillation. Every rank has all the batches."""

    teacher: Teacher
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
        if not self.student.params.start:
            raise OptionError("the student has no scales, norms or trainable floats to tune")

    def _validate(self, variables: Arrays) -> float:
        """Return the mean KL on the held-out batches, which are divided among the ranks."""
        total = 0.0
        positions = 0
        share = self.ranks.share(self.validation)
        for start in range(0, len(share), BATCHES_A_STEP):
            batches = share[start : start + BATCHES_A_STEP]
            targets = self.teacher(batches)
            pairs = list(zip(targets, self.student.outputs(variables, batches), strict=True))
            for target, logits in pairs:
                if target.shape != logits.shape:
                    raise OptionError(
                        f"the teacher gives {target.shape}, the student {logits.shape}"
                    )
                positions += math.prod(logits.shape[:-1])
            total += sum(parallel_map(_summed_kl, pairs))
        totals, counts = zip(*self.ranks.gather([total, positions]), strict=True)
        return float(sum(totals) / sum(counts))

    def _kl_gradient(self, logits: mx.array, target: mx.array) -> mx.array:
        if self.temperature != 1:
            logits = logits / self.temperature
            target = target / self.temperature
        return softmax(logits) - softmax(target.astype(mx.float32))

    def _gradients(self, variables: Arrays, batches: Sequence[Any]) -> list[mx.array]:
        share = self.ranks.share(batches)
        targets = self.teacher(share) if share else []
        sums = self.student.gradients(variables, share, targets, self._kl_gradient)
        return [self.ranks.total(sums[name]) / len(batches) for name in variables]

    def _shuffled_batches(self) -> list[Any]:
        generator = np.random.default_rng(self.seed)
        batches = []
        for _ in range(self.epochs):
            batches += [self.batches[i] for i in generator.permutation(len(self.batches))]
        return batches

    def _step(self, state: State, optimizer: optimizers.Adam, batches: Sequence[Any]) -> State:
        gradients = self._gradients(state.variables, batches)
        # Pass lists, because the optimizer would treat the dots in names as a tree.
        moved = optimizer.apply_gradients({"all": gradients}, {"all": [*state.variables.values()]})
        del gradients
        variables = dict(zip(state.variables, moved["all"], strict=True))
        moments = tree_flatten(optimizer.state)
        mx.eval(variables, moments)
        result = replace(state.result, steps=state.result.steps + 1)
        return State(result, variables, state.best, moments)

    def _keep_if_best(self, state: State) -> State:
        kl = self._validate(state.variables)
        if not kl < state.result.kl_after:
            return state
        result = replace(state.result, kl_after=kl, best_step=state.result.steps)
        return replace(state, result=result, best=state.variables)

    def run(self, progress: Progress, state: State | None = None) -> Iterator[State]:
        """Yield the state after each step. Resuming from a `state` gives the same final result."""
        batches = self._shuffled_batches()
        size = max(BATCHES_A_STEP, self.ranks.size)
        steps = math.ceil(len(batches) / size)
        rate = self.learning_rate or self.student.learning_rate(steps)
        betas = [self.student.momentum, 0.999]
        optimizer = optimizers.Adam(rate, betas, eps=1e-12, bias_correction=True)

        progress.stage("Distilling", steps - (state.result.steps if state else 0))
        if state:
            optimizer.state = tree_unflatten(state.optimizer)
        else:
            start = self.student.params.start
            kl = self._validate(start)
            state = State(Distillation(kl, kl, steps=0, best_step=0), start, start, [])

        for step in range(state.result.steps + 1, steps + 1):
            warm_up = step / (_WARM_UP * steps)
            decay = 1 - (step - 1) / steps
            optimizer.learning_rate = rate * min(warm_up, decay)
            state = self._step(state, optimizer, batches[(step - 1) * size : step * size])
            if (steps - step) % math.ceil(steps / _VALIDATIONS) == 0:
                state = self._keep_if_best(state)
            yield state
            progress.advance()

    def tuned(self, state: State) -> Arrays:
        """Return the student's best parameters, or none if no step improved on the start."""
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

    A student with quantized weights keeps its codes, and its scales, biases and norms are tuned.
    For any other student, all trainable parameters are tuned. If no step improves the held-out
    loss, the student is left unchanged.

    Args:
        teacher: The module whose logits are the target. It is not changed.
        student: A module whose logits have the same shape.
        batches: Inputs for both models: an array, a tuple of arguments or a dict of them.
        validation: Held-out batches. By default, every eighth of `batches`.
        epochs: The number of passes over the batches.
        learning_rate: Adam's peak learning rate. The default depends on the student's kind and
            size.
        temperature: Both models' logits are divided by it for the gradient.
        forward: Takes a model and a batch, and returns logits. Use it if a plain call does not.
        seed: The seed for the order of the batches.

    Returns:
        The held-out KL before and after, and the step that was kept.

    Raises:
        OptionError: There are fewer than two batches, the logits differ in shape, the student has
            nothing to tune, or a number is not positive.

    Example:
        >>> student = mlxq.nn.quantize(copy.deepcopy(teacher), bits=3)
        >>> mlxq.distill(teacher, student, batches).kl_after
    """
    if epochs < 1 or not temperature > 0 or not (learning_rate is None or learning_rate > 0):
        raise OptionError("epochs, learning_rate and temperature must be positive")
    if validation is None:
        training, held = hold_out(listed_batches(batches), HELD_OUT_STRIDE)
    else:
        training = listed_batches(batches)
        held = listed_batches(validation)
    forward = protecting_batches(forward)

    def teach(batches: Sequence[Any]) -> list[mx.array]:
        return [paced(forward(teacher, batch)) for batch in batches]

    with evaluating(teacher):
        tuning = Tuning(
            teach,
            resident_student(student, forward),
            training,
            held,
            epochs,
            learning_rate,
            temperature,
            seed,
        )
        [last_state] = deque(tuning.run(Progress()), maxlen=1)
    student.load_weights(list(tuning.tuned(last_state).items()), strict=False)
    return last_state.result
