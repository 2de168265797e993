"""The pipeline: the stages of every quantization, in order."""

from collections.abc import Sequence
from dataclasses import replace

from mlxq.conversion.result import Result
from mlxq.conversion.sinks.sink import Sink
from mlxq.conversion.source import ModelSource
from mlxq.conversion.stages.allocate import allocate
from mlxq.conversion.stages.calibrate import calibrate
from mlxq.conversion.stages.distill import distill
from mlxq.conversion.stages.one_pass import quantize_in_one_pass
from mlxq.conversion.stages.quantize import quantize
from mlxq.conversion.stages.smoke_check import smoke_check
from mlxq.conversion.stages.verify import verify_result, verify_source
from mlxq.methods.method import Method
from mlxq.plan.budget import Budget
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.progress import branches
from mlxq.runtime.ranks import ALONE, Ranks


def run(
    source: ModelSource,
    plans: Sequence[Plan],
    sinks: Sequence[Sink],
    *,
    method: Method,
    progress: Progress,
    ranks: Ranks = ALONE,
    budget: Budget | None = None,
    distill_seed: int | None = None,
    exact_errors: bool = False,
    checks: bool = False,
) -> list[Result]:
    """Quantize a source by each plan, into the sink of the same place. They share the calibration.

    Every rank takes the same steps, and the leader alone verifies.

    Args:
        budget: The choice of schemes that a single plan leaves open.
        distill_seed: Distill each result, with this seed.
        exact_errors: Measure each layer's error on all of its rows.
        checks: End with a smoke check of each result against the source.
    """
    distills = distill_seed is not None
    source_tensors = verify_source(source, progress) if ranks.leads else None
    calibrated = calibrate(source, plans, method, bool(budget), distills, checks, ranks, progress)
    source = calibrated.source
    plans = calibrated.plans
    statistics = calibrated.statistics
    logs = branches(progress, [sink.name for sink in sinks])
    if budget:
        plans = [
            allocate(
                source, plans[0], budget, method, statistics, sinks[0].scratch, ranks, progress
            )
        ]
    if float_pass := calibrated.float_pass:
        shares = quantize_in_one_pass(
            source.model, plans, sinks, method, float_pass, statistics.grids, distills, logs
        )
        statistics = replace(statistics, importance=float_pass.importance)
    else:
        shares = quantize(source.model, plans, sinks, method, statistics, distills, ranks, logs)

    results = []
    for plan, sink, share, log in zip(plans, sinks, shares, logs, strict=True):
        tuned = None
        if distill_seed is not None:
            tuned = distill(source, plan, sink, method, distill_seed, ranks, log)
        verified = None
        if ranks.leads:
            verified = verify_result(
                source, plan, sink, tuned, method, statistics, exact_errors, log
            )
        results.append(Result(plan, log, share, source_tensors, tuned, verified))
    if checks and ranks.leads:
        recording = float_pass.recording if float_pass else None
        results = smoke_check(source, recording, results, sinks, method, progress)
    return results
