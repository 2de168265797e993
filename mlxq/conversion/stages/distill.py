"""The distillation stage: tuning a staged checkpoint's scales, biases and norms to its source."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

import mlx.core as mx

from mlxq.calibration.sets import CalibrationSet, hold_out
from mlxq.conversion.result import Tuned
from mlxq.conversion.sinks.shards import ShardSink, share_file
from mlxq.conversion.sizes import Size
from mlxq.methods.distill.checkpoint import teacher_and_student
from mlxq.methods.distill.distillation import HELD_OUT_STRIDE, Tuning
from mlxq.methods.distill.state import Distillation, State
from mlxq.methods.driver import planned_tensors
from mlxq.model.engine.backward import Backward, GradientRequest
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, Progress, SourceError, blaming, size_text
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel
from mlxq.storage.output.files import load_state, save_state
from mlxq.storage.output.shards import Layout, open_shards

# The files in a stage from which an interrupted distillation resumes.
_TEXT = "tuning-text.safetensors"
_STATE = "tuning.safetensors"
_TUNED = "tuned.safetensors"
_FILE_VERSION = 2
_HELD_OUT_BATCHES = 4
_TRIAL_TOKENS = 8
# Float32 copies of each scale and bias: its variable, best value, moments and gradients.
_COPIES_IN_MEMORY = 9
# The state has four copies, and the next state is written before the old one is removed.
_COPIES_ON_DISK = 8
_WORK_FOR_EACH_SAVE = 100


def _trainable_bytes(plan: Plan) -> int:
    layers = [layer for layer in plan.layers.values() if layer.scheme]
    return sum(2 * layer.specs(mx.float32)["scales"].nbytes for layer in layers)


def distillation_disk_bytes(plan: Plan) -> int:
    return _COPIES_ON_DISK * _trainable_bytes(plan)


def distillation_memory_bytes(plan: Plan) -> int:
    return _COPIES_IN_MEMORY * _trainable_bytes(plan)


def check_can_distill(opened: BoundModel, plan: Plan) -> None:
    """Refuse a model that is too large or has no gradient, before hours of quantizing."""
    needed = distillation_memory_bytes(plan)
    room = usable_memory()
    if needed > room:
        raise OptionError(
            f"--distill needs about {size_text(needed)} of memory for this model, and "
            f"{size_text(room)} can be used; raise --group-size, or drop it"
        )
    batch = opened.task.example(_TRIAL_TOKENS)
    with blaming(SourceError, "--distill needs gradients, which MLX cannot compute for this model"):
        backward = Backward(opened.model, batch)
        backward(batch, mx.ones_like, GradientRequest(plan.quantized, lambda _: None, {}))


def _batches(calibration: CalibrationSet, sink: ShardSink) -> Sequence[mx.array]:
    """Return the batches to tune on. They are saved, because sampling them is slow."""
    if not sink.kept_file(_TEXT).exists():
        batches = calibration.for_distillation()
        numbered = {str(number): batch for number, batch in enumerate(batches)}
        sink.keep(_TEXT, lambda file: save_state(file, _FILE_VERSION, numbered))
    numbered, _ = load_state(sink.kept_file(_TEXT), _FILE_VERSION)
    return [numbered[str(number)] for number in range(len(numbered))]


def _train(tuning: Tuning, sink: ShardSink, progress: Progress) -> State:
    """Train, and return the last state. Save it on Ctrl-C, and periodically for 1% of the time."""
    state = None
    if sink.kept_file(_STATE).exists():
        state = State.load(sink.kept_file(_STATE))
        progress.note(f"Resuming the distillation after step {state.result.steps}.")
    next_save = 0.0
    states = tuning.run(progress, state)
    try:
        for state in states:
            now = time.monotonic()
            if now > next_save:
                sink.keep(_STATE, state.save)
                next_save = now + _WORK_FOR_EACH_SAVE * (time.monotonic() - now)
    except KeyboardInterrupt:
        if state:
            sink.keep(_STATE, state.save)
        raise
    assert state
    return state


def _tune(
    teacher: LazyModel,
    quantized: LazyModel,
    batches: Sequence[mx.array],
    sink: ShardSink,
    size: Size,
    room: int,
    ranks: Ranks,
    progress: Progress,
) -> None:
    """Write a file with the tuned tensors, and with the outcome in its metadata.

    Args:
        room: The memory that is left beside the optimizer's.
    """
    compensated = size.method.sequential
    with blaming(SourceError, "cannot run the model for --distill"):
        run_teacher, student = teacher_and_student(teacher, quantized, batches, compensated, room)
        stride = max(HELD_OUT_STRIDE, math.ceil(len(batches) / _HELD_OUT_BATCHES))
        training, validation = hold_out(batches, stride)
        tuning = Tuning(run_teacher, student, training, validation, seed=size.seed, ranks=ranks)
        state = _train(tuning, sink, progress)
    tensors = tuning.tuned(state)
    result = asdict(state.result)
    sink.keep(_TUNED, lambda file: save_state(file, _FILE_VERSION, tensors, result=result))


def distill(
    model: LazyModel,
    calibration: CalibrationSet,
    size: Size,
    plan: Plan,
    sink: ShardSink,
    ranks: Ranks,
    progress: Progress,
) -> Tuned:
    """Tune the tensors in a sink's shards.

    The result is saved separately before any shard changes.
    """
    for name in (_TEXT, _STATE, _TUNED):
        share_file(ranks, sink.kept_file(name))
    if not sink.kept_file(_TUNED).exists():
        weights = {f"{path}.weight": weight for path, weight in sink.layers().items()}
        quantized = replace(model, tensors=planned_tensors(model, plan) | weights)
        batches = _batches(calibration, sink)
        room = usable_memory() - distillation_memory_bytes(plan)
        _tune(model, quantized, batches, sink, size, room, ranks, progress)

    tensors, facts = load_state(sink.kept_file(_TUNED), _FILE_VERSION)
    outcome = Distillation(**facts["result"])
    if not outcome.improved:
        progress.note("Distillation did not help on held-out text, so the untuned model is kept.")
    with open_shards(sink.folder, Layout(plan.stored())) as writer:
        for name, array in tensors.items():
            writer.write(name, 0, array)
    return Tuned(outcome, tensors)
