"""One block's loss: how far its output is from the float model's, weighted by the Fisher matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlxq.methods.learned.training import Objective, Weights
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.in_place import snapshot
from mlxq.model.engine.layer_forward import on_streams
from mlxq.model.engine.tape import float_arrays
from mlxq.runtime.linalg import upper_cholesky
from mlxq.tensor.observers.hessian import CORRECTION, EMPHASIS
from mlxq.tensor.observers.moments import median

# Above this many times the median token's loss, a token's loss grows only logarithmically. A few
# tokens have huge activations or reach a different expert, and would otherwise dominate.
_LOUDEST = 8.0


class Example(NamedTuple):
    """The quantized model's call of a block, and the float model's output for the same batch."""

    call: LayerCall
    target: mx.array


def main_output(result: Any) -> mx.array:
    """Return a block's residual stream. Some blocks return their keys and values after it."""
    return float_arrays(result)[0]


class Block:
    """A copy of a block that runs with any weights, outside the model's lockstep run.

    Args:
        module: The copy.
        layers: The copy's layers, by their paths in the model.
    """

    def __init__(self, module: nn.Module, layers: dict[str, nn.Module]) -> None:
        self._module = module
        self._layers = layers

    def run(self, weights: Weights, call: LayerCall) -> Any:
        placeholders = {path: self._layers[path]["weight"] for path in weights}
        try:
            for path, weight in weights.items():
                self._layers[path]["weight"] = weight
            return self._module(*snapshot(call.args), **snapshot(call.kwargs))
        finally:
            for path, placeholder in placeholders.items():
                self._layers[path]["weight"] = placeholder


def with_nearer_targets(
    block: Block, floats: Weights, examples: Sequence[Example]
) -> list[Example]:
    """Move each target towards the float block's output for the quantized model's own input.

    A block cannot correct most of the earlier error, so that acts as noise which its many codes
    would overfit. The error of a special token's embedding is not noise, and its target stays.
    """
    targets = {example.call: example.target for example in examples}

    def nearer(call: LayerCall) -> mx.array:
        own = main_output(block.run(floats, call))
        if call.special is None:
            return own + CORRECTION * (targets[call] - own)
        shares = mx.where(call.special, 1.0, CORRECTION).reshape(*own.shape[:-1], 1)
        return own + shares * (targets[call] - own)

    return list(map(Example, targets, on_streams(list(targets), nearer)))


def block_objective(
    block: Block,
    fixed: Weights,
    fisher: mx.array | None,
    training: Sequence[Example],
    held_out: Sequence[Example],
) -> Objective[Example]:
    """Return the objective of a block's learned weights.

    Args:
        fixed: The weights of the block's other layers.
        fisher: [width, width]. Without it, all directions have equal weight.
    """

    root = None if fisher is None else upper_cholesky(fisher)

    def errors(output: Any, example: Example) -> tuple[mx.array, mx.array, mx.array]:
        """Return each token's error e, e F, and e F eᵀ."""
        error = (main_output(output) - example.target).reshape(-1, example.target.shape[-1])
        if example.call.special is not None:
            error = error * mx.where(example.call.special, EMPHASIS, 1.0)
        weighted = mx.stop_gradient(error if fisher is None else error @ fisher)
        return error, weighted, mx.stop_gradient((error * weighted).sum(-1))

    def cap(losses: mx.array) -> mx.array:
        return mx.maximum(_LOUDEST * median(losses), 1e-30)

    def shares(losses: mx.array) -> mx.array:
        """Return each token's weight in the loss, [tokens, 1]."""
        return mx.minimum(cap(losses) / losses, 1)[:, None]

    def loss(weights: Weights, example: Example) -> mx.array:
        error, weighted, losses = errors(block.run({**fixed, **weights}, example.call), example)
        return (error * (weighted * shares(losses))).sum()

    def probe(weights: Weights, example: Example, key: mx.array) -> mx.array:
        error, _, losses = errors(block.run({**fixed, **weights}, example.call), example)
        noise = mx.random.normal(error.shape, key=key) * mx.sqrt(shares(losses))
        return (error * (noise if root is None else noise @ root.T)).sum()

    def score(weights: Weights, example: Example) -> mx.array:
        _, _, losses = errors(block.run({**fixed, **weights}, example.call), example)
        # Use the cap of GPTQ's result, so that the scores before and after are comparable.
        most = cap(errors(example.call.result, example)[2])
        return (mx.minimum(losses, most) + most * mx.log(mx.maximum(losses / most, 1))).sum()

    return Objective(loss, probe, score, training, held_out)
