"""Finding which items a model gets right, in one forward pass with one layer in memory."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlxq.model.engine.head import at_head, find_head
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import lockstep
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import groups_within
from mlxq.quality.probes.conversations import Conversation
from mlxq.runtime import Progress

_TOKENS_AT_ONCE = 8192


def _first_choices(model: LazyModel, conversations: Sequence[Conversation]) -> list[dict[int, int]]:
    """For each conversation, return the model's first choice at each deciding position.

    The head only runs at those positions. The full logits of a long prompt would take more memory
    than the rest of the pass.
    """
    wanted = [
        np.array(sorted({place - 1 for spans in x.spans for span in spans for place in span}))
        for x in conversations
    ]
    batches = [mx.array([conversation.tokens]) for conversation in conversations]
    # A lane may reach the head several times, each time with the next positions.
    seen = [0] * len(batches)
    kept: list[list[int]] = [[] for _ in batches]
    with lockstep(model, batches) as run:
        head = find_head(model, run.schedule)
        for calls in run:
            for call in at_head(calls, head):
                first = seen[call.lane.batch]
                seen[call.lane.batch] += call.x.shape[-2]
                places = np.union1d(wanted[call.lane.batch], [first])
                places = places[(places >= first) & (places < seen[call.lane.batch])]
                kept[call.lane.batch] += places.tolist()
                call.args = (call.x[..., mx.array(places - first), :], *call.args[1:])
            run_layer(calls, model.weight(calls[0].path))
        choices = [logits[0].argmax(-1).tolist() for logits in run.outputs()]
    return [
        {
            place + 1: token
            for place, token in zip(places or range(len(tokens)), tokens, strict=True)
        }
        for places, tokens in zip(kept, choices, strict=True)
    ]


def _verdicts(conversation: Conversation, choices: dict[int, int]) -> Iterator[bool]:
    def is_right(place: int) -> bool:
        expected = conversation.tokens[place]
        return choices[place] == expected or {choices[place], expected} <= conversation.stops

    for spans in conversation.spans:
        yield all(is_right(place) for span in spans for place in span)


def right_items(
    model: LazyModel, conversations: Sequence[Conversation], progress: Progress
) -> list[list[bool]]:
    """Return whether greedy decoding would get each item of each conversation right."""
    verdicts: list[list[bool]] = []
    sizes = [len(conversation.tokens) for conversation in conversations]
    for group in filter(None, groups_within(conversations, sizes, _TOKENS_AT_ONCE)):
        verdicts += map(list, map(_verdicts, group, _first_choices(model, group)))
        progress.advance(sum(len(conversation.tokens) for conversation in group))
    return verdicts
