"""The calibration stage: gathering each layer's input statistics, and choosing the float type."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.calibration.experts import enough_for_experts
from mlxq.calibration.feed import BlockFeed, LayerFeed
from mlxq.calibration.float_pass import FloatPass
from mlxq.calibration.grids import Grids, find_grids, previews, report_grids
from mlxq.calibration.head import Head
from mlxq.calibration.sets import CalibrationSet
from mlxq.calibration.statistics import Statistics, gather_statistics
from mlxq.conversion.inputs import Inputs
from mlxq.conversion.planning import Planned, narrows
from mlxq.conversion.sizes import Size, leading
from mlxq.methods.method import Method
from mlxq.methods.table import RTN
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.plan.planner import with_dtype
from mlxq.plan.request import Inventory
from mlxq.runtime import Progress, SourceError, blaming
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel
from mlxq.source.float16 import Float16Policy
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.lazy import LazyTensor


@dataclass(frozen=True)
class Calibrated:
    """The result of the calibration stage.

    Attributes:
        calibration: A calibration set that reaches every layer to be solved.
        plans: The plans, with a float type that is safe for the model.
        feed: Gives the layers with their statistics.
    """

    calibration: CalibrationSet
    plans: list[Plan]
    feed: LayerFeed


@contextmanager
def calibrating(rtn_needs_it_too: bool) -> Iterator[None]:
    """Report a failure to run the source on calibration data. There is no fallback method."""
    try:
        with blaming(SourceError, "it does not run on the calibration data"):
            yield
    except SourceError as error:
        remedy = f"--method {RTN.name} rounds to nearest without calibration"
        if rtn_needs_it_too:
            remedy += ", if it has neither a budget nor --distill"
        raise SourceError(f"cannot calibrate this model: {error}; {remedy}") from error


def _solved_paths(plans: Sequence[Plan]) -> list[str]:
    return list(dict.fromkeys(path for plan in plans for path in plan.solved))


def _needs(plans: Sequence[Plan], method: Method, weighs_errors: bool) -> set[str]:
    """Return the fields of `Statistics` that the method needs for these plans.

    Args:
        weighs_errors: The importance is wanted too, to weigh each layer's error.
    """
    needs = set(method.needs) if any(plan.solved for plan in plans) else set()
    has_tied_head = any(plan.copies for plan in plans)
    if weighs_errors or (needs and has_tied_head):
        needs.add("importance")
    if needs and has_tied_head:
        needs.add("hessians")
    return needs


def _texts(
    model: LazyModel,
    calibration: CalibrationSet,
    plan: Plan,
    method: Method,
    needs: set[str],
    scratch: Path | None,
    progress: Progress,
) -> dict[str, Any]:
    """Return the fields of `Statistics` for a method that runs the model itself."""

    def fits(batches: Sequence[Any]) -> bool:
        free = shutil.disk_usage(scratch or tempfile.gettempdir()).free
        return not method.scratch or method.scratch(model, plan.solved, batches) < free / 2

    texts: dict[str, Any] = {}
    if "conversations" in needs:
        texts["conversations"] = calibration.conversations
    if "batches" in needs:
        texts["batches"] = enough_for_experts(model, calibration, fits, progress)
    return texts


def calibrate_module(
    model: LazyModel, calibration: CalibrationSet, plan: Plan, method: Method, progress: Progress
) -> LayerFeed:
    """Gather the statistics of a module that is already in memory."""
    paths = list(plan.solved)
    grids = find_grids({x: model.weight(x) for x in paths}, set()) if method.keeps_grids else {}
    calibration = calibration.reaching(paths)
    needs = _needs([plan], method, weighs_errors=False)
    head = Head.of(model, calibration, paths) if "hessians" in needs else None
    statistics = gather_statistics(model, calibration, needs, progress, head=head)
    texts = _texts(model, calibration, plan, method, needs, None, progress)
    return LayerFeed(replace(statistics, grids=grids, **texts))


def float16_policy(bound: BoundModel, sizes: Sequence[Size]) -> Float16Policy:
    options = leading(sizes).options
    return Float16Policy(
        bound,
        is_chosen=options.dtype is not None,
        narrows=narrows(bound, options),
        runs_model=any(size.checks or size.runs_model for size in sizes),
    )


def solves_during_pass(bound: BoundModel, size: Size) -> bool:
    """Whether layers can be solved during the float pass, since nothing needs all of it first."""
    options = size.options
    needs_all_first = options.has_budget or options.statistics or narrows(bound, options)
    return not (size.method.sequential or needs_all_first) and (size.calibrates or size.runs_model)


def _grid_candidates(
    bound: BoundModel, plans: Sequence[Plan]
) -> tuple[dict[str, LazyTensor], set[str]]:
    """Return the weights to solve, and those that are computed whole to read even one row."""
    paths = _solved_paths(plans)
    costly = {path for path in paths if f"{path}.weight" not in bound.binding.streamed}
    return {path: bound.model.weight(path) for path in paths}, costly


def read_grid_previews(bound: BoundModel, plans: Sequence[Plan]) -> None:
    """Read the values that the search for grids looks at first, and discard them."""
    previews(*_grid_candidates(bound, plans))


def _grids(
    bound: BoundModel, sizes: Sequence[Size], plans: Sequence[Plan], progress: Progress
) -> Grids:
    """Find and report the weights that are already on a grid. Return them if they keep it."""
    grids = find_grids(*_grid_candidates(bound, plans))
    keeps_grids = leading(sizes).method.keeps_grids
    for size, plan in zip(sizes, plans, strict=True):
        if not size.options.has_budget:
            report_grids(plan, grids, keeps_grids, progress)
    return grids if keeps_grids else {}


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


def _smoke_batches(bound: BoundModel) -> list[Any]:
    with suppress(SourceError):  # The check itself will say why it cannot run.
        return bound.task.smoke_batches()
    return []


def _streamed_feed(
    bound: BoundModel, statistics: Statistics, records_check: bool, progress: Progress
) -> LayerFeed:
    """Return a feed that reads a streamed source only once, even for the smoke check."""
    if records_check and not statistics.importance and (checked := _smoke_batches(bound)):
        # The check itself will say why a model does not run.
        with suppress(SourceError), blaming(SourceError, "the model does not run"):
            return FloatPass(bound.model, [], None, checked, statistics.grids, progress)
    return BlockFeed(statistics)


def calibrate(
    bound: BoundModel,
    inputs: Inputs,
    planned: Sequence[Planned],
    scratch: Path | None,
    ranks: Ranks,
    progress: Progress,
    records_check: bool = False,
) -> Calibrated:
    """Calibrate a source once for all its sizes, and settle their float type.

    Where `solves_during_pass` allows it, the feed runs the last float pass during the quantization
    stage, so that each weight is read only once.

    Args:
        scratch: The folder for the method's temporary files, instead of the system's.
        records_check: Let that pass also compute the source's outputs for the smoke check.
    """
    sizes = [x.size for x in planned]
    plans = [x.plan for x in planned]
    size = leading(sizes)
    paths = _solved_paths(plans)
    grids = _grids(bound, sizes, plans, progress)
    inputs.cache.check_source(bound.digest)

    # The float16 trial is short and may refuse the model, so it comes first.
    policy = float16_policy(bound, sizes)
    fullest = max(plans, key=lambda plan: len(plan.solved))
    headroom = policy.try_source(fullest, progress)

    calibration = inputs.calibration.reaching(paths)
    rtn_needs_it = size.options.has_budget or size.options.distill
    needs: set[str] = set()
    if bound.task.runs_alone:
        needs = _needs(plans, size.method, rtn_needs_it or bool(paths and size.method.needs))
    if needs and policy.narrows:
        needs.add("peak")
    with calibrating(rtn_needs_it):
        head = Head.of(bound.model, calibration, paths) if "hessians" in needs else None
        if needs and solves_during_pass(bound, size) and ranks.size == 1:
            checked = _smoke_batches(bound) if records_check else []
            feed: LayerFeed = FloatPass(
                bound.model, calibration.short(), head, checked, grids, progress
            )
        else:
            statistics = gather_statistics(
                bound.model, calibration, needs, progress, inputs.cache, head
            )
            feed = LayerFeed(replace(statistics, grids=grids))
            if bound.model.is_remote and not size.method.sequential and ranks.size == 1:
                feed = _streamed_feed(bound, feed.statistics, records_check, progress)
        texts = _texts(bound.model, calibration, fullest, size.method, needs, scratch, progress)
        feed.statistics = replace(feed.statistics, **texts)

    if headroom:
        dtype = policy.safe_dtype(headroom, feed.statistics.peak, progress)
        dtype = FLOATS[ranks.from_leader(dtype_name(dtype))]
        plans = [_cast(plan, bound.inventory, dtype) for plan in plans]
    return Calibrated(calibration, plans, feed)
