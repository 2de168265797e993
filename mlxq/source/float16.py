"""Avoiding float16 for models that overflow it. bfloat16 has the same range as float32."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxq.model.arch.advice import tower_layers
from mlxq.model.engine.layers import parts_of
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.plan.precision import NEAR_OVERFLOW, largest_weight
from mlxq.quality.overflow import try_float16
from mlxq.runtime import Progress, QuantizationError, SourceError, blaming, some_of
from mlxq.source.binding import BoundModel
from mlxq.tasks.task import Task
from mlxq.tensor.checks import cast
from mlxq.tensor.dtypes import is_float


@dataclass(frozen=True)
class Headroom:
    """The result of testing a source in float16.

    Attributes:
        peak: The largest value that was seen.
        failure: How the model fails in float16, if it does.
        doubt: What could not be tested, if anything.
    """

    peak: float = 0.0
    failure: str = ""
    doubt: str = ""

    @property
    def danger(self) -> str:
        """Why float16 is not known to be safe, if it is not."""
        if self.failure:
            return self.failure
        if self.peak > NEAR_OVERFLOW:
            return f"values of {self.peak:.3g} come close to overflow"
        return self.doubt


def cast_model(opened: BoundModel, dtype: mx.Dtype) -> LazyModel:
    """Cast the model's floats, except those that must keep their own type."""
    tensors = dict(opened.model.tensors)
    uncast = opened.inventory.uncast
    for name, tensor in tensors.items():
        if is_float(tensor.dtype) and name not in uncast:
            tensors[name] = cast(name, tensor, dtype)
    return replace(opened.model, tensors=tensors)


def _unreached_towers(model: LazyModel, batches: list[Any]) -> list[str]:
    """Name the projectors, and the parts with their own blocks, that these batches never reach."""
    reached = model.schedule(batches).order
    missed = model.layers.keys() - reached
    projectors = {path.partition(".")[0] for path in tower_layers(model.module, missed)}

    def has_blocks(part: str) -> bool:
        inside = (path.removeprefix(part) for path in missed if path.startswith(f"{part}."))
        return any(segment.isdigit() for path in inside for segment in path.split("."))

    return [part for part in parts_of(missed, reached) if part in projectors or has_blocks(part)]


def measure_headroom(opened: BoundModel, progress: Progress, reads_weights: bool) -> Headroom:
    """Run the source in float16, on every kind of input that it can be given.

    Args:
        reads_weights: Check the weights first, so that a weight that overflows does not raise an
            error.
    """
    peak = largest_weight(opened.model.tensors.values()) if reads_weights else 0.0
    if peak > NEAR_OVERFLOW:
        return Headroom(peak)
    model = cast_model(opened, mx.float16)
    try:
        with blaming(SourceError, "the model does not run"):
            batches = opened.task.trial_batches()
            trial = try_float16(model, batches, progress, compare=True)
            missed = _unreached_towers(model, batches)
    except SourceError as error:
        return Headroom(peak, doubt=f"it could not be tried: {error}")
    doubt = f"no input could be made for {some_of(missed)}" if missed else ""
    return Headroom(max(peak, trial.peak), trial.failure, doubt)


def _remedy(task: Task) -> str:
    if task.architecture.always_float16:
        return f"{task.library} runs it in no other type"
    return "use --dtype bfloat16"


def insist_on_float16(task: Task, headroom: Headroom, progress: Progress) -> None:
    """For a model that must be float16, refuse it if it fails, and warn if it is at risk."""
    remedy = _remedy(task)
    if headroom.failure:
        raise QuantizationError(f"this model does not run in float16: {headroom.failure}; {remedy}")
    if headroom.danger:
        progress.warn(f"This model may overflow float16, as {headroom.danger}; {remedy}.")


def verify_in_float16(task: Task, result: LazyModel, progress: Progress) -> None:
    """Test the result in float16 too, because rounding and tuning change the activations."""
    try:
        with blaming(SourceError, "the model does not run"):
            failure = try_float16(result, task.trial_batches(), progress).failure
    except SourceError:  # `measure_headroom` has already reported this.
        return
    if failure:
        raise QuantizationError(f"the result does not run in float16: {failure}; {_remedy(task)}")


@dataclass(frozen=True)
class Float16Policy:
    """Decides when a source is tested in float16, and which type it gets if the test fails.

    Attributes:
        is_chosen: The user specified the float type.
        narrows: The source is float32, so mlxq chooses between float16 and bfloat16.
        runs_model: The run executes the model anyway, so a test adds little time.
    """

    opened: BoundModel
    is_chosen: bool
    narrows: bool
    runs_model: bool

    @property
    def _is_fixed(self) -> bool:
        return self.is_chosen or self.opened.architecture.always_float16

    def applies_to(self, plan: Plan) -> bool:
        """Whether to test float16: after any cast to it, or if the model runs anyway."""
        if self.opened.architecture.always_float16:
            return True
        if plan.dtype != mx.float16:
            return False
        tensors = self.opened.model.tensors
        is_cast = any(tensors[name].dtype != spec.dtype for name, spec in plan.tensors.items())
        return is_cast or self.runs_model

    def try_source(self, plan: Plan, progress: Progress) -> Headroom | None:
        """Test the source in float16. Return the result if it is needed to choose the type.

        Raises:
            QuantizationError: The model must be float16, and fails in that type.
        """
        if not self.applies_to(plan):
            return None
        headroom = measure_headroom(self.opened, progress, reads_weights=self.narrows)
        if not self._is_fixed:
            return headroom
        insist_on_float16(self.opened.task, headroom, progress)
        return None

    def safe_dtype(self, headroom: Headroom, peak: float, progress: Progress) -> mx.Dtype:
        """Return float16 or bfloat16. `peak` is the largest activation of the calibration."""
        if not self.narrows:
            if not headroom.failure:
                return mx.float16
            progress.note(f"Casting the source to bfloat16: in float16, {headroom.failure}.")
            return mx.bfloat16
        danger = replace(headroom, peak=max(headroom.peak, peak)).danger
        if not danger:
            progress.note("Casting the float32 source to float16.")
            return mx.float16
        progress.note(f"Casting the float32 source to bfloat16. As for float16, {danger}.")
        return mx.bfloat16
