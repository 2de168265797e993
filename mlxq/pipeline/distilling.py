"""`--distill`: tuning a staged checkpoint against its source."""

from dataclasses import asdict
from typing import Any

import mlx.core as mx

from mlxq.formats.folder import Folder
from mlxq.formats.journal import forget_progress
from mlxq.formats.staging import Stage
from mlxq.formats.writer import Layout, open_shards
from mlxq.nn._lockstep import run_streamed
from mlxq.passes.distillation import tune
from mlxq.passes.materialize import materialize
from mlxq.pipeline.calibrating import running_the_model
from mlxq.pipeline.opening import OpenModel
from mlxq.plan.plan import Plan
from mlxq.quality.report import figure
from mlxq.runtime.errors import OptionError
from mlxq.runtime.progress import Progress
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import on_cpu, usable_memory
from mlxq.runtime.wording import size_text


def check_room(plan: Plan) -> None:
    """The backward pass holds a dense copy of the student for each batch in flight."""
    needed = plan.parameters * (16 if on_cpu() else 6)
    if needed > (room := usable_memory()):
        raise OptionError(
            f"--distill needs about {size_text(needed)} of memory for this model, and "
            f"{size_text(room)} can be used; drop it, or use --method gptq, which streams"
        )


def distill_staged(
    opened: OpenModel,
    stage: Stage,
    plan: Plan,
    batches: list[mx.array],
    seed: int,
    ranks: Ranks,
    progress: Progress,
) -> dict[str, Any]:
    staged = OpenModel(Folder(stage.checkpoint), Progress(), opened.trust_remote_code)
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
    if not result.improved:
        progress.note("Distillation did not help on held-out text, so the model stays as it was.")
    forget_progress(stage)
    with open_shards(stage.checkpoint, Layout(plan.stored())) as writer:
        for name, array in tuned.items():
            writer.write(name, 0, array)
    return {key: figure(value) for key, value in asdict(result).items()}
