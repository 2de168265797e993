"""Finding which items a model gets right, in one forward pass with one layer in memory."""

from collections.abc import Iterator, Sequence

from mlxq.model.engine.head import logits_at
from mlxq.model.engine.lockstep import in_units
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import groups_within
from mlxq.quality.probes.conversations import Conversation
from mlxq.runtime import Progress

_TOKENS_AT_ONCE = 8192


def _first_choices(
    model: LazyModel, conversations: Sequence[Conversation], progress: Progress
) -> list[dict[int, int]]:
    """For each conversation, return the model's first choice for each deciding token."""
    positions = [x.positions for x in conversations]
    sequences = [x.tokens for x in conversations]
    logits = logits_at(model, sequences, positions, in_units(progress, sum(map(len, sequences))))
    return [
        {place + 1: token for place, token in zip(places, rows.argmax(-1).tolist(), strict=True)}
        for places, rows in zip(positions, logits, strict=True)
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
        verdicts += map(list, map(_verdicts, group, _first_choices(model, group, progress)))
    return verdicts
