"""A model's output head, and the final states that it turns into logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import Advance, lockstep
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated


def find_head(model: LazyModel, schedule: Schedule) -> str | None:
    """Return the layer that is called last, if it is one matrix with a row for each token."""
    path = schedule.last
    if path is None or not schedule.inputs[path] or len(model.weight(path).shape) != 2:
        return None
    vocabularies = {model.weight(table).rows for table in model.embeddings}
    return path if model.weight(path).rows in vocabularies else None


def at_head(calls: Sequence[LayerCall], head: str | None) -> list[LayerCall]:
    """Return the calls that use the layer as the head.

    A tied head is also called as an embedding.
    """
    return [call for call in calls if call.path == head and call.multiplies_rows]


def final_states(
    model: LazyModel, batches: Sequence[Any], head: str, progress: Progress
) -> dict[int, mx.array]:
    """Run the model up to its head, and return the head's input for each batch index."""
    states = {}
    with lockstep(model, batches) as run:
        progress.stage("Observing inputs", len(run.schedule.order))
        for calls in run:
            arrived = at_head(calls, head)
            for call in arrived:
                states[call.lane.batch] = call.x
                run.end(call)
            if not arrived:
                run_layer(calls, model.weight(calls[0].path))
                progress.advance()
    return evaluated(states)


def logits_at(
    model: LazyModel,
    sequences: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    advance: Advance,
) -> list[mx.array]:
    """Return each sequence's logits at some positions, as [positions, vocabulary].

    The head only runs at those positions, which must be in ascending order. The full logits of a
    long prompt would take more memory than the rest of the pass.
    """
    # A lane may reach the head several times, each time with the next positions.
    seen = [0] * len(sequences)
    kept: list[list[int]] = [[] for _ in sequences]
    with lockstep(model, [mx.array([tokens]) for tokens in sequences]) as run:
        head = find_head(model, run.schedule)
        for calls in run.advancing(advance):
            for call in at_head(calls, head):
                batch = call.lane.batch
                first = seen[batch]
                seen[batch] += call.x.shape[-2]
                places = np.union1d(positions[batch], [first])  # The input must not be empty.
                places = places[(places >= first) & (places < seen[batch])]
                kept[batch] += places.tolist()
                call.args = (call.x[..., mx.array(places - first), :], *call.args[1:])
            run_layer(calls, model.weight(calls[0].path))
        outputs = run.outputs()
    return [
        logits[0][mx.array(np.searchsorted(places, wanted) if places else wanted)]
        for logits, places, wanted in zip(outputs, kept, positions, strict=True)
    ]


@dataclass(frozen=True)
class Recording:
    """What a model computed for some batches of tokens.

    Attributes:
        outputs: The model's output for each batch.
        final_states: The head's input for each batch index. It is empty if the model has no head.
    """

    batches: Sequence[mx.array]
    outputs: Sequence[Any]
    final_states: dict[int, mx.array]

    @classmethod
    def of(cls, model: LazyModel, batches: Sequence[mx.array], progress: Progress) -> "Recording":
        """Run the model, with one layer in memory at a time."""
        states: dict[int, mx.array] = {}
        progress.stage("Running the source", 1 if batches else 0)
        with lockstep(model, batches) as run:
            head = find_head(model, run.schedule)
            for calls in run.advancing(progress.advance):
                states |= {call.lane.batch: call.x for call in at_head(calls, head)}
                run_layer(calls, model.weight(calls[0].path))
            return cls(batches, evaluated(run.outputs()), evaluated(states))

    def replayed_by(self, model: LazyModel) -> LazyModel:
        """Return a model that gives the recorded outputs without being run."""

        def forward(module: Any, batch: Any) -> Any:
            for known, output in zip(self.batches, self.outputs, strict=True):
                if isinstance(batch, mx.array) and mx.array_equal(batch, known):
                    return output
            return model.forward(module, batch)

        return replace(model, forward=forward)

    def through_head_of(self, model: LazyModel) -> list[Any] | None:
        """Return another model's outputs for the recorded final states, if its head is quantized.

        No other layer is read. The model's own code still runs, since it may scale or cap logits.
        """
        with lockstep(model, self.batches) as run:
            head = find_head(model, run.schedule)
            if not (head and model.weight(head).encoding and self.final_states):
                return None
            for calls in run:
                if not at_head(calls, head):
                    for call in calls:
                        call.result = model.traced(call)
                    continue
                for call in calls:
                    call.args = (self.final_states[call.lane.batch], *call.args[1:])
                run_layer(calls, model.weight(head))
            return evaluated(run.outputs())
