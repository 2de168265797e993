"""An architecture's `sanitize`, applied to tensors that have not been read.

`sanitize` renames, stacks and reshapes a whole dict of arrays. Here it runs on lazy placeholders,
and the resulting graph shows which inputs each result comes from. A tensor that was only renamed,
stacked, or cut out of a stack can still be read by rows, and keeps its codes. Any other tensor is
computed by running `sanitize` again on its real inputs.
"""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import mlx.core as mx
import numpy as np

from mlxq.model.arch.graph import Arrays, Graph
from mlxq.runtime import SourceError, blaming
from mlxq.runtime.streams import evaluated
from mlxq.tensor.checks import cast, checked
from mlxq.tensor.lazy import LazyTensor, stack, widest_encoding
from mlxq.tensor.names import natural_key
from mlxq.tensor.views import restacked, taking_rows, transposed

Sanitize = Callable[[Arrays], Arrays]

_SMALL = 1 << 18
# Per tensor, one run of `sanitize` costs about as much as quantizing this many weights.
_ELEMENTS_FOR_EACH_TENSOR = 2048
_RESHAPES = ("Reshape", "Flatten", "Unflatten", "Contiguous")
_CUTS = ("Slice", "Split", "Transpose", "Contiguous")
# Narrower matrices are convolution kernels.
_NARROWEST_EXPERT = 32


@dataclass(frozen=True)
class Sanitized:
    """The results of `sanitize` for a source.

    Attributes:
        origins: The inputs that each result is made from.
        streamed: The results that can be read by rows, each with the inputs that its rows come
            from.
    """

    tensors: dict[str, LazyTensor]
    origins: dict[str, set[str]]
    streamed: dict[str, set[str]]


def _inputs(tensors: dict[str, LazyTensor], real: Arrays) -> Arrays:
    return {k: real[k] if k in real else mx.zeros(t.shape, t.dtype) for k, t in tensors.items()}


def _run(sanitize: Sanitize, inputs: Arrays) -> Arrays:
    """Run `sanitize` on new handles of the arrays, so that in-place edits do not affect ours."""
    return sanitize({name: copy.copy(array) for name, array in inputs.items()})


