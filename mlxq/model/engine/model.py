"""A module tree whose large weights are read when a pass needs them."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.in_place import identities, protecting_batches
from mlxq.nn.module_tree import weighted_layers
from mlxq.runtime import OptionError
from mlxq.runtime.streams import evaluated
from mlxq.tensor.checks import checked
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name

Forward = Callable[[nn.Module, Any], Any]


def call_model(model: nn.Module, batch: Any) -> Any:
    """Call a model on a batch: one input, a tuple of positional ones, or a dict of named ones."""
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def listed_batches(batches: Any) -> list[Any]:
    """List a user's batches. A lone array or dict is one batch, not one for each row or key."""
    listed = [batches] if isinstance(batches, mx.array | np.ndarray | dict) else list(batches)
    if not listed:
        raise OptionError("there are no batches; give at least one input for the model")
    return evaluated(tree_map(lambda x: mx.array(x) if isinstance(x, np.ndarray) else x, listed))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Temporarily use evaluation mode, so that dropout is off and running statistics are fixed."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module._set_training_mode(training)


@dataclass
class Schedule:
    """How the forward pass uses the layers.

    Attributes:
        order: The layers' paths, in order of first use.
        uses: For each layer, the largest number of calls from one batch.
        inputs: For each layer, the number of calls over all batches that multiply an input by it.
        read_directly: Layers whose weight the model's own code reads.
        last: The layer that is called last.
        siblings: For each layer, the layers that take the same input array, including itself.
        routes: Whether the model routes tokens to experts.
    """

    order: list[str] = field(default_factory=list)
    uses: Counter[str] = field(default_factory=Counter)
    inputs: Counter[str] = field(default_factory=Counter)
    read_directly: set[str] = field(default_factory=set)
    last: str | None = None
    siblings: dict[str, list[str]] = field(default_factory=dict)
    routes: bool = False

    def add(self, called: Sequence[str]) -> None:
        """Add one batch's calls.

        A new layer is placed after the layer that was called before it.
        """
        position = 0
        for path in dict.fromkeys(called):
            if path in self.uses:
                position = self.order.index(path) + 1
            else:
                self.order.insert(position, path)
                position += 1
        self.uses |= Counter(called)

    def alike(self, path: str, among: Container[str], kind: Callable[[str], object]) -> list[str]:
        """Return the layer's siblings of the same kind.

        A layer that is used twice has no siblings.
        """
        once = [each for each in self.siblings[path] if each in among and self.uses[each] == 1]
        return [each for each in once if kind(each) == kind(path)] if path in once else [path]


@dataclass(eq=False)
class LazyModel:
    """A module, and its parameters as lazy tensors.

    Attributes:
        tensors: Every parameter of `module`.
        layers: The quantizable layers, which passes stop at.
        resident: The module holds its parameters itself.
        is_remote: The weights are streamed, so each read is a download.
        ties: Maps each head whose weight the loader copies from an embedding to that embedding.
        attach_matrix_scales: Attaches NVFP4's per-matrix factors, by path, to a loaded module.
    """

    module: nn.Module
    tensors: dict[str, LazyTensor]
    layers: dict[str, nn.Module]
    forward: Forward = call_model
    resident: bool = False
    ties: dict[str, str] = field(default_factory=dict)
    is_remote: bool = False
    attach_matrix_scales: Callable[[nn.Module, dict[str, mx.array]], None] | None = None

    @classmethod
    def of(cls, module: nn.Module, forward: Forward = call_model) -> "LazyModel":
        arrays = dict(tree_flatten(module.parameters()))
        tensors = {name: checked(name, LazyTensor.of(array)) for name, array in arrays.items()}
        forward = protecting_batches(forward)
        model = cls(module, tensors, weighted_layers(module), forward, resident=True)
        has_loader = any(hasattr(part, "sanitize") for part in module.modules())
        return model.with_ties(arrays) if has_loader else model

    def with_ties(self, parameters: Mapping[str, object]) -> "LazyModel":
        """Find the tied layers, which share the same object in these parameters."""
        weights = {path: id(parameters[parameter_name(path)]) for path in self.layers}
        tables = {weights[path]: path for path in self.embeddings}
        heads = sorted(weights.keys() - self.embeddings)
        return replace(self, ties={p: tables[weights[p]] for p in heads if weights[p] in tables})

    @property
    def embeddings(self) -> frozenset[str]:
        return frozenset(path for path, layer in self.layers.items() if hasattr(layer, "as_linear"))

    def weight(self, path: str) -> LazyTensor:
        return self.tensors[parameter_name(path)]

    def traced(self, call: LayerCall) -> Any:
        """Return a call's output for a pass that only looks at shapes.

        Some models evaluate during their forward pass, and that must not fill memory with
        placeholder weights.
        """
        return call.run() if self.resident else tree_map(mx.zeros_like, call.run())

    def schedule(self, batches: Sequence[Any]) -> Schedule:
        """Build each batch's graph without evaluating it, and record the layers that it calls."""
        schedule = Schedule()
        called: list[str] = []
        counts = Counter(map(id, batches))
        repeats = 0
        # Keep the calls alive, because the id of a freed array may be reused.
        by_input: dict[object, list[LayerCall]] = {}

        def record(call: LayerCall) -> Any:
            called.append(call.path)
            if call.path not in schedule.siblings:
                given = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, mx.array))
                key = call.multiplies_rows, *map(identity, given)
                by_input.setdefault(key, []).append(call)
                paths = [sibling.path for sibling in by_input[key]]
                schedule.siblings |= dict.fromkeys(paths, paths)
            schedule.last = call.path
            schedule.routes |= call.is_routed
            if call.multiplies_rows:
                schedule.inputs[call.path] += repeats
            return self.traced(call)

        with identities() as identity, hooked(self.layers, record) as schedule.read_directly:
            for key, batch in {id(batch): batch for batch in batches}.items():
                called.clear()
                repeats = counts[key]
                self.forward(self.module, batch)
                schedule.add(called)
        return schedule

    @contextmanager
    def holding(self, schedule: Schedule, as_stored: bool = False) -> Iterator[None]:
        """Temporarily load every parameter except the layers' weights, in float32 or as stored."""
        streamed = {parameter_name(path) for path in self.layers.keys() - schedule.read_directly}
        names = [name for name in self.tensors if name not in streamed]
        held = dict(tree_flatten(self.module.parameters()))
        arrays = {
            name: held[name] if self.resident else self.tensors[name].read() for name in names
        }
        for name, array in arrays.items():
            if is_float(array.dtype):
                arrays[name] = array.astype(self.tensors[name].dtype if as_stored else mx.float32)
        self.module.load_weights(list(evaluated(arrays).items()), strict=False)
        try:
            yield
        finally:
            self.module.load_weights([(k, held[k]) for k in names if k in held], strict=False)
