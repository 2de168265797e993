"""An architecture's `sanitize`, applied to tensors that have not been read.

`sanitize` renames, stacks and reshapes a whole dict of arrays. It runs here on lazy stand-ins, and
the graph that it builds shows what each result is made from. A tensor that was only renamed or
stacked is then still read by rows. Any other is made by running `sanitize` again on its real
inputs.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import mlx.core as mx

from mlxq.arch.graph import Arrays, Graph
from mlxq.runtime.streams import evaluated
from mlxq.tensor.checks import checked
from mlxq.tensor.lazy import LazyTensor, stack, widest_encoding
from mlxq.tensor.names import natural_key

Sanitize = Callable[[Arrays], Arrays]

_SMALL = 1 << 18
# One run of `sanitize` costs about as much for each tensor as quantizing this many weights does.
_ELEMENTS_FOR_EACH_TENSOR = 2048


@dataclass(frozen=True)
class Sanitized:
    """`origins` has the inputs that each result is made from. `streamed` ones are read by rows."""

    tensors: dict[str, LazyTensor]
    origins: dict[str, set[str]]
    streamed: set[str]


def _inputs(tensors: dict[str, LazyTensor], real: Arrays) -> Arrays:
    return {k: real[k] if k in real else mx.zeros(t.shape, t.dtype) for k, t in tensors.items()}


def _run(sanitize: Sanitize, inputs: Arrays) -> Arrays:
    """On new handles of the arrays, so that an edit in place leaves ours as they are."""
    return sanitize({name: copy.copy(array) for name, array in inputs.items()})


def _recomputed(
    run: Sanitize, tensors: dict[str, LazyTensor], needs: dict[str, set[str]]
) -> dict[str, Callable[[], mx.array]]:
    """A way to make each result from the inputs that it `needs`.

    A run costs time for every tensor of the model, so small neighbouring results share one.
    """

    def compute(names: tuple[str, ...]) -> Arrays:
        sources = {key for name in names for key in needs[name]}
        outputs = run({key: checked(key, tensors[key]).read() for key in sources})
        return evaluated({name: outputs[name] for name in names})

    room = max(1 << 22, _ELEMENTS_FOR_EACH_TENSOR * len(tensors))
    batches: list[list[str]] = []
    filled = room
    for name in sorted(needs, key=natural_key):
        size = sum(tensors[key].size for key in needs[name])
        if filled + size > room:
            batches.append([])
            filled = 0
        batches[-1].append(name)
        filled += size
    remembered = lru_cache(maxsize=2)(compute)

    def result(name: str, batch: tuple[str, ...]) -> mx.array:
        return (remembered if batch[1:] else compute)(batch)[name]

    return {name: partial(result, name, batch) for batch in map(tuple, batches) for name in batch}


def sanitize_lazily(first: Sanitize, again: Sanitize, tensors: dict[str, LazyTensor]) -> Sanitized:
    """`sanitize` may change its model, so `again` must use a new model on every call."""
    # Norms and the like are read now: they are many, small, and `sanitize` may look at them.
    real = {k: t.read() for k, t in tensors.items() if len(t.shape) != 2 and t.size <= _SMALL}
    sanitize = first
    while True:
        inputs = _inputs(tensors, real)
        outputs = _run(sanitize, inputs)
        graph = Graph(inputs, outputs)
        if not (inspected := graph.evaluated_inputs() - real.keys()):
            break
        # What was computed from a stand-in's values is wrong, so those must be real as well.
        real |= {name: tensors[name].read() for name in inspected}
        sanitize = again

    stored = {name: checked(name, tensor) for name, tensor in tensors.items()}
    origins = {name: graph.sources(name) for name in outputs}
    results = {}
    for name, array in outputs.items():
        count = len(parts := [stored[key] for key in graph.stacked(name)])
        if key := graph.renamed(name):
            results[name] = stored[key]
        # The graph omits the axis. Unless the sizes coincide, the shapes show it to be the first.
        elif parts and array.shape == (count, *parts[0].shape) and count != array.shape[1]:
            results[name] = stack(parts)
    streamed = set(results)
    needs = {name: origins[name] - real.keys() for name in outputs if name not in streamed}
    unread = {name: sources for name, sources in needs.items() if sources}
    makers = _recomputed(lambda given: _run(again, _inputs(tensors, real | given)), tensors, unread)
    for name in needs:
        array = outputs[name]
        tensor = LazyTensor.of(array)
        if name in makers:
            tensor = LazyTensor.computed(array.shape, array.dtype, makers[name])
        encoding = widest_encoding([tensors[key] for key in origins[name]])
        results[name] = checked(name, replace(tensor, encoding=encoding))
    return Sanitized(results, origins, streamed)
