"""What a conversion will take, estimated from shapes before any weights are downloaded."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxq.calibration.head import Head
from mlxq.calibration.sets import CalibrationSet
from mlxq.calibration.statistics import calibration_passes
from mlxq.conversion.planning import Planned
from mlxq.conversion.stages.calibrate import calibrating
from mlxq.conversion.stages.distill import distillation_disk_bytes, distillation_memory_bytes
from mlxq.conversion.streaming import download_costs
from mlxq.model.engine.materialize import sampling_bytes
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import activation_bytes
from mlxq.quality.report import Costs
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import stream_count
from mlxq.source.binding import BoundModel

# The libraries, a tokenizer, and a few runs of rows.
_BASE_BYTES = 400_000_000
# A backward pass holds about this many copies of the logits of this many tokens.
_LOGIT_COPIES = 4
_BACKWARD_TOKENS = 512


def _batches(calibration: CalibrationSet, ranks: Ranks) -> Sequence[Any]:
    batches = calibration.shaped_like_full()
    return ranks.share(batches) or batches[:1]


def scratch_bytes(
    model: LazyModel, calibration: CalibrationSet, planned: Planned, ranks: Ranks
) -> int:
    """Return the disk space that a size's method needs for its temporary files."""
    method, solved = planned.size.method, planned.plan.solved
    if not (method.scratch and solved):
        return 0
    with calibrating(planned.size.options.has_budget or planned.size.options.distill):
        return method.scratch(model, solved, _batches(calibration, ranks))


def _float_pass_bytes(model: LazyModel, calibration: CalibrationSet, planned: Planned) -> int:
    batches = calibration.short()
    first_pass = [batches[number] for number in calibration_passes(model, batches)[0]]
    head = Head.of(model, calibration, planned.plan.solved)
    return sum(activation_bytes(model, [*first_pass, *(head.batches if head else ())]))


def _memory_bytes(
    bound: BoundModel, calibration: CalibrationSet, planned: Planned, ranks: Ranks
) -> int:
    """Return the memory of the stage that takes the most."""
    model, size, plan = bound.model, planned.size, planned.plan
    options = size.options
    if not (plan.solved and bound.task.runs_alone and (size.calibrates or size.runs_model)):
        return _BASE_BYTES
    vocabulary = max((model.weight(path).rows for path in model.embeddings), default=0)
    backward = stream_count() * _LOGIT_COPIES * _BACKWARD_TOKENS * vocabulary * mx.float32.size
    with calibrating(options.has_budget or options.distill):
        stages = [_float_pass_bytes(model, calibration, planned)]
        if size.method.memory:
            stages.append(size.method.memory(model, plan.solved, _batches(calibration, ranks)))
    if planned.measures_sensitivity:
        stages.append(backward)
    if options.distill:
        stages.append(backward + distillation_memory_bytes(plan))
    wants_text = options.distill or "batches" in size.method.needs
    if wants_text and options.calibration is None and bound.task.distills:
        stages.append(sampling_bytes(model))
    return _BASE_BYTES + max(stages)


def estimate_costs(
    bound: BoundModel, calibration: CalibrationSet, planned: Sequence[Planned], ranks: Ranks
) -> Costs:
    """Return the costs of a whole run, whose sizes share their download and their memory."""
    download, spool = download_costs(bound, planned)
    solving = max(scratch_bytes(bound.model, calibration, each, ranks) for each in planned)
    distilling = sum(distillation_disk_bytes(x.plan) for x in planned if x.size.options.distill)
    memory = max(_memory_bytes(bound, calibration, each, ranks) for each in planned)
    return Costs(memory, spool + max(solving, distilling), download)
