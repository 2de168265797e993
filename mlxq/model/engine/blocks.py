"""A model's numbered blocks, and taking up a run after one of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.model.engine.tape import float_arrays, replace_floats
from mlxq.tensor.dtypes import is_float

_PLAIN = mx.array | int | float | str | None


def _leaves(tree: Any) -> list[Any]:
    return [x for _, x in tree_flatten(tree, is_leaf=nn.Module.is_module)]


def pure_blocks(model: LazyModel, batch: Any) -> set[str]:
    """Find the numbered modules that take and give arrays alone, and so can be run twice."""
    holders = {
        path.rsplit(".", n)[0] for path in model.layers for n in range(1, path.count(".") + 1)
    }
    modules = model.module.named_modules()
    numbered = {p: x for p, x in modules if p in holders and p.rpartition(".")[2].isdigit()}
    impure = set()

    def check(call: LayerCall) -> Any:
        if call.path in model.layers:
            return model.traced(call)
        before = _leaves((call.args, call.kwargs))
        result = call.run()
        after = _leaves((call.args, call.kwargs))
        changed = list(map(id, before)) != list(map(id, after))
        if changed or not all(isinstance(x, _PLAIN) for x in before + _leaves(result)):
            impure.add(call.path)
        return result

    with hooked(model.layers | numbered, check):
        model.forward(model.module, batch)
    return numbered.keys() - impure


def modules_at(model: LazyModel, paths: Sequence[str]) -> dict[str, nn.Module]:
    modules = dict(model.module.named_modules())
    return {path: modules[path] for path in paths}


def _outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if not any(path.startswith(f"{x}.") for x in paths))


def _single_blocks_of(model: LazyModel, batch: Any) -> tuple[set[str], set[str]]:
    """Return the blocks that a batch runs, and those of them that cannot be taken by themselves."""
    blocks = _outermost(pure_blocks(model, batch))
    runs: Counter[str] = Counter()
    irregular: set[str] = set()
    current: str | None = None

    def record(call: LayerCall) -> Any:
        nonlocal current
        if call.path in model.layers:
            owner = next((x for x in blocks if call.path.startswith(f"{x}.")), None)
            if owner != current:
                irregular.update(filter(None, (owner, current)))
            return model.traced(call)
        runs[call.path] += 1
        outer, current = current, call.path
        result = call.run()
        current = outer
        if outer or runs[call.path] > 1 or not float_arrays(result):
            irregular.add(call.path)
        return result

    with hooked(model.layers | modules_at(model, blocks), record):
        model.forward(model.module, batch)
    return set(runs), irregular


def single_blocks(model: LazyModel, batches: Sequence[Any]) -> list[str]:
    """Return the blocks that run once for a batch, and that alone call all their own layers."""
    reached, irregular = zip(*(_single_blocks_of(model, x) for x in batches), strict=True)
    return _outermost(set().union(*reached) - set().union(*irregular))


def main_stack(model: LazyModel, batch: Any) -> list[str]:
    """Return the last stack's blocks in order, if each runs once and maps one array to another."""
    outermost = _outermost(pure_blocks(model, batch))
    called: list[str] = []
    irregular = set()

    def record(call: LayerCall) -> Any:
        if call.path in model.layers:
            return model.traced(call)
        called.append(call.path)
        result = call.run()
        is_array = isinstance(result, mx.array) and is_float(result.dtype)
        if not (is_array and result.shape == getattr(call.x, "shape", None)):
            irregular.add(call.path)
        return result

    with hooked(model.layers | modules_at(model, outermost), record):
        model.forward(model.module, batch)
    if not called:
        return []
    parent = called[-1].rpartition(".")[0]
    stack = [path for path in called if path.rpartition(".")[0] == parent]
    return [] if irregular.intersection(stack) or len(set(stack)) < len(stack) else stack


def can_skip(model: LazyModel, schedule: Schedule, blocks: Sequence[str], batch: Any) -> bool:
    """Tell whether the last of these blocks is the only one that the rest of the model reads.

    The others give NaN here, which shows in whatever depends on them.
    """
    tainted = False

    def check(arrays: Any) -> None:
        nonlocal tainted
        tainted = tainted or any(mx.isnan(x).any() for x in float_arrays(arrays))

    def stand_in(call: LayerCall) -> Any:
        if call.path in blocks:
            return mx.ones_like(call.x) if call.path == blocks[-1] else call.x * mx.nan
        check((call.args, call.kwargs))
        result = model.traced(call)
        return replace_floats(result, [mx.ones_like(x) for x in float_arrays(result)])

    with model.holding(schedule), hooked(model.layers | modules_at(model, blocks), stand_in):
        check(model.forward(model.module, batch))
    return not tainted
