"""`--distill`: tuning a staged checkpoint against its source."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.api.open_model import OpenModel
from mlxq.api.samples import running_the_model
from mlxq.engine.lockstep import run_streamed
from mlxq.engine.materialize import materialize
from mlxq.formats.folder import Folder
from mlxq.output.durable import put_in_place
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.quality.report import figure
from mlxq.runtime.errors import OptionError
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.progress import Progress, Silence
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import evaluated, on_cpu
from mlxq.runtime.wording import size_text
from mlxq.train.distillation import Distillation, tune

_TUNED = "tuned.safetensors"


def check_room(plan: Plan) -> None:
    """The backward pass holds a dense copy of the student for each batch in flight."""
    needed = plan.parameters * (16 if on_cpu() else 6)
    if needed > (room := usable_memory()):
        raise OptionError(
            f"--distill needs about {size_text(needed)} of memory for this model, and "
            f"{size_text(room)} can be used; drop it, or use --method gptq, which streams"
        )


def _tuned(
    opened: OpenModel,
    stage: Stage,
    batches: list[mx.array],
    seed: int,
    ranks: Ranks,
    progress: Progress,
) -> Path:
    """A file with the tuned tensors, and the figures in its metadata."""
    staged = OpenModel(Folder(stage.checkpoint), Silence(), opened.trust_remote_code)
    with running_the_model("for --distill"):
        result, tuned = tune(
            lambda batch: run_streamed(opened.model, [batch])[0],
            materialize(staged.model),
            batches,
            forward=opened.architecture.forward,
            seed=seed,
            progress=progress,
            ranks=ranks,
        )
    mx.save_safetensors(
        str(file := stage.scratch / _TUNED), tuned, {"result": json.dumps(asdict(result))}
    )
    return file


def distill_staged(
    opened: OpenModel,
    stage: Stage,
    plan: Plan,
    batches: Callable[[], list[mx.array]],
    seed: int,
    ranks: Ranks,
    progress: Progress,
) -> tuple[dict[str, Any], dict[str, mx.array]]:
    """The figures and the tuned tensors, which are stored apart before any shard is changed."""
    if not (file := stage.file(_TUNED)).exists():
        put_in_place(_tuned(opened, stage, batches(), seed, ranks, progress), file)
    tuned, metadata = mx.load(str(file), return_metadata=True)
    result = Distillation(**json.loads(metadata["result"]))
    if not result.improved:
        progress.note("Distillation did not help on held-out text, so the model stays as it was.")
    with open_shards(stage.checkpoint, Layout(plan.stored())) as writer:
        for name, array in evaluated(tuned).items():
            writer.write(name, 0, array)
    return {key: figure(value) for key, value in asdict(result).items()}, tuned
