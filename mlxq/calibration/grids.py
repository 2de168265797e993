"""Finding layers whose float weights are already on a quantization grid.

Such weights come from quantization-aware training, or from a dequantized checkpoint. A scheme that
can represent the grid stores them without loss.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import mlx.core as mx
import numpy as np

from mlxq.plan.plan import Plan
from mlxq.quality.layers import read_spans, sample_spans
from mlxq.runtime import Progress, some_of
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import kind_of
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme
from mlxq.tensor.solvers.given_grid import (
    grid_places,
    is_mxfp4,
    may_have_grid,
    on_given_grid,
    rounding_of,
)

# For each layer, the schemes that represent its values exactly.
Grids = Mapping[str, Collection[Scheme]]

_TOP = 2 ** BITS[-1] - 1
_SMALLEST = GROUP_SIZES[0]
# How many values of a layer the first, quick test reads.
_PREVIEW = 16 * _SMALLEST
# The share of groups that must be on a grid. The rest may be rows that were added or tuned later.
_LEAST_SHARE = 0.75


def _preview(weight: LazyTensor) -> mx.array:
    """Return `_PREVIEW` values from the middle of a weight, repeated if it has too few."""
    start = weight.rows // 2
    stop = min(start + math.ceil(_PREVIEW / weight.width), weight.rows)
    values = weight.open()(start, stop).flatten()
    return mx.tile(values, math.ceil(_PREVIEW / values.size))[:_PREVIEW].astype(mx.float32)


def _may_have_grids(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {path: x for path, x in weights.items() if x.size and x.width % _SMALLEST == 0}


def previews(weights: Mapping[str, LazyTensor], costly: Collection[str]) -> list[mx.array]:
    """Read a few values of two layers of each kind, so that ordinary weights cost very little."""
    weights = _may_have_grids(weights)
    kinds = defaultdict(list)
    for path, weight in weights.items():
        if path not in costly:
            kinds[kind_of(path)].append(weight)
    chosen = [weight for alike in kinds.values() for weight in {alike[0], alike[len(alike) // 2]}]
    if expensive := [weight for path, weight in weights.items() if path in costly]:
        chosen.append(min(expensive, key=lambda weight: weight.size))
    return [_preview(weight) for weight in chosen]


def _is_promising(values: list[mx.array]) -> bool:
    groups = mx.stack(values).reshape(-1, _SMALLEST)
    shares = may_have_grid(groups, _TOP).reshape(len(values), -1).mean(1)
    return bool((shares >= _LEAST_SHARE).any())


def _is_lossless(groups: mx.array, scheme: Scheme) -> bool:
    """Verify a grid. Two adjacent coarse grids can look like a single fine one."""
    errors = on_given_grid(groups, scheme).dequantize() - groups
    tolerance = 0.7 * rounding_of(groups)
    return bool(mx.square(errors).sum() <= tolerance**2 * mx.square(groups).sum())


def _lossless_schemes(weight: LazyTensor) -> set[Scheme]:
    """Return the schemes that represent a sample of the weight's rows exactly."""
    rows = read_spans(weight.open(), sample_spans(weight)).astype(mx.float32)
    schemes = set()
    if rows.any() and is_mxfp4(rows):
        schemes.add(Scheme("mxfp4"))
    for size in GROUP_SIZES:
        if weight.width % size:
            continue
        groups = rows.reshape(-1, size)
        codes, has_grid = map(np.array, grid_places(groups, _TOP))
        varies = np.array(groups.max(1) > groups.min(1))
        if not varies.any() or has_grid[varies].mean() < _LEAST_SHARE:
            break
        # A group that is on no grid may fit a fine one by chance.
        steps = np.quantile(codes.max(1)[has_grid], 1 if has_grid.all() else 0.98)
        wide_enough = [Scheme.for_mlx(bits, size) for bits in BITS if steps < 2**bits]
        if not _is_lossless(groups[mx.array(np.flatnonzero(has_grid))], wide_enough[0]):
            break
        schemes.update(wide_enough)
    return schemes


def find_grids(weights: Mapping[str, LazyTensor], costly: Collection[str] = ()) -> Grids:
    """Return the lossless schemes of each layer that has any.

    Args:
        costly: The layers that have to be computed whole to read even one row.
    """
    weights = _may_have_grids(weights)
    if not weights or not _is_promising(previews(weights, costly)):
        return {}
    lossless = {path: _lossless_schemes(weight) for path, weight in weights.items()}
    return {path: schemes for path, schemes in lossless.items() if schemes}


def on_their_grids(plan: Plan, grids: Grids) -> list[str]:
    """Return the layers whose planned scheme is lossless for them."""
    return [path for path, scheme in plan.solved.items() if scheme in grids.get(path, ())]


def _bits_per_weight(scheme: Scheme) -> float:
    return scheme.bits + (32 if scheme.is_integer else 8) / scheme.group_size


def report_grids(plan: Plan, grids: Grids, keeps_grids: bool, progress: Progress) -> None:
    """Report which layers keep their grids, and which flags would keep more or save space."""
    paths = [path for path in plan.solved if path in grids]
    if not paths:
        return
    kept = on_their_grids(plan, grids) if keeps_grids else []
    if kept:
        progress.note(f"{len(kept)} layers are already on a grid, and keep it without loss.")

    counts = Counter(scheme for path in paths for scheme in grids[path])
    best = min(counts, key=lambda scheme: (-counts[scheme], _bits_per_weight(scheme)))
    flags = f"--mode {best.mode}"
    if best.is_integer:
        flags = f"--bits {best.bits} --group-size {best.group_size}"
    if not keeps_grids:
        flags += ", without --method rtn,"
    caveat = ""
    if others := [path for path in plan.solved if best not in grids.get(path, ())]:
        caveat = f" It would round {some_of(others)}; --layer can give those more bits."

    if lost := counts[best] - len(kept):
        tell = progress.warn if keeps_grids else progress.note
        tell(
            f"{lost} layers are already on a grid, and are rounded a second time; {flags} would "
            f"keep them without loss.{caveat}"
        )
    elif all(_bits_per_weight(best) < _bits_per_weight(plan.solved[path]) for path in kept):
        progress.note(f"{flags} would keep them without loss too, and is smaller.{caveat}")
