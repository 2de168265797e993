"""Backward passes through any model, with one layer's weight in memory.

This is gradient checkpointing by blocks (Chen et al., 2016, arXiv:1604.06174), with weights read on
demand. A first run records each block's inputs and outputs. A second run, under `mx.vjp`, replays
those outputs, so MLX differentiates only the operations between the blocks. When the backward pass
reaches a block, that block is run again to recompute its activations.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.model.engine.blocks import BlockTrace
from mlxq.model.engine.differentiable import stream_with_gradients
from mlxq.model.engine.gradients import Observe, layer_gradients, with_inputs
from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.in_place import snapshot
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.tape import detached, float_arrays, replace_floats, taped
from mlxq.nn.module_tree import deep_copy, for_gradients
from mlxq.runtime.streams import differentiating
from mlxq.storage.output.files import write_arrays
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name

Arrays = dict[str, mx.array]
# Returns recorded arrays, from memory or from disk.
Recorded = Callable[[], list[mx.array]]


@dataclass(frozen=True)
class GradientRequest:
    """What to differentiate.

    Gradients of `layers` go to `observe`, and those of `arrays` are returned.

    Attributes:
        observe_block: Takes each block's path, and the gradient of its first output.
    """

    layers: Collection[str]
    observe: Observe
    arrays: Mapping[str, mx.array]
    observe_block: Callable[[str, mx.array], None] = lambda *_: None


class _Pass:
    """The two runs of one batch, on a separate module copy.

    It hooks that copy's blocks and layers.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: set[str],
        tensors: Mapping[str, LazyTensor],
        request: GradientRequest,
        folder: Path | None,
    ) -> None:
        self._module = module
        self._blocks = blocks
        self._tensors = tensors
        self._request = request
        self._folder = folder
        self._files = 0
        self._records: deque[tuple[Recorded, Recorded, Any]] = deque()
        # The scalar that `taped` steps depend on. It is None during the first run.
        self._anchor: mx.array | None = None
        self._in_block = False
        self._gradients = {name: mx.zeros_like(x) for name, x in request.arrays.items()}

    def _record(self, arrays: list[mx.array]) -> Recorded:
        arrays = snapshot(arrays)
        mx.eval(arrays)
        if self._folder is None or not all(array.size for array in arrays):
            return lambda: arrays
        self._files += 1
        file = self._folder / f"{self._files}.safetensors"
        names = [str(number) for number in range(len(arrays))]
        write_arrays(file, dict(zip(names, arrays, strict=True)))
        return lambda: list(map(mx.load(str(file)).get, names))

    def _output(self, call: LayerCall) -> Any:
        if call.path not in self._blocks:
            copy = replace(call)
            run_layer([copy], self._tensors[parameter_name(call.path)])
            return copy.result
        outer = self._in_block
        self._in_block = True
        try:
            return call.run()
        finally:
            self._in_block = outer

    def _run_and_record(self, call: LayerCall) -> Any:
        inputs = self._record(float_arrays((call.args, call.kwargs)))
        result = self._output(call)
        floats = float_arrays(result)
        structure = replace_floats(result, [mx.zeros(())] * len(floats))
        self._records.append((inputs, self._record(floats), structure))
        return result

    def _replay(self, call: LayerCall, anchor: mx.array) -> Any:
        inputs, outputs, structure = self._records.popleft()

        def backward(cotangents: list[mx.array]) -> list[mx.array]:
            return self._back(with_inputs(call, inputs()), cotangents, outputs)

        result = replace_floats(structure, outputs())
        return taped(anchor, (call.args, call.kwargs), result, backward)

    def _run_on_tape(self, call: LayerCall, anchor: mx.array) -> Any:
        """Run a layer of the block that is being differentiated."""
        args, kwargs = detached((call.args, call.kwargs))
        copy = replace(call, args=args, kwargs=kwargs)
        result = detached(self._output(copy))
        return taped(anchor, (call.args, call.kwargs), result, partial(self._back, copy))

    def __call__(self, call: LayerCall) -> Any:
        anchor = self._anchor
        if not self._in_block:
            return self._run_and_record(call) if anchor is None else self._replay(call, anchor)
        if anchor is None or call.path in self._blocks:
            return self._output(call)
        return self._run_on_tape(call, anchor)

    def _vjp(
        self,
        run: Callable[..., Any],
        inputs: list[mx.array],
        cotangents: list[mx.array],
        prefix: str,
    ) -> tuple[list[mx.array], list[mx.array]]:
        """Run `mx.vjp`, and add to the gradients of the requested arrays below `prefix`.

        Returns the outputs, and the cotangents of the inputs.
        """
        arrays = {name: x for name, x in self._request.arrays.items() if name.startswith(prefix)}

        def traced(anchor: mx.array, *primals: mx.array) -> list[mx.array]:
            self._anchor = anchor
            self._module.load_weights(list(zip(arrays, primals, strict=False)), strict=False)
            return float_arrays(run(list(primals[len(arrays) :])))

        with differentiating():
            outputs, gradients = mx.vjp(
                traced, [mx.zeros(()), *arrays.values(), *inputs], cotangents
            )
        sums = {
            name: self._gradients[name] + x for name, x in zip(arrays, gradients[1:], strict=False)
        }
        self._gradients |= detached(sums)
        return outputs, gradients[1 + len(arrays) :]

    def _back(
        self, call: LayerCall, cotangents: list[mx.array], recorded: Recorded = list
    ) -> list[mx.array]:
        """Given the cotangents of a layer's or block's outputs, return those of its inputs."""
        if call.path not in self._blocks:
            observe = self._request.observe if call.path in self._request.layers else None
            [cotangent] = cotangents
            weight = self._tensors[parameter_name(call.path)]
            return layer_gradients(call, weight, cotangent, observe)
        self._request.observe_block(call.path, cotangents[0])
        inputs = float_arrays((call.args, call.kwargs))
        outputs, gradients = self._vjp(
            lambda floats: self._output(with_inputs(call, floats)),
            inputs,
            cotangents,
            f"{call.path}.",
        )
        if not all(
            mx.allclose(*pair, 1e-3, 1e-3) for pair in zip(outputs, recorded(), strict=True)
        ):
            raise ValueError(f"{call.path} gives another output each time that it is run")
        return gradients

    def run(
        self, forward: Callable[[], mx.array], cotangent: Callable[[mx.array], mx.array]
    ) -> Arrays:
        self._module.load_weights(list(self._request.arrays.items()), strict=False)
        self._vjp(lambda _: forward(), [], [cotangent(forward())], "")
        return self._gradients


