"""Which layers were rounded before and stored as floats, and which schemes hold them exactly."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import mlx.core as mx
import numpy as np

from mlxq.plan.plan import Plan
from mlxq.quality.layers import read_spans, sample_spans
from mlxq.runtime import Progress, some_of
from mlxq.solvers.given_grid import grid_places, is_mxfp4, may_have_grid, on_own_grid, rounding_of
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme

# A layer -> the schemes that hold its values.
Grids = Mapping[str, Collection[Scheme]]

_TOP, _SMALLEST = 2 ** BITS[-1] - 1, GROUP_SIZES[0]
_GLANCE = 16 * _SMALLEST
# The rest may be rows that were added or tuned later.
_LEAST_SHARE = 0.75


def _is_promising(weights: Mapping[str, LazyTensor], costly: Collection[str]) -> bool:
    """From a glance at two layers of each kind, so that ordinary weights cost next to nothing."""
    kinds = defaultdict(list)
    for path in (path for path in weights if path not in costly):
        kinds[re.sub(r"\d+", "*", path)].append(weights[path])
    chosen = [weight for same in kinds.values() for weight in {same[0], same[len(same) // 2]}]
    chosen += sorted((weights[path] for path in weights if path in costly), key=lambda w: w.size)[
        :1
    ]

    def glance(weight: LazyTensor) -> mx.array:
        start = weight.rows // 2
        rows = weight.open()(start, min(start + -(-_GLANCE // weight.width), weight.rows))
        return mx.tile(rows.flatten(), -(-_GLANCE // rows.size))[:_GLANCE].astype(mx.float32)

    groups = mx.stack([glance(weight) for weight in chosen]).reshape(-1, _SMALLEST)
    shares = may_have_grid(groups, _TOP).reshape(len(chosen), -1).mean(1)
    return bool((shares >= _LEAST_SHARE).any())


def _is_lossless(groups: mx.array, scheme: Scheme) -> bool:
    """Two coarse grids side by side come close to some fine one, which is not their own."""
    errors = on_own_grid(groups, scheme).dequantize() - groups
    return bool(
        mx.square(errors).sum() <= (0.7 * rounding_of(groups)) ** 2 * mx.square(groups).sum()
    )


def _holding_schemes(weight: LazyTensor) -> set[Scheme]:
    rows = read_spans(weight.open(), sample_spans(weight)).astype(mx.float32)
    schemes = {Scheme("mxfp4")} if rows.any() and is_mxfp4(rows) else set()
    for size in (size for size in GROUP_SIZES if weight.width % size == 0):
        groups = rows.reshape(-1, size)
        places, found = map(np.array, grid_places(groups, _TOP))
        varied = np.array(groups.max(1) > groups.min(1))
        if not varied.any() or found[varied].mean() < _LEAST_SHARE:
            break
        # A group that is on no grid may fit a fine one by chance.
        steps = np.quantile(places.max(1)[found], 1 if found.all() else 0.98)
        own = [Scheme.for_mlx(bits, size) for bits in BITS if steps < 2**bits]
        if not _is_lossless(groups[mx.array(np.flatnonzero(found))], own[0]):
            break
        schemes.update(own)
    return schemes


def find_grids(weights: Mapping[str, LazyTensor], costly: Collection[str] = ()) -> Grids:
    """`costly` layers must be made whole to give a single row."""
    weights = {path: w for path, w in weights.items() if w.size and w.width % _SMALLEST == 0}
    if not weights or not _is_promising(weights, costly):
        return {}
    found = {path: _holding_schemes(weight) for path, weight in weights.items()}
    return {path: schemes for path, schemes in found.items() if schemes}


def on_their_grids(plan: Plan, grids: Grids) -> list[str]:
    return [path for path, scheme in plan.solved.items() if scheme in grids.get(path, ())]


def _cost(scheme: Scheme) -> float:
    return scheme.bits + (32 if scheme.is_integer else 8) / scheme.group_size


def tell_of_grids(plan: Plan, grids: Grids, keeps: bool, progress: Progress) -> None:
    """What is kept, and which flags would keep more, or the same in less."""
    if not (paths := [path for path in plan.solved if path in grids]):
        return
    kept = on_their_grids(plan, grids) if keeps else []
    if kept:
        progress.note(f"{len(kept)} layers lie on a grid already, and keep it without loss.")
    counts = Counter(scheme for path in paths for scheme in grids[path])
    best = min(counts, key=lambda scheme: (-counts[scheme], _cost(scheme)))
    flags = f"--bits {best.bits} --group-size {best.group_size}"
    flags = (flags if best.is_integer else f"--mode {best.mode}") + ", without --method rtn," * (
        not keeps
    )
    if others := [path for path in plan.solved if best not in grids.get(path, ())]:
        rest = f" It would round {some_of(others)}; --layer can give those more bits."
    else:
        rest = ""
    if lost := counts[best] - len(kept):
        (progress.warn if keeps else progress.note)(
            f"{lost} layers lie on a grid already, and are rounded a second time; {flags} would "
            f"keep them without loss.{rest}"
        )
    elif all(_cost(best) < _cost(plan.solved[path]) for path in kept):
        progress.note(f"{flags} would keep them without loss too, and is smaller.{rest}")
