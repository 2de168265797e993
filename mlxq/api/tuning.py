"""`--distill`: tuning a staged checkpoint against its source."""

import json
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from mlxq.api.job import Job
from mlxq.api.open_model import OpenModel
from mlxq.engine.lockstep import run_streamed
from mlxq.engine.materialize import materialize
from mlxq.formats.folder import Folder
from mlxq.output.files import put_in_place
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.quality.measures import Figures
from mlxq.quality.report import figure
from mlxq.runtime import OptionError, Silence, SourceError, blaming, size_text
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated, on_cpu
from mlxq.train.distillation import Distillation, tune

_TUNED = "tuned.safetensors"


def check_memory(job: Job, plan: Plan) -> None:
    """The backward pass holds a dense copy of the student for each batch in flight."""
    needed = plan.parameters * (16 if on_cpu() else 6)
    if job.options.distill and needed > (room := usable_memory()):
        raise OptionError(
            f"--distill needs about {size_text(needed)} of memory for this model, and "
            f"{size_text(room)} can be used; drop it, since the methods themselves stream"
        )


def _tuned(job: Job, stage: Stage) -> Path:
    """A file with the tuned tensors, and the figures in its metadata."""
    opened, batches, file = job.opened, job.samples.for_tuning(), stage.scratch / _TUNED
    staged = OpenModel(Folder(stage.checkpoint), Silence(), opened.trust_remote_code)
    with blaming(SourceError, "cannot run the model for --distill"):
        result, tuned = tune(
            lambda batch: run_streamed(opened.model, [batch])[0],
            materialize(staged.model),
            batches,
            forward=opened.task.forward,
            seed=job.options.seed or 0,
            progress=job.progress,
            ranks=job.ranks,
        )
    mx.save_safetensors(str(file), tuned, {"result": json.dumps(asdict(result))})
    return file


def tune_checkpoint(
    job: Job, plan: Plan, stage: Stage
) -> tuple[Figures | None, dict[str, mx.array]]:
    """The figures and the tuned tensors, which are stored apart before any shard is changed."""
    if not job.options.distill:
        return None, {}
    if not (file := stage.file(_TUNED)).exists():
        put_in_place(_tuned(job, stage), file)
    tuned, metadata = mx.load(str(file), return_metadata=True)
    result = Distillation(**json.loads(metadata["result"]))
    if not result.improved:
        job.progress.note("Distillation did not help on held-out text; the model stays as it was.")
    with open_shards(stage.checkpoint, Layout(plan.stored())) as writer:
        for name, array in evaluated(tuned).items():
            writer.write(name, 0, array)
    return {key: figure(value) for key, value in asdict(result).items()}, tuned
