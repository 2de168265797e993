"""The memory that MLX takes while it reads a prompt, worked out without evaluating anything.

The graph is that of a short prompt. Its sizes are odd enough to be told from the model's own, so
each buffer can be scaled to any other prompt.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxq.arch.operations import Node, in_order, trace

# The tokens in the cache, and those that then go through the model together.
EARLIER, TOKENS = 6, 67
# MLX allocates for this many tasks before the first of them has run and let go of its inputs.
_TASKS_AHEAD = 100
# The head sizes, of queries and of values, for which Metal never holds attention's scores.
_FUSED_HEADS = {(size, size) for size in (64, 72, 80, 96, 128)} | {(96, 64)}
# State-space layers scan a prompt in steps of this many tokens.
_SCAN_STEP = 256
# Measured peaks lie within about this factor of the graph's.
_MARGIN = 1.12

_STRIDING = {"Broadcast", "Transpose", "Slice", "Split", "AsStrided"}
_RESHAPING = {"Reshape", "Flatten", "Unflatten"}
_VIEWS = {"ExpandDims", "Squeeze", "View", "StopGradient", "Depends"} | _STRIDING | _RESHAPING
_NEVER_IN_PLACE = {"Matmul", "AddMM", "GatherMM", "Gather", "Concatenate", "Convolution", "Pad"}


@dataclass(eq=False)
class _Buffer:
    """Times count tasks. One that `is_shared` was read by a task that did not take it over."""

    shape: tuple[int, ...]
    itemsize: int
    made: int
    last_read: int
    readers: int = 0
    is_shared: bool = False
    is_cpu_only: bool = False
    piles_up: bool = False

    def nbytes(self, tokens: int, keys: int) -> float:
        of_keys = [n for n in self.shape if n - EARLIER - TOKENS in (0, 1)]
        of_tokens = [n for n in self.shape if n % TOKENS == 0 or 0 < n - TOKENS < 5]
        growth = (keys / (EARLIER + TOKENS)) ** len(of_keys)
        growth *= tokens / TOKENS if of_tokens or self.piles_up else 1
        if of_tokens[1:]:  # Of a scan's steps, one and a half are under way.
            growth = min(tokens**2, 1.5 * _SCAN_STEP**2) / TOKENS**2
        return math.prod(self.shape) * self.itemsize * growth


def _fused_attention(product: Node) -> list[Node]:
    """The scores and the mask, if this product ends an attention that Metal runs as one kernel."""
    scores, masks = [product.inputs[0]], []
    while (last := scores[-1]).operation in {"Softmax", "Select", "Add", "Concatenate", *_VIEWS}:
        scores.append(last.inputs[last.operation in ("Select", "Concatenate")])
        masks += [x for x in last.inputs if [y.operation for y in x.inputs] == ["GreaterEqual"]]
    is_attention = last.operation == "Matmul" and "Softmax" in [x.operation for x in scores]
    fuses = is_attention and (last.inputs[0].shape[-1], product.shape[-1]) in _FUSED_HEADS
    return scores + masks if fuses else []


class Scratch:
    """`run` takes the earlier tokens and the new ones, and gives the arrays of the cache."""

    def __init__(self, run: Callable[[mx.array, mx.array], list[mx.array]]) -> None:
        outputs = trace(run, (1, EARLIER), (1, TOKENS))
        nodes = in_order(outputs, lambda x: bool(x.operation) and x.arguments != {0})
        self._readers = Counter([*outputs, *(x for node in nodes for x in node.inputs)])
        self._buffer_of: dict[Node, _Buffer] = {}
        self._strided: set[Node] = set()
        self._buffers: list[_Buffer] = []
        self._clock = 0
        for node in nodes:
            self._run(node)
        for node in outputs:
            if buffer := self._buffer_of.get(node):
                buffer.last_read = self._clock
                # The cache is counted apart, but not a larger buffer that it is a view of.
                buffer.itemsize *= math.prod(buffer.shape) > 2 * math.prod(node.shape)
        self._find_piles()

    def _find_piles(self) -> None:
        """Where Metal has a kernel for a recurrence, a CPU loops, and keeps a state each token."""
        lasting = [x for x in self._buffers if x.last_read - x.made > _TASKS_AHEAD]
        alike = Counter(buffer.shape for buffer in lasting)
        for buffer in lasting:
            if alike[buffer.shape] > TOKENS / 2 and all(n % TOKENS for n in buffer.shape):
                buffer.piles_up = buffer.is_cpu_only = True

    def _new(self, shape: tuple[int, ...], itemsize: int) -> _Buffer:
        self._buffers.append(_Buffer(shape, itemsize, self._clock, self._clock))
        return self._buffers[-1]

    def _spare(self, node: Node, inputs: list[_Buffer]) -> _Buffer | None:
        """An input that nothing else needs, which the operation writes its result into."""
        for buffer in () if node.operation in _NEVER_IN_PLACE | _RESHAPING else inputs:
            fits = (math.prod(buffer.shape), buffer.itemsize) == (
                math.prod(node.shape),
                node.itemsize,
            )
            is_held = buffer.is_shared and buffer.last_read + _TASKS_AHEAD > self._clock
            if fits and not buffer.readers and not is_held:
                return buffer
        return None

    def _run(self, node: Node) -> None:
        operation, buffer_of = node.operation, self._buffer_of
        inputs = [buffer_of[x] for x in node.inputs if x in buffer_of]
        for buffer in inputs:
            buffer.readers -= 1
        is_strided = bool(node.inputs) and node.inputs[0] in self._strided
        if operation in _VIEWS and not (is_strided and operation in _RESHAPING):
            self._clock += 1
            self._strided.update([node] * (is_strided or operation in _STRIDING))
            own = buffer_of.get(node.inputs[0])
        else:
            self._clock += 2
            own = self._spare(node, inputs) or self._new(node.shape, node.itemsize)
            for buffer in inputs:
                buffer.last_read, buffer.is_shared = self._clock, buffer is not own
        if own:
            buffer_of[node] = own
            own.readers += self._readers[node]
        if operation == "Convolution":  # A CPU unfolds the input, in float32.
            self._new((*node.shape, node.inputs[1].shape[1]), 4).is_cpu_only = True
        for part in _fused_attention(node) if operation == "Matmul" else ():
            if part in buffer_of:
                buffer_of[part].is_cpu_only = True

    def peak(self, tokens: int, keys: int, on_metal: bool) -> int:
        """For so many new tokens, which attend to so many `keys`."""
        changes = np.zeros(self._clock + _TASKS_AHEAD + 1)
        for buffer in self._buffers:
            size = 0 if on_metal and buffer.is_cpu_only else buffer.nbytes(tokens, keys)
            changes[buffer.made] += size
            changes[buffer.last_read + _TASKS_AHEAD] -= size
        return int(_MARGIN * changes.cumsum().max())
