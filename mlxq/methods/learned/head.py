"""Learning the output head against the KL divergence of its predictions.

Only the rows of the most likely tokens are learned. They cause nearly all of the head's loss, and
the calibration data says little about the other rows. The others are treated as one combined token
with the float model's logit.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from mlxq.methods.learned.training import (
    Learned,
    NotLearned,
    Objective,
    Weights,
    check_batches,
    learn,
)
from mlxq.methods.learned.weight import LearnedWeight
from mlxq.model.engine.head import at_head
from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.quality.divergence import exp, mean_kl
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name
from mlxq.tensor.observers.hessian import CORRECTION
from mlxq.tensor.quantized import QuantizedTensor, join_rows, with_parts

_LEARNED_ROWS = 4096
# The smallest probability of the other rows that float32 can resolve.
_LEAST_REST = 1e-5


class FinalStates(NamedTuple):
    """The head's input for one batch, in the float model and in the quantized one."""

    batch: Any
    exact: mx.array
    rounded: mx.array


class _Example(NamedTuple):
    """`log_total` is the log-sum-exp of all the float model's logits, [..., 1]."""

    states: FinalStates
    log_total: mx.array


class _Head:
    """The part of the model from the head onwards, which may scale or cap the logits."""

    def __init__(self, model: LazyModel, path: str) -> None:
        self._model = model
        self._path = path

    def _output(self, batch: Any, head: Callable[[LayerCall], mx.array]) -> Any:
        def stand_in(call: LayerCall) -> Any:
            return head(call) if at_head([call], self._path) else self._model.traced(call)

        with hooked(self._model.layers, stand_in):
            return self._model.forward(self._model.module, batch)

    def float_logits(self, states: FinalStates) -> mx.array:
        """Return the float model's logits of every token."""
        weight = self._model.weight(self._path)

        def head(call: LayerCall) -> mx.array:
            call = replace(call, args=(states.exact, *call.args[1:]))
            run_layer([call], weight)
            return call.result

        logits = self._output(states.batch, head)
        if getattr(logits, "shape", ())[-1:] != (weight.rows,):
            raise NotLearned("the model's output is not its logits")
        return logits

    def some_logits(self, batch: Any, x: mx.array, rows: mx.array, ids: mx.array) -> mx.array:
        """Return the logits of the tokens `ids`, whose weights are `rows`."""

        def head(call: LayerCall) -> mx.array:
            bias = {"bias": call.layer["bias"][ids]} if "bias" in call.layer else {}
            return call.run(x, weight=rows, **bias)

        return self._output(batch, head)


def _totals(head: _Head, states: FinalStates) -> tuple[mx.array, mx.array]:
    """Return a batch's `log_total`, and the sum of its predictions, [vocabulary]."""
    logits = head.float_logits(states)
    largest = logits.max(-1, keepdims=True)
    powers = exp(logits - largest)
    totals = powers.sum(-1, keepdims=True)
    summed = (1 / totals).flatten() @ powers.reshape(-1, powers.shape[-1])
    return evaluated((largest + mx.log(totals), summed))


def _rows_of(weight: LazyTensor, ids: mx.array) -> mx.array:
    """Read the rows `ids`, which are in ascending order."""
    read = weight.open()
    wanted = ids.tolist()
    parts = []
    for start, stop in weight.spans():
        if within := [row - start for row in wanted if start <= row < stop]:
            parts.append(evaluated(read(start, stop)[mx.array(within)].astype(mx.float32)))
    return evaluated(mx.concatenate(parts))


