"""Predicting the memory that MLX uses while it reads a prompt, without evaluating anything.

The graph of a short prompt is traced, and each buffer is tracked from its creation to its last use.
The prompt's dimensions are unusual enough to be distinguished from the model's own, so each
buffer's size can be scaled to any other prompt.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxq.model.arch.graph import Node, evaluation_order, trace

# The tokens that are already in the cache, and the tokens that are then processed together.
EARLIER = 6
TOKENS = 67
# MLX allocates buffers for this many tasks before the first one has run and freed its inputs.
_TASKS_AHEAD = 100
# The (query, value) head sizes for which Metal never stores the attention scores.
_FUSED_HEADS = {(size, size) for size in (64, 72, 80, 96, 128)} | {(96, 64)}
# State-space layers scan a prompt in steps of this many tokens.
_SCAN_STEP = 256
# Measured peaks are within about this factor of the graph's peak.
_MARGIN = 1.12

_STRIDING = {"Broadcast", "Transpose", "Slice", "Split", "AsStrided"}
_RESHAPING = {"Reshape", "Flatten", "Unflatten"}
_VIEWS = {"ExpandDims", "Squeeze", "View", "StopGradient", "Depends"} | _STRIDING | _RESHAPING
_NEVER_IN_PLACE = {"Matmul", "AddMM", "GatherMM", "Gather", "Concatenate", "Convolution", "Pad"}
_NEVER_IN_PLACE |= {"QuantizedMatmul", "Quantize"}
_OF_ATTENTION_SCORES = {"Softmax", "Select", "Add", "Concatenate", *_VIEWS}


@dataclass(eq=False)
class _Buffer:
    """One allocation.

    Attributes:
        made, last_read: Times, measured in MLX tasks.
        readers: The operations that have yet to read it.
        is_shared: It was read by a task that did not reuse its memory.
        piles_up: One such buffer is kept for each token.
    """

    shape: tuple[int, ...]
    itemsize: int
    made: int
    last_read: int
    readers: int = 0
    is_shared: bool = False
    is_cpu_only: bool = False
    piles_up: bool = False

    def nbytes(self, tokens: int, keys: int) -> float:
        """Return its size for the given numbers of new tokens and attended keys."""
        key_axes = sum(size - EARLIER - TOKENS in (0, 1) for size in self.shape)
        token_axes = sum(size % TOKENS == 0 or 0 < size - TOKENS < 5 for size in self.shape)
        growth = (keys / (EARLIER + TOKENS)) ** key_axes
        if token_axes > 1:  # On average, one and a half steps of a scan are in memory.
            growth = min(tokens**2, 1.5 * _SCAN_STEP**2) / TOKENS**2
        elif token_axes or self.piles_up:
            growth *= tokens / TOKENS
        return math.prod(self.shape) * self.itemsize * growth


def _fused_attention(product: Node) -> list[Node]:
    """Return the scores and masks, if this product completes an attention that Metal fuses."""
    scores = [product.inputs[0]]
    masks = []
    while scores[-1].operation in _OF_ATTENTION_SCORES:
        node = scores[-1]
        scores.append(node.inputs[1 if node.operation in ("Select", "Concatenate") else 0])
        for operand in node.inputs:
            if [each.operation for each in operand.inputs] == ["GreaterEqual"]:
                masks.append(operand)
    first = scores[-1]
    is_attention = first.operation == "Matmul" and any(x.operation == "Softmax" for x in scores)
    if is_attention and (first.inputs[0].shape[-1], product.shape[-1]) in _FUSED_HEADS:
        return scores + masks
    return []


class _Allocator:
    """Simulates MLX's allocator during the evaluation of a graph."""

    def __init__(self, nodes: list[Node], outputs: list[Node]) -> None:
        self.buffers: list[_Buffer] = []
        self.clock = 0
        self._readers = Counter([*outputs, *(operand for node in nodes for operand in node.inputs)])
        self._buffer_of: dict[Node, _Buffer] = {}
        self._strided: set[Node] = set()
        for node in nodes:
            self._run(node)
        for node in outputs:
            self._keep(node)
        self._find_piles()

    def _keep(self, output: Node) -> None:
        """Exclude the cache, which is counted separately, but not a much larger parent buffer."""
        if buffer := self._buffer_of.get(output):
            buffer.last_read = self.clock
            if math.prod(buffer.shape) <= 2 * math.prod(output.shape):
                buffer.itemsize = 0

    def _find_piles(self) -> None:
        """Mark the states that a CPU keeps for each token, unlike Metal's recurrent kernel."""
        lasting = [x for x in self.buffers if x.last_read - x.made > _TASKS_AHEAD]
        alike = Counter(buffer.shape for buffer in lasting)
        for buffer in lasting:
            if alike[buffer.shape] > TOKENS / 2 and all(size % TOKENS for size in buffer.shape):
                buffer.piles_up = buffer.is_cpu_only = True

    def _allocate(self, shape: tuple[int, ...], itemsize: int) -> _Buffer:
        self.buffers.append(_Buffer(shape, itemsize, self.clock, self.clock))
        return self.buffers[-1]

    def _donated(self, node: Node, inputs: list[_Buffer]) -> _Buffer | None:
        """Return an input that is no longer needed, whose buffer the operation reuses."""
        if node.operation in _NEVER_IN_PLACE | _RESHAPING:
            return None
        for buffer in inputs:
            fits = (
                math.prod(buffer.shape) == math.prod(node.shape)
                and buffer.itemsize == node.itemsize
            )
            is_held = buffer.is_shared and buffer.last_read + _TASKS_AHEAD > self.clock
            if fits and not buffer.readers and not is_held:
                return buffer
        return None

    def _run(self, node: Node) -> None:
        operation = node.operation
        inputs = [self._buffer_of[operand] for operand in node.inputs if operand in self._buffer_of]
        for buffer in inputs:
            buffer.readers -= 1
        is_strided = bool(node.inputs) and node.inputs[0] in self._strided
        if operation in _VIEWS and not (is_strided and operation in _RESHAPING):
            self.clock += 1
            if is_strided or operation in _STRIDING:
                self._strided.add(node)
            result = self._buffer_of.get(node.inputs[0])
        else:
            self.clock += 2
            result = self._donated(node, inputs) or self._allocate(node.shape, node.itemsize)
            for buffer in inputs:
                buffer.last_read = self.clock
                buffer.is_shared = buffer is not result
        if result:
            self._buffer_of[node] = result
            result.readers += self._readers[node]

        if operation == "Convolution":  # A CPU unfolds the input, in float32.
            self._allocate((*node.shape, node.inputs[1].shape[1]), 4).is_cpu_only = True
        if operation == "Matmul":
            for part in _fused_attention(node):
                if part in self._buffer_of:
                    self._buffer_of[part].is_cpu_only = True


class PrefillMemory:
    """The buffers of one step through a prompt.

    Args:
        run: Takes the earlier tokens and the new ones, and returns the arrays of the cache.
    """

    def __init__(self, run: Callable[[mx.array, mx.array], list[mx.array]]) -> None:
        outputs = trace(run, (1, EARLIER), (1, TOKENS))
        # Anything that depends only on the earlier tokens is already evaluated at this point.
        nodes = evaluation_order(
            outputs, lambda node: bool(node.operation) and node.arguments != {0}
        )
        allocator = _Allocator(nodes, outputs)
        self._buffers = allocator.buffers
        self._duration = allocator.clock

    def peak(self, tokens: int, keys: int, on_metal: bool) -> int:
        """Return the peak bytes, for the given numbers of new tokens and attended keys."""
        changes = np.zeros(self._duration + _TASKS_AHEAD + 1)
        for buffer in self._buffers:
            if not (on_metal and buffer.is_cpu_only):
                size = buffer.nbytes(tokens, keys)
                changes[buffer.made] += size
                changes[buffer.last_read + _TASKS_AHEAD] -= size
        return int(_MARGIN * changes.cumsum().max())
