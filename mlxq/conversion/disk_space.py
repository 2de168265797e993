"""Checking before a conversion that the disk has room for all that it will write."""

from collections.abc import Sequence

from mlxq.conversion.draft import draft_bytes
from mlxq.conversion.sinks.checkpoint import CheckpointSink
from mlxq.conversion.source import ModelSource
from mlxq.conversion.stages.calibrate import calibrating
from mlxq.conversion.stages.distill import distillation_disk_bytes
from mlxq.methods.method import Method
from mlxq.plan.plan import Plan
from mlxq.runtime.ranks import Ranks


def check_disk_space(
    source: ModelSource,
    plans: Sequence[Plan],
    sinks: Sequence[CheckpointSink],
    method: Method,
    has_budget: bool,
    distills: bool,
    ranks: Ranks,
) -> None:
    """Raise OutputError unless every size, their draft heads and the temporary files all fit."""
    assert source.calibration
    pairs = list(zip(plans, sinks, strict=True))
    fullest_plan, fullest_sink = max(pairs, key=lambda pair: len(pair[0].solved))
    needed = 0
    for plan, sink in pairs:
        size = sink.bytes_on_disk(plan)
        # The stage that checks subtracts its own finished work itself.
        needed += size if sink is fullest_sink else sink.stage.missing(size)
        needed += draft_bytes(plan) if ranks.leads else 0

    scratch = 0
    # Earlier work may leave little to solve. The method itself asks again when it knows.
    if method.scratch and fullest_plan.solved and not fullest_sink.stage.earlier_work():
        with calibrating(has_budget or distills):
            batches = source.calibration.shaped_like_full()
            share = ranks.share(batches) or batches[:1]
            scratch = method.scratch(source.model, fullest_plan.solved, share)
    if distills:
        scratch = max(scratch, sum(map(distillation_disk_bytes, plans)))
    fullest_sink.stage.check_space(needed, scratch)
