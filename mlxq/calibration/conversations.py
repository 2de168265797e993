"""Built-in conversations in a model's own chat format, which show its special tokens in context."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlxq.model.arch.chat_form import (
    NoSuchForm,
    plain_form,
    thinking_form,
    tool_call_text,
    tool_result_form,
    tool_schemas,
)
from mlxq.model.arch.tokenizer import Tokenizer
from mlxq.texts import built_in

# Bounds the work for a template with a very long system prompt, or a tokenizer with short tokens.
_MOST_TOKENS = 1024


@dataclass(frozen=True)
class Conversations:
    """The tokens of the conversations that a template supports.

    Attributes:
        by_kind: One conversation each of `chats`, `thoughts` and `calls`, at most.
        special: The ids of the tokenizer's added tokens, whether the conversations use them or not.
    """

    by_kind: dict[str, list[int]]
    special: frozenset[int]


def _chats(stock: Any, texts: dict[str, Any]) -> str:
    form = plain_form(stock)
    return form.joined([request + form.ask + reply for request, reply in texts["chats"]])


def _thoughts(stock: Any, texts: dict[str, Any]) -> str:
    form = thinking_form(stock)
    return form.joined(
        [
            request + form.ask + thought + form.close + form.after_close + answer
            for request, thought, answer in texts["thoughts"]
        ]
    )


def _calls(stock: Any, texts: dict[str, Any]) -> str:
    tools = tool_schemas(texts["tools"])
    form = plain_form(stock, tools)
    result_form = None
    with suppress(NoSuchForm):
        result_form = tool_result_form(stock, tools)
    turns = []
    for request, name, arguments, result, answer in texts["calls"]:
        turn = request + form.ask + tool_call_text(stock, tools, name, arguments)
        if result_form:
            before, after = result_form
            turn += before + result + after + answer
        turns.append(turn)
    return form.joined(turns)


_KINDS: dict[str, Callable[[Any, dict[str, Any]], str]] = {
    "chats": _chats,
    "thoughts": _thoughts,
    "calls": _calls,
}


def built_in_conversations(tokenizer: Tokenizer) -> Conversations:
    texts = json.loads(built_in("conversations.json"))
    length = min(_MOST_TOKENS, tokenizer.context_length)
    by_kind = {}
    for kind, render in _KINDS.items():
        with suppress(NoSuchForm):
            by_kind[kind] = tokenizer.encode(render(tokenizer.stock, texts), special=False)[:length]
    return Conversations(by_kind, frozenset(tokenizer.stock.get_added_vocab().values()))
