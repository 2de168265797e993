"""Finding a model's numbered blocks, and testing whether a run can resume after one of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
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


def layers_within(block: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.startswith(f"{block}.")]


def modules_at(model: LazyModel, paths: Sequence[str]) -> dict[str, nn.Module]:
    modules = dict(model.module.named_modules()) if paths else {}
    return {path: modules[path] for path in paths}


def _outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if not any(path.startswith(f"{x}.") for x in paths))


@dataclass
class BlockTrace:
    """How one batch uses the numbered modules that contain layers, such as `model.layers.3`.

    Attributes:
        pure: The modules that take and return only arrays and plain values, and leave their
            arguments as they are. These can be run twice.
        block_calls, layer_calls: Each call in order, with the modules that were running then.
        without_floats: The modules that return no float array.
        reshaping: The modules whose output is not one float array of the input's shape.
    """

    pure: set[str]
    block_calls: list[tuple[str, list[str]]] = field(default_factory=list)
    layer_calls: list[tuple[str, list[str]]] = field(default_factory=list)
    without_floats: set[str] = field(default_factory=set)
    reshaping: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, model: LazyModel, batch: Any) -> "BlockTrace":
        """Trace the forward pass without evaluating it."""
        holders = {
            path.rsplit(".", n)[0] for path in model.layers for n in range(1, path.count(".") + 1)
        }
        modules = model.module.named_modules()
        numbered = {p: x for p, x in modules if p in holders and p.rpartition(".")[2].isdigit()}
        trace = cls(set(numbered))
        running: list[str] = []

        def record(call: LayerCall) -> Any:
            if call.path in model.layers:
                trace.layer_calls.append((call.path, list(running)))
                return model.traced(call)
            trace.block_calls.append((call.path, list(running)))
            before = _leaves((call.args, call.kwargs))
            running.append(call.path)
            result = call.run()
            running.pop()
            trace._add_result(call, before, result)
            return result

        with hooked(model.layers | numbered, record):
            model.forward(model.module, batch)
        return trace

    def _add_result(self, call: LayerCall, arguments: list[Any], result: Any) -> None:
        changed = list(map(id, arguments)) != list(map(id, _leaves((call.args, call.kwargs))))
        if changed or not all(isinstance(x, _PLAIN) for x in arguments + _leaves(result)):
            self.pure.discard(call.path)
        if not float_arrays(result):
            self.without_floats.add(call.path)
        is_array = isinstance(result, mx.array) and is_float(result.dtype)
        if not (is_array and result.shape == getattr(call.x, "shape", None)):
            self.reshaping.add(call.path)

    @property
    def called(self) -> list[str]:
        """The calls to the outermost pure blocks, in order."""
        blocks = set(_outermost(self.pure))
        return [path for path, _ in self.block_calls if path in blocks]

    @property
    def entangled(self) -> set[str]:
        """The outermost pure blocks that cannot be treated as a function of their own layers."""
        blocks = _outermost(self.pure)
        called = self.called
        entangled = self.without_floats | {path for path in called if called.count(path) > 1}
        entangled |= {path for path, running in self.block_calls if set(running) & set(blocks)}
        for layer, running in self.layer_calls:
            owner = next((x for x in blocks if layer.startswith(f"{x}.")), None)
            caller = next((x for x in reversed(running) if x in blocks), None)
            if owner != caller:
                entangled.update(filter(None, (owner, caller)))
        return entangled.intersection(blocks)

    @property
    def main_stack(self) -> list[str]:
        """The last stack's blocks in order, if each runs once and keeps the shape of its input."""
        called = self.called
        if not called:
            return []
        parent = called[-1].rpartition(".")[0]
        stack = [path for path in called if path.rpartition(".")[0] == parent]
        return [] if self.reshaping.intersection(stack) or len(set(stack)) < len(stack) else stack


def single_blocks(model: LazyModel, batches: Sequence[Any]) -> list[str]:
    """Return the blocks that run once per batch, and that are the only callers of their layers."""
    traces = [BlockTrace.of(model, batch) for batch in batches]
    called = set().union(*(trace.called for trace in traces))
    return _outermost(called.difference(*(trace.entangled for trace in traces)))


def can_skip(model: LazyModel, schedule: Schedule, blocks: Sequence[str], batch: Any) -> bool:
    """Return whether the rest of the model depends only on the last of these blocks.

    To test this, the other blocks return NaN, which propagates to anything that depends on them.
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