def _recomputed(
    run: Sanitize, tensors: dict[str, LazyTensor], needs: dict[str, set[str]]
) -> dict[str, Callable[[], mx.array]]:
    """Return a lazy tensor that computes each result from the inputs that it `needs`.

    Each run takes time for every tensor in the model, so small neighbouring results share a run.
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
        outputs = remembered(batch) if len(batch) > 1 else compute(batch)
        return outputs[name]

    return {name: partial(result, name, batch) for batch in map(tuple, batches) for name in batch}


def _as_cut(numbered: mx.array, stack: LazyTensor) -> Callable[[LazyTensor], LazyTensor] | None:
    """Find the view that `sanitize` applied, from its result for a matrix of element indices."""
    if numbered.shape[0] != 1 or min(numbered.shape[1:]) < 2:
        return None
    places = np.array(numbered[0, :, 0])
    (height, width) = stack.shape[1:]
    along_rows = np.array(numbered[0, 0]) - places[0]
    if np.array_equal(along_rows, np.arange(width)):
        return partial(taking_rows, order=places // width)
    if np.array_equal(along_rows, np.arange(height) * width):
        return lambda tensor: taking_rows(transposed(tensor), places)
    return None


def _cut_from_stacks(
    run: Sanitize, tensors: dict[str, LazyTensor], outputs: Arrays, graph: Graph
) -> dict[str, LazyTensor]:
    """Make views of fused experts. The graph omits slice arguments, so a test run finds them."""
    origins = {}
    for name, array in outputs.items():
        if array.ndim != 3 or min(array.shape[1:]) < _NARROWEST_EXPERT:
            continue
        key = graph.made_by(name, _CUTS)
        if key and tensors[key].shape[:1] == array.shape[:1]:
            origins[name] = key
    if not origins:
        return {}
    shapes = {key: tensors[key].shape[1:] for key in origins.values()}
    numbered = run({key: mx.arange(h * w).reshape(1, h, w) for key, (h, w) in shapes.items()})
    cuts = {}
    views = {}
    for name, key in origins.items():
        trial = numbered.pop(name)
        kind = (re.sub(r"\d+", "*", name), shapes[key])
        if kind not in cuts:
            cuts[kind] = _as_cut(trial, tensors[key])
        cut = cuts[kind]
        view = cut(tensors[key]) if cut else None
        if view and view.shape == outputs[name].shape:
            views[name] = view
    return views


def _stacked_first(
    run: Sanitize, tensors: dict[str, LazyTensor], outputs: Arrays, graph: Graph
) -> dict[str, list[str]]:
    """Find the results that are inputs stacked on a new first axis, and those inputs.

    The graph omits the axis. It is inferred from the shapes or, if they are ambiguous, from a test
    run on single rows.
    """
    stacks = {}
    for name, array in outputs.items():
        keys = graph.stacked(name)
        if keys and array.shape == (len(keys), *tensors[keys[0]].shape):
            stacks[name] = keys
    unclear = {name for name, keys in stacks.items() if outputs[name].shape[1] == len(keys)}
    inputs = {key: tensors[key] for name in unclear for key in stacks[name]}
    with suppress(SourceError), blaming(SourceError, "sanitize goes by their shapes"):
        rows = {key: mx.zeros((1, *x.shape[1:]), x.dtype) for key, x in inputs.items()}
        trial = run(rows) if rows else {}
        unclear -= {k for k in unclear if k in trial and trial[k].shape[:2] == (len(stacks[k]), 1)}
    return {name: keys for name, keys in stacks.items() if name not in unclear}


def _trace(
    first: Sanitize, again: Sanitize, tensors: dict[str, LazyTensor]
) -> tuple[Arrays, Arrays, Graph]:
    """Run `sanitize` on placeholders.

    Return the inputs that were read, the results and the graph.
    """
    # Read small tensors such as norms now, because `sanitize` may inspect their values.
    real = {k: t.read() for k, t in tensors.items() if len(t.shape) != 2 and t.size <= _SMALL}
    sanitize = first
    while True:
        inputs = _inputs(tensors, real)
        outputs = _run(sanitize, inputs)
        graph = Graph(inputs, outputs)
        inspected = graph.evaluated_inputs() - real.keys()
        if not inspected:
            return real, outputs, graph
        # Anything that was computed from a placeholder's values is wrong, so read those inputs too.
        real |= {name: tensors[name].read() for name in inspected}
        sanitize = again


def _renamed(stored: dict[str, LazyTensor], outputs: Arrays, graph: Graph) -> dict[str, LazyTensor]:
    """Find the results that have the same rows as an input, possibly in another shape."""
    results = {}
    for name, array in outputs.items():
        key = graph.made_by(name, _RESHAPES)
        if key and stored[key].shape[-1:] == array.shape[-1:]:
            same = stored[key].shape == array.shape  # Tied layers must stay one object.
            results[name] = stored[key] if same else replace(stored[key], shape=array.shape)
    return results


def sanitize_lazily(first: Sanitize, again: Sanitize, tensors: dict[str, LazyTensor]) -> Sanitized:
    """Return the results of a `sanitize` as lazy tensors.

    Args:
        first: The `sanitize` of the model that will be used.
        again: Runs `sanitize` on a new model for every call, because it may modify its model.
    """
    real, outputs, graph = _trace(first, again, tensors)

    def run(given: Arrays) -> Arrays:
        return _run(again, _inputs(tensors, real | given))

    stored = {name: checked(name, tensor) for name, tensor in tensors.items()}
    origins = {name: graph.sources(name) for name in outputs}

    # Results that have their inputs' rows.
    results = _renamed(stored, outputs, graph)
    for name, keys in _stacked_first(run, tensors, outputs, graph).items():
        whole = restacked([tensors[key] for key in keys])
        results[name] = checked(name, whole) if whole else stack([stored[key] for key in keys])
    streamed = {name: origins[name] for name in results}

    # Results that are cut out of an input or cast, and so can be read by rows too.
    rest = {name: array for name, array in outputs.items() if name not in results}
    results |= _cut_from_stacks(run, stored, rest, graph)
    for name, array in rest.items():
        key = graph.made_by(name, ["AsType"])
        if key and key not in real and not stored[key].encoding:
            results[name] = cast(name, stored[key], array.dtype)
    streamed = {name: streamed.get(name, set()) for name in results}

    # All others are computed whole.
    needs = {name: origins[name] - real.keys() for name in outputs if name not in streamed}
    makers = _recomputed(run, tensors, {name: keys for name, keys in needs.items() if keys})
    for name in needs:
        array = outputs[name]
        tensor = LazyTensor.of(array)
        if name in makers:
            tensor = LazyTensor.computed(array.shape, array.dtype, makers[name])
        encoding = widest_encoding([tensors[key] for key in origins[name]])
        results[name] = checked(name, replace(tensor, encoding=encoding))
    return Sanitized(results, origins, streamed)
