"""`--best`: the options that give the least loss at a size, for those that the user left open."""

import math
from typing import Any

from mlxq.conversion.sizes import Size
from mlxq.conversion.stages.distill import distillation_memory_bytes
from mlxq.methods.table import BEST, DEFAULT
from mlxq.plan.plan import Plan
from mlxq.runtime.memory import total_memory
from mlxq.source.binding import BoundModel
from mlxq.storage.output.shards import Layout

# Beyond this many tokens for each column of the widest input, a Hessian barely improves.
_TOKENS_PER_COLUMN = 8
_MOST_TOKENS = 131_072
# From this size on, distilling a learned model gains nothing.
_LEAST_UNDISTILLED_BPW = 4.0
# A fixed share of the memory, so that a resumed run makes the same choice.
_SHARE_FOR_DISTILLING = 1 / 4


def same_size_budget(bound: BoundModel, size: Size, plan: Plan) -> dict[str, Any]:
    """Return the options that replace a uniform width by a budget, if the model can have one."""
    options = size.options
    has_schemes = options.has_budget or options.among(("recipe", "quant_predicate"))
    may_round = not bound.source.format or options.requantize
    if has_schemes or not (size.scheme.is_integer and may_round and bound.task.runs_alone):
        return {}
    bits_per_weight = 8 * Layout(plan.stored()).nbytes / plan.parameters
    return {"bits": None, "target_bpw": math.floor(1000 * bits_per_weight) / 1000}


def best_effort(bound: BoundModel, size: Size, plan: Plan, nbytes: int) -> dict[str, Any]:
    """Return the method, its tokens and any distillation, for a result of this many bytes."""
    options = size.options
    if not (bound.task.runs_alone and plan.solved):
        return {"method": options.method or DEFAULT.name}
    changes: dict[str, Any] = {"method": size.method.name}
    if "batches" in size.method.needs and not options.calibration_tokens:
        widest = max(bound.model.weight(path).width for path in plan.solved)
        wanted = max(BEST.tokens, _TOKENS_PER_COLUMN * widest)
        changes["calibration_tokens"] = min(wanted, _MOST_TOKENS)
    is_coarse = 8 * nbytes / plan.parameters < _LEAST_UNDISTILLED_BPW
    fits = distillation_memory_bytes(plan) <= _SHARE_FOR_DISTILLING * total_memory()
    # The user's own text may be too short to tune on.
    can_distill = bound.task.distills and size.scheme.is_integer and options.calibration is None
    if is_coarse and fits and can_distill:
        changes["distill"] = True
    return changes
