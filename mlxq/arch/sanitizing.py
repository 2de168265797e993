"""An architecture's `sanitize`, applied to tensors that have not been read.

`sanitize` renames, stacks and reshapes a whole dict of arrays. It runs here on lazy stand-ins, and
the graph that it builds shows what each result is made from. A tensor that was only renamed or
stacked is then still read by rows. Any other is made by running `sanitize` again on its real
inputs.
"""

import io
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlxq.tensor.checks import checked
from mlxq.tensor.lazy import LazyTensor, stack, widest_encoding

Arrays = dict[str, mx.array]
Sanitize = Callable[[Arrays], Arrays]


class _Graph:
    """The operations between named arrays, from MLX's own export of them."""

    def __init__(self, inputs: Arrays, outputs: Arrays) -> None:
        arrays = {id(a): a for a in (*inputs.values(), *outputs.values())}
        # The export takes few names, but lists in order what a single named root depends on.
        mx.export_to_dot(dot := io.StringIO(), _root=mx.depends(mx.array(0), [*arrays.values()]))
        self._operation = dict(re.findall(r'(\d+) \[label ="([^"]*)"', dot.getvalue()))
        self._parents = defaultdict(list)
        for parent, child in re.findall(r'"?(\w+)"? -> "?(\w+)', dot.getvalue()):
            self._parents[child].append(parent)
        self._node = dict(zip(arrays, self._operands("_root", "Depends")[1:], strict=True))
        self._names = {self._node[id(array)]: name for name, array in inputs.items()}

    def is_evaluated(self, array: mx.array) -> bool:
        return not self._parents[self._node[id(array)]]

    def sources(self, array: mx.array) -> set[str]:
        seen, waiting = set(), [self._node[id(array)]]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [] if node in self._names else self._parents[node]
        return {self._names[node] for node in seen if node in self._names}

    def _operands(self, node: str, operation: str) -> list[str]:
        made_by = self._parents[node]
        return (
            self._parents[made_by[0]] if [*map(self._operation.get, made_by)] == [operation] else []
        )

    def stacked(self, array: mx.array) -> list[str]:
        """The inputs, in order, if `array` is nothing but a stack of them."""
        parts = self._operands(self._node[id(array)], "Concatenate")
        nodes = [self._operands(part, "ExpandDims") for part in parts]
        if all(node and node[0] in self._names for node in nodes):
            return [self._names[node[0]] for node in nodes]
        return []


def sanitize_lazily(
    first: Sanitize, again: Sanitize, tensors: dict[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, set[str]]]:
    """The sanitized tensors, and the source tensors that each comes from.

    `sanitize` may change its model, so `again` must use a new model on every call.
    """
    # Norms and the like are read now: they are many, small, and `sanitize` may look at them.
    real = {k: t.read() for k, t in tensors.items() if len(t.shape) != 2 and t.size <= 1 << 18}

    def inputs_with(arrays: Arrays) -> Arrays:
        return {
            k: arrays[k] if k in arrays else mx.zeros(t.shape, t.dtype) for k, t in tensors.items()
        }

    def compute(name: str, sources: set[str]) -> mx.array:
        loaded = {key: checked(key, tensors[key]).read() for key in sources - real.keys()}
        return again(inputs_with(real | loaded))[name]

    sanitize = first
    while True:
        inputs = inputs_with(real)
        outputs = sanitize(dict(inputs))
        graph = _Graph(inputs, outputs)
        inspected = [
            k for k, array in inputs.items() if k not in real and graph.is_evaluated(array)
        ]
        if not inspected:
            break
        # What was computed from a stand-in's values is wrong, so those must be real as well.
        real |= {name: tensors[name].read() for name in inspected}
        sanitize = again

    renamed = {id(array): checked(name, tensors[name]) for name, array in inputs.items()}
    results, origins = {}, {}
    for name, array in outputs.items():
        sources = origins[name] = graph.sources(array)
        parts = [renamed[id(inputs[key])] for key in graph.stacked(array)]
        if id(array) in renamed:
            results[name] = renamed[id(array)]
        # The graph omits the axis. Unless the sizes coincide, the shapes show it to be the first.
        elif (
            parts and array.shape == (len(parts), *parts[0].shape) and len(parts) != array.shape[1]
        ):
            results[name] = stack(parts)
        elif sources <= real.keys():
            results[name] = checked(name, LazyTensor.of(array))
        else:
            computed = LazyTensor.computed(
                array.shape, array.dtype, partial(compute, name, sources)
            )
            encoding = widest_encoding([tensors[key] for key in sources])
            results[name] = replace(computed, encoding=encoding)
    return results, origins