class Backward:
    """A model that is ready for backward passes.

    Args:
        batch: An example input, used to trace the model.
        folder: If given, the blocks' inputs and outputs are stored there instead of in memory.
    """

    def __init__(self, model: LazyModel, batch: Any, folder: Path | None = None) -> None:
        self._model = model
        self._folder = folder
        with model.holding(model.schedule([batch])):
            self._blocks = BlockTrace.of(model, batch).pure
            self._module = for_gradients(deep_copy(model.module))
        twin = deep_copy(self._module)
        layers = {path: layer for path, layer in twin.named_modules() if path in model.layers}
        self._stream = stream_with_gradients(replace(model, module=twin, layers=layers), batch)
        # Other threads cannot evaluate arrays that this thread has built.
        weights = set(map(parameter_name, model.layers))
        mx.eval([x for name, x in tree_flatten(self._module) if name not in weights])

    def __call__(
        self,
        batch: Any,
        cotangent: Callable[[mx.array], mx.array],
        request: GradientRequest,
        tensors: Mapping[str, LazyTensor] | None = None,
    ) -> Arrays:
        """Run one batch forward and backward. Several threads may call this at once.

        Args:
            cotangent: Takes the model's output, and returns the gradient of the loss with respect
                to it.
            tensors: The layers' weights, if they are not the model's own.

        Returns:
            The gradients of `request.arrays`.
        """
        model = self._model
        module = deep_copy(self._module)
        stops = {p: x for p, x in module.named_modules() if p in self._blocks or p in model.layers}
        with TemporaryDirectory(dir=self._folder) as name:
            folder = self._folder and Path(name)
            hook = _Pass(module, self._blocks, tensors or model.tensors, request, folder)
            with self._stream(), hooked(stops, hook):
                return hook.run(lambda: model.forward(module, batch), cotangent)
