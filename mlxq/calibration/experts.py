"""How much calibration text a mixture of experts needs.

An expert sees only its share of the tokens. With fewer samples than input columns, its Hessian is
mostly borrowed from the other experts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlxq.calibration.sets import CalibrationSet
from mlxq.calibration.windows import spread
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import lockstep
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import token_count
from mlxq.runtime import Progress

# For each stack of experts: the samples that each expert sees, per input column.
Coverage = Mapping[str, np.ndarray]

_COUNTED_TOKENS = 2048
_MOST_GROWTH = 8
# Doubling the text has to give this share of all routed tokens an expert with enough samples.
_LEAST_GAIN = 0.1


def _coverage(model: LazyModel, batches: Sequence[Any], progress: Progress) -> Coverage:
    """Estimate the coverage of all the batches, from the float model's routing of a few."""
    tokens = sum(map(token_count, batches))
    counted = spread(batches, max(1, round(len(batches) * _COUNTED_TOKENS / tokens)))
    scale = tokens / sum(map(token_count, counted))
    coverage: dict[str, np.ndarray] = {}
    with lockstep(model, counted) as run:
        progress.stage("Routing tokens", len(run.schedule.order))
        for calls in run:
            path = calls[0].path
            weight = model.weight(path)
            for call in calls:
                if call.is_routed and call.multiplies_rows:
                    counts = np.bincount(np.array(call.samples()[1]), minlength=weight.shape[0])
                    coverage[path] = coverage.get(path, 0) + scale * counts / weight.width
            run_layer(calls, weight)
            progress.advance()
    return coverage


def _starved_share(coverage: Coverage, growth: int) -> float:
    """Return the share of routed tokens whose expert would still have too few samples."""
    return float(np.mean([x[growth * x < 1].sum() / x.sum() for x in coverage.values()] or 0))


def worthwhile_growth(coverage: Coverage, fits: Callable[[int], bool]) -> int:
    """Return the factor to enlarge the set by. Experts that are hardly ever used do not count."""
    growth = 1
    for larger in (2**step for step in range(1, _MOST_GROWTH.bit_length())):
        gain = _starved_share(coverage, growth) - _starved_share(coverage, larger)
        if gain >= _LEAST_GAIN and fits(larger):
            growth = larger
    return growth


def enough_for_experts(
    model: LazyModel,
    calibration: CalibrationSet,
    fits: Callable[[Sequence[Any]], bool],
    progress: Progress,
) -> Sequence[Any]:
    """Return the full set, enlarged for as long as that helps the experts.

    Args:
        fits: Whether the method has the disk space for these batches.
    """
    batches = calibration.full()
    if not (calibration.may_grow and model.schedule(batches[:1]).routes):
        return batches
    coverage = _coverage(model, batches, progress)
    larger = calibration.grown(worthwhile_growth(coverage, lambda n: fits([*batches] * n)))
    before, after = (sum(map(token_count, x)) for x in (batches, larger))
    if after > before:
        progress.note(
            f"With {before:,} tokens, {_starved_share(coverage, 1):.0%} of them would reach an "
            f"expert that sees too few, so the calibration takes {after:,}."
        )
    return larger
