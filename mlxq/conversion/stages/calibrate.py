"""The calibration stage: all that a run learns of the source before it solves anything."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxq.calibration.float_pass import FloatPass
from mlxq.calibration.grids import Grids, find_grids, report_grids
from mlxq.calibration.head import Head
from mlxq.calibration.statistics import Statistics, gather_statistics
from mlxq.conversion.source import ModelSource
from mlxq.methods.method import Method
from mlxq.methods.table import RTN
from mlxq.plan.plan import Plan
from mlxq.plan.planner import with_dtype
from mlxq.plan.request import Inventory
from mlxq.runtime import Progress, SourceError, blaming
from mlxq.runtime.ranks import Ranks
from mlxq.tensor.dtypes import FLOATS, dtype_name


@dataclass(frozen=True)
class Calibrated:
    """What the calibration stage returns.

    Attributes:
        source: With a calibration set that reaches every layer to be solved.
        plans: With a float type that is safe.
        float_pass: The pass that is still to be taken, and whose statistics `statistics` lacks.
    """

    source: ModelSource
    plans: Sequence[Plan]
    statistics: Statistics
    float_pass: FloatPass | None = None


@contextmanager
def calibrating(rtn_needs_it_too: bool) -> Iterator[None]:
    """Wrap runs of a source on calibration data. No other method takes over if they fail."""
    try:
        with blaming(SourceError, "it does not run on the calibration data"):
            yield
    except SourceError as error:
        remedy = f"--method {RTN.name} rounds to nearest without calibration"
        if rtn_needs_it_too:
            remedy += ", if it has neither a budget nor --distill"
        raise SourceError(f"cannot calibrate this model: {error}; {remedy}") from error


def _find_grids(source: ModelSource, paths: Sequence[str]) -> Grids:
    costly = set()
    if source.opened:
        costly = {path for path in paths if f"{path}.weight" not in source.opened.binding.streamed}
    return find_grids({path: source.model.weight(path) for path in paths}, costly)


def _needs(
    source: ModelSource, plans: Sequence[Plan], method: Method, runs_model: bool
) -> set[str]:
    """Return the fields of `Statistics` to gather."""
    if source.opened and not source.opened.task.runs_alone:
        return set()
    needs = set(method.needs) if any(plan.solved for plan in plans) else set()
    # A report and a budget weigh errors by the importance, and a tied head is solved by it.
    weighs_errors = source.opened is not None or any(plan.copies for plan in plans)
    if runs_model or (needs and weighs_errors):
        needs.add("importance")
    if needs and any(plan.copies for plan in plans):
        needs.add("hessians")
    if needs and source.float16 and source.float16.narrows:
        needs.add("peak")
    return needs


def _cast(plan: Plan, inventory: Inventory, dtype: mx.Dtype) -> Plan:
    """Return the plan with another 16-bit type, for its draft head too."""
    if dtype == plan.dtype:
        return plan
    draft = plan.draft
    if draft:
        tensors = {
            name: replace(spec, dtype=dtype) if spec.dtype == draft.dtype else spec
            for name, spec in draft.tensors.items()
        }
        draft = replace(draft, tensors=tensors, dtype=dtype)
    return replace(with_dtype(plan, inventory, dtype), draft=draft)


def _smoke_batches(source: ModelSource) -> list[Any]:
    assert source.opened
    with suppress(SourceError):  # The check itself will say why it cannot run.
        return source.opened.task.smoke_batches()
    return []


def calibrate(
    source: ModelSource,
    plans: Sequence[Plan],
    method: Method,
    has_budget: bool,
    distills: bool,
    checks: bool,
    ranks: Ranks,
    progress: Progress,
) -> Calibrated:
    """Look at the source once for all the plans, which differ in their schemes alone."""
    if source.calibration is None:
        return Calibrated(source, plans, Statistics())
    paths = list(dict.fromkeys(path for plan in plans for path in plan.solved))
    grids = _find_grids(source, paths) if method.keeps_grids or source.opened else {}
    if source.opened:
        if not has_budget:
            for plan in plans:
                report_grids(plan, grids, method.keeps_grids, progress)
        source.cache.check_source(source.opened.digest)
    if not method.keeps_grids:
        grids = {}

    # The trial in float16 is short and may refuse the model, so it comes first.
    policy = source.float16
    fullest = max(plans, key=lambda plan: len(plan.solved))
    headroom = policy.try_source(fullest, progress) if policy else None

    calibration = source.calibration.reaching(paths)
    source = replace(source, calibration=calibration)
    needs = _needs(source, plans, method, runs_model=has_budget or distills)
    # Solving can go along with the pass unless something needs all the statistics before it.
    needs_all_first = has_budget or source.cache.is_persistent or ranks.size > 1
    statistics = Statistics()
    float_pass = None
    with calibrating(has_budget or distills) if source.opened else nullcontext():
        head = Head.of(source.model, calibration, paths) if "hessians" in needs else None
        if source.opened and needs - {"hessians"} == {"importance"} and not needs_all_first:
            checked = _smoke_batches(source) if checks else []

            float_pass = FloatPass(source.model, calibration.short(), head, checked, progress)
        else:
            statistics = gather_statistics(
                source.model, calibration, needs, progress, source.cache, head
            )

    if policy and headroom:
        dtype = policy.safe_dtype(headroom, statistics.peak, progress)
        dtype = FLOATS[ranks.from_leader(dtype_name(dtype))]
        plans = [_cast(plan, policy.opened.inventory, dtype) for plan in plans]
    return Calibrated(source, plans, replace(statistics, grids=grids), float_pass)
