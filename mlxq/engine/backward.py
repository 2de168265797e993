"""Backward passes through any model, with one layer's weight in memory.

A first run notes what goes into each block and comes out of it. A second, under `mx.vjp`, replays
those outputs, so that MLX differentiates only what lies between the blocks. When the pass comes
back to a block, it is run once more for its own activations.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.engine.differentiable import stream_with_gradients
from mlxq.engine.gradients import Observe, layer_gradients, with_inputs
from mlxq.engine.hooks import LayerCall, hooked
from mlxq.engine.in_place import snapshot
from mlxq.engine.layer_forward import run_layer
from mlxq.engine.model import LazyModel
from mlxq.engine.tape import detached, floats_of, taped, with_floats
from mlxq.nn._modules import deep_copy, for_gradients
from mlxq.output.files import write_arrays
from mlxq.runtime.streams import differentiating
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name

Arrays = dict[str, mx.array]
Kept = Callable[[], list[mx.array]]
_PLAIN = mx.array | int | float | str | None


def _leaves(tree: Any) -> list[Any]:
    return [x for _, x in tree_flatten(tree, is_leaf=nn.Module.is_module)]


def _blocks(model: LazyModel, batch: Any) -> set[str]:
    """The numbered modules that take and give arrays alone, and so can be run twice."""
    holders = {
        path.rsplit(".", n)[0] for path in model.layers for n in range(1, path.count(".") + 1)
    }
    modules = model.module.named_modules()
    numbered = {p: x for p, x in modules if p in holders and p.rpartition(".")[2].isdigit()}
    impure = set()

    def check(call: LayerCall) -> Any:
        if call.path in model.layers:
            return model.traced(call)
        before, result = _leaves((call.args, call.kwargs)), call.run()
        changed = [*map(id, before)] != [*map(id, _leaves((call.args, call.kwargs)))]
        if changed or not all(isinstance(x, _PLAIN) for x in before + _leaves(result)):
            impure.add(call.path)
        return result

    with hooked(model.layers | numbered, check):
        model.forward(model.module, batch)
    return numbered.keys() - impure


@dataclass(frozen=True)
class Wanted:
    """Gradients go to `observe` for these `layers`, and are returned for these `arrays`."""

    layers: Collection[str]
    observe: Observe
    arrays: Mapping[str, mx.array]


class _Pass:
    """One batch, in a module of its own."""

    def __init__(
        self,
        module: nn.Module,
        blocks: set[str],
        tensors: Mapping[str, LazyTensor],
        wanted: Wanted,
        folder: Path | None,
    ) -> None:
        self._module, self._blocks, self._tensors = module, blocks, tensors
        self._wanted, self._folder, self._files = wanted, folder, 0
        self._notes: deque[tuple[Kept, Kept, Any]] = deque()
        self._anchor: mx.array | None = None
        self._in_block = False
        self._gradients = {name: mx.zeros_like(x) for name, x in wanted.arrays.items()}

    def _keep(self, arrays: list[mx.array]) -> Kept:
        mx.eval(arrays := snapshot(arrays))
        if self._folder is None or not all(array.size for array in arrays):
            return lambda: arrays
        self._files += 1
        file = self._folder / f"{self._files}.safetensors"
        names = [str(number) for number in range(len(arrays))]
        write_arrays(file, dict(zip(names, arrays, strict=True)))
        return lambda: list(map(mx.load(str(file)).get, names))

    def _output(self, call: LayerCall) -> Any:
        if call.path not in self._blocks:
            run_layer([own := replace(call)], self._tensors[parameter_name(call.path)])
            return own.result
        outer, self._in_block = self._in_block, True
        try:
            return call.run()
        finally:
            self._in_block = outer

    def __call__(self, call: LayerCall) -> Any:
        inputs, anchor = (call.args, call.kwargs), self._anchor
        if self._in_block and (anchor is None or call.path in self._blocks):
            return self._output(call)
        if anchor is None:
            given, result = self._keep(floats_of(inputs)), self._output(call)
            floats = floats_of(result)
            shell = with_floats(result, [mx.zeros(())] * len(floats))
            self._notes.append((given, self._keep(floats), shell))
            return result
        if self._in_block:
            args, kwargs = detached(inputs)
            own = replace(call, args=args, kwargs=kwargs)
            return taped(anchor, inputs, detached(self._output(own)), lambda g: self._back(own, g))
        given, outputs, shell = self._notes.popleft()

        def backward(pulls: list[mx.array]) -> list[mx.array]:
            return self._back(with_inputs(call, given()), pulls, outputs)

        return taped(anchor, inputs, with_floats(shell, outputs()), backward)

    def _vjp(
        self, run: Callable[..., Any], inputs: list[mx.array], pulls: list[mx.array], prefix: str
    ) -> tuple[list[mx.array], list[mx.array]]:
        """`mx.vjp`, which adds to the gradients of the wanted arrays below `prefix`."""
        arrays = {name: x for name, x in self._wanted.arrays.items() if name.startswith(prefix)}

        def traced(anchor: mx.array, *primals: mx.array) -> list[mx.array]:
            self._anchor = anchor
            self._module.load_weights(list(zip(arrays, primals, strict=False)), strict=False)
            return floats_of(run(list(primals[len(arrays) :])))

        with differentiating():
            outputs, found = mx.vjp(traced, [mx.zeros(()), *arrays.values(), *inputs], pulls)
        sums = {name: self._gradients[name] + x for name, x in zip(arrays, found[1:], strict=False)}
        self._gradients |= detached(sums)
        return outputs, found[1 + len(arrays) :]

    def _back(self, call: LayerCall, pulls: list[mx.array], noted: Kept = list) -> list[mx.array]:
        if call.path not in self._blocks:
            observe = self._wanted.observe if call.path in self._wanted.layers else None
            [pull], weight = pulls, self._tensors[parameter_name(call.path)]
            return layer_gradients(call, weight, pull, observe)
        inputs = floats_of((call.args, call.kwargs))
        outputs, found = self._vjp(
            lambda floats: self._output(with_inputs(call, floats)), inputs, pulls, f"{call.path}."
        )
        if not all(mx.allclose(*pair, 1e-3, 1e-3) for pair in zip(outputs, noted(), strict=True)):
            raise ValueError(f"{call.path} gives another output each time that it is run")
        return found

    def run(self, forward: Callable[[], mx.array], pull: Callable[[mx.array], mx.array]) -> Arrays:
        self._module.load_weights(list(self._wanted.arrays.items()), strict=False)
        self._vjp(lambda _: forward(), [], [pull(forward())], "")
        return self._gradients


class Backward:
    """`batch` shows how the model runs. With a `folder`, the blocks' inputs wait on disk."""

    def __init__(self, model: LazyModel, batch: Any, folder: Path | None = None) -> None:
        self._model, self._folder = model, folder
        with model.holding(model.schedule([batch])):
            self._blocks = _blocks(model, batch)
            self._module = for_gradients(deep_copy(model.module))
        twin = deep_copy(self._module)
        layers = {path: layer for path, layer in twin.named_modules() if path in model.layers}
        self._stream = stream_with_gradients(replace(model, module=twin, layers=layers), batch)
        # Other threads cannot evaluate what this one has built.
        weights = set(map(parameter_name, model.layers))
        mx.eval([x for name, x in tree_flatten(self._module) if name not in weights])

    def __call__(
        self,
        batch: Any,
        pull: Callable[[mx.array], mx.array],
        wanted: Wanted,
        tensors: Mapping[str, LazyTensor] | None = None,
    ) -> Arrays:
        """`pull` gives the cotangent of the model's output. Threads may call this side by side.

        `tensors` has the layers' weights, if they are not the model's own.
        """
        model, module = self._model, deep_copy(self._module)
        stops = {p: x for p, x in module.named_modules() if p in self._blocks or p in model.layers}
        with TemporaryDirectory(dir=self._folder) as name:
            folder = self._folder and Path(name)
            own = _Pass(module, self._blocks, tensors or model.tensors, wanted, folder)
            with self._stream(), hooked(stops, own):
                return own.run(lambda: model.forward(module, batch), pull)