def _objective(
    head: _Head,
    path: str,
    weight: LazyTensor,
    ids: mx.array,
    training: Sequence[_Example],
    held_out: Sequence[_Example],
) -> Objective[_Example]:
    float_rows = _rows_of(weight, ids)

    def predictions(weights: Weights, example: _Example) -> tuple[mx.array, ...]:
        """Return the change of each logit, p, q, and the log of q's normaliser over p's."""
        batch, exact, rounded = example.states
        expected = head.some_logits(batch, exact, float_rows, ids) - example.log_total
        actual = head.some_logits(batch, rounded, weights[path], ids) - example.log_total
        p = exp(expected)
        rest = mx.maximum(1 - p.sum(-1, keepdims=True), _LEAST_REST)
        fixed = mx.stop_gradient(actual)
        shift = mx.maximum(fixed.max(-1, keepdims=True), 0)
        powers = exp(fixed - shift)
        total = powers.sum(-1, keepdims=True) + rest * mx.exp(-shift)
        return actual - expected, p, powers / total, shift + mx.log(total)

    def loss(weights: Weights, example: _Example) -> mx.array:
        change, p, q, _ = predictions(weights, example)
        return (change * (q - p)).sum()

    def probe(weights: Weights, example: _Example, key: mx.array) -> mx.array:
        change, p, _, _ = predictions(weights, example)
        return (
            change * (mx.sqrt(p * mx.maximum(1 - p, 0)) * mx.random.normal(p.shape, key=key))
        ).sum()

    def score(weights: Weights, example: _Example) -> mx.array:
        change, p, _, log_normaliser = predictions(weights, example)
        return (log_normaliser - (p * change).sum(-1, keepdims=True)).sum()

    return Objective(loss, probe, score, training, held_out)


def check_tied_head(
    model: LazyModel,
    path: str,
    start: LazyTensor,
    learned: LazyTensor,
    held_out: Sequence[Any],
    ranks: Ranks,
) -> None:
    """For a tied head, raise NotLearned unless the learned weight improves the whole model."""
    change = 0.0
    for batch in held_out:
        expected = run_streamed(model, [batch])
        for table, sign in ((learned, 1), (start, -1)):
            with_table = replace(model, tensors=model.tensors | {parameter_name(path): table})
            change += sign * mean_kl(expected, run_streamed(with_table, [batch]))
    if not sum(ranks.gather(change)) < 0:
        raise NotLearned(
            "it is also the embedding, and it lost more there than it gained as the head"
        )


def learn_head(
    model: LazyModel,
    path: str,
    start: QuantizedTensor,
    residuals: mx.array,
    weight: LazyTensor,
    training: Sequence[FinalStates],
    held_out: Sequence[FinalStates],
    ranks: Ranks,
) -> Learned:
    """Learn a head from its `start`. See `LearnedWeight` for the next two arguments.

    Args:
        model: A copy of the float model that is not part of a lockstep run.

    Raises:
        NotLearned: The head should keep its starting codes.
    """
    check_batches(len(training), len(held_out), ranks)
    head = _Head(model, path)
    likelihood = mx.zeros(weight.rows)
    training_examples = []
    for batch, exact, rounded in training:
        states = FinalStates(batch, rounded + CORRECTION * (exact - rounded), rounded)
        log_total, summed = _totals(head, states)
        likelihood = evaluated(likelihood + summed)
        training_examples.append(_Example(states, log_total))
    held_out_examples = [_Example(states, _totals(head, states)[0]) for states in held_out]

    ids = evaluated(mx.sort(mx.argsort(-ranks.total(likelihood))[:_LEARNED_ROWS]))
    likeliest = with_parts(start, (len(ids), weight.width), lambda x: x[ids])
    objective = _objective(
        head, path, model.weight(path), ids, training_examples, held_out_examples
    )
    learned = learn({path: LearnedWeight(likeliest, residuals[ids], weight)}, objective, ranks)

    both = join_rows([start, learned.layers[path]], (weight.rows + len(ids), weight.width))
    places = mx.arange(weight.rows)
    places[ids] = weight.rows + mx.arange(len(ids))
    rows = with_parts(both, (weight.rows, weight.width), lambda x: x[places])._evaluated()
    return Learned({path: rows}, learned.loss_left)
