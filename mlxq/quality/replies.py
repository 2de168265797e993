"""The KL on an assistant's replies, in conversations rendered with the model's own chat template.

Plain text contains none of the template's special tokens, so its KL can miss damage to them.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mlxq.model.arch.chat_form import NoSuchForm, plain_form, tool_call_text, tool_schemas
from mlxq.model.arch.tokenizer import Tokenizer
from mlxq.model.engine.head import logits_at
from mlxq.model.engine.lockstep import in_units
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import groups_within
from mlxq.quality.divergence import position_kl, positions_at_once
from mlxq.quality.metrics import BY_REPLY, Metrics
from mlxq.quality.probes.conversations import Conversation, packed
from mlxq.quality.probes.items import Item, Scored
from mlxq.runtime import Progress
from mlxq.texts import built_in


def reply_conversations(tokenizer: Tokenizer) -> dict[str, list[Conversation]]:
    """Return conversations of one turn, by kind. Omit a kind that the model does not support."""
    texts = json.loads(built_in("replies.json"))
    stock = tokenizer.stock
    tools = tool_schemas(texts["tools"])
    kinds = {}
    with suppress(NoSuchForm):
        items = [Item(request, [Scored(reply)]) for request, reply in texts["chats"]]
        kinds["chats"] = packed(tokenizer, plain_form(stock), items, turns=1)
    with suppress(NoSuchForm):
        form = plain_form(stock, tools)
        items = [
            Item(request, [Scored(tool_call_text(stock, tools, name, arguments))])
            for request, name, arguments in texts["calls"]
        ]
        kinds["tool calls"] = packed(tokenizer, form, items, turns=1)
    return kinds


def _scored_positions(conversation: Conversation) -> list[int]:
    """Return the positions that predict the reply, and the one that predicts its ending."""
    return [*conversation.positions, len(conversation.tokens) - 1]


def _kl_of_replies(
    source: LazyModel,
    checkpoints: Sequence[LazyModel],
    conversations: Sequence[Conversation],
    progress: Progress,
) -> list[list[np.ndarray]]:
    """Return the KL at each scored position, for each checkpoint and conversation."""
    tokens = sum(len(x.tokens) for x in conversations)
    progress.stage("Comparing replies", tokens * (1 + len(checkpoints)))
    results: list[list[np.ndarray]] = [[] for _ in checkpoints]
    sizes = [len(_scored_positions(x)) for x in conversations]
    for group in groups_within(conversations, sizes, positions_at_once(source)):
        sequences = [x.tokens for x in group]
        positions = [_scored_positions(x) for x in group]
        advance = in_units(progress, sum(map(len, sequences)))
        expected = logits_at(source, sequences, positions, advance)
        for checkpoint, result in zip(checkpoints, results, strict=True):
            actual = logits_at(checkpoint, sequences, positions, advance)
            result += (np.array(position_kl(*pair)) for pair in zip(expected, actual, strict=True))
            del actual
        del expected
    return results


def reply_divergences(
    tokenizer: Tokenizer, source: LazyModel, checkpoints: Sequence[LazyModel], progress: Progress
) -> list[Metrics]:
    """Return each checkpoint's mean KL per reply token, for each kind of conversation."""
    kinds = reply_conversations(tokenizer)
    if not kinds:
        return [{} for _ in checkpoints]
    labels = [kind for kind, conversations in kinds.items() for _ in conversations]
    conversations = [x for of_kind in kinds.values() for x in of_kind]

    def mean(replies: list[np.ndarray], kind: str) -> float:
        of_kind = [kl for kl, label in zip(replies, labels, strict=True) if label == kind]
        return float(np.concatenate(of_kind).mean(dtype=np.float64))

    return [
        {BY_REPLY: {kind: mean(replies, kind) for kind in kinds}}
        for replies in _kl_of_replies(source, checkpoints, conversations, progress)
    ]
