"""`--distill`: tuning a staged checkpoint against its source."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlxq.api.catch_up import share_file
from mlxq.api.checkpoint import written_layers
from mlxq.api.job import Job
from mlxq.engine.backward import Backward, Wanted
from mlxq.engine.lockstep import run_streamed
from mlxq.methods.driver import planned_tensors
from mlxq.output.files import put_in_place, write_arrays
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.quality.measures import Figures
from mlxq.quality.report import figure
from mlxq.runtime import OptionError, SourceError, blaming, size_text
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated
from mlxq.train.distillation import Tuning, held_out
from mlxq.train.packed import PackedStudent
from mlxq.train.state import Distillation, State

_TEXT, _STATE, _TUNED = (f"{name}.safetensors" for name in ("tuning-text", "tuning", "tuned"))
_HELD_OUT_BATCHES, _TRIAL_TOKENS = 4, 8
# Float32 copies of each scale and bias: its variable, best value, moments and gradients.
_COPIES = 9
_WORK_FOR_EACH_SAVE = 100


def _state_bytes(plan: Plan) -> int:
    layers = (layer for layer in plan.layers.values() if layer.scheme)
    return sum(2 * layer.specs(mx.float32)["scales"].nbytes for layer in layers)


def tuning_disk_bytes(job: Job, plan: Plan) -> int:
    """The state has four copies, and the next is written beside it."""
    return 8 * _state_bytes(plan) if job.options.distill else 0


def check_tuning(job: Job, plan: Plan) -> None:
    """Before the hours of work that come first."""
    if not job.options.distill:
        return
    if (needed := _COPIES * _state_bytes(plan)) > (room := usable_memory()):
        raise OptionError(
            f"--distill needs about {size_text(needed)} of memory for this model, and "
            f"{size_text(room)} can be used; raise --group-size, or drop it"
        )
    model, batch = job.opened.model, job.opened.task.example(_TRIAL_TOKENS)
    with blaming(SourceError, "--distill needs gradients, which MLX cannot take of this model"):
        Backward(model, batch)(batch, mx.ones_like, Wanted(plan.quantized, lambda _: None, {}))


def _keep(stage: Stage, name: str, write: Callable[[Path], None]) -> None:
    write(stage.scratch / name)
    put_in_place(stage.scratch / name, stage.file(name))


def _batches(job: Job, stage: Stage) -> Sequence[mx.array]:
    """Kept, since a model takes long to write them."""
    if not stage.file(_TEXT).exists():
        numbered = {str(number): batch for number, batch in enumerate(job.samples.for_tuning())}
        _keep(stage, _TEXT, lambda file: write_arrays(file, numbered))
    numbered = evaluated(mx.load(str(stage.file(_TEXT))))
    return [numbered[str(number)] for number in range(len(numbered))]


def _last_state(tuning: Tuning, job: Job, stage: Stage) -> State:
    """Saves as often as costs a hundredth of the time, and when it is interrupted."""
    state = State.load(stage.file(_STATE)) if stage.file(_STATE).exists() else None
    if state:
        job.progress.note(f"Resuming the distillation after step {state.result.steps}.")
    due, states = 0.0, tuning.run(job.progress, state)
    try:
        for state in states:
            if (now := time.monotonic()) > due:
                _keep(stage, _STATE, state.save)
                due = now + _WORK_FOR_EACH_SAVE * (time.monotonic() - now)
    except KeyboardInterrupt:
        if state:
            _keep(stage, _STATE, state.save)
        raise
    assert state
    return state


def _tune(job: Job, plan: Plan, stage: Stage) -> None:
    """Leaves a file with the tuned tensors, and the figures in its metadata."""
    source, batches = job.opened.model, _batches(job, stage)
    layers = {f"{path}.weight": x for path, x in written_layers(stage.checkpoint, plan).items()}
    model = replace(source, tensors=planned_tensors(source, plan) | layers)
    with blaming(SourceError, "cannot run the model for --distill"):
        teacher = partial(run_streamed, source, schedule=source.schedule(batches[:1]))
        student = PackedStudent(model, batches[0], compensated=job.method.sequential)
        sets = held_out(batches, _HELD_OUT_BATCHES)
        tuning = Tuning(teacher, student, *sets, seed=job.options.seed or 0, ranks=job.ranks)
        state = _last_state(tuning, job, stage)
    tuned, figures = tuning.tuned(state), {"result": json.dumps(asdict(state.result))}
    _keep(stage, _TUNED, lambda file: write_arrays(file, tuned, figures))


def tune_checkpoint(
    job: Job, plan: Plan, stage: Stage
) -> tuple[Figures | None, dict[str, mx.array]]:
    """The figures and the tuned tensors, which are stored apart before any shard is changed."""
    if not job.options.distill:
        return None, {}
    for name in (_TEXT, _STATE, _TUNED):
        share_file(job.ranks, stage.file(name))
    if not (file := stage.file(_TUNED)).exists():
        _tune(job, plan, stage)
    tuned, metadata = mx.load(str(file), return_metadata=True)
    result = Distillation(**json.loads(metadata["result"]))
    if not result.improved:
        job.progress.note("Distillation did not help on held-out text; the model stays as it was.")
    with open_shards(stage.checkpoint, Layout(plan.stored())) as writer:
        for name, array in evaluated(tuned).items():
            writer.write(name, 0, array)
    return {key: figure(value) for key, value in asdict(result).items()}, tuned
