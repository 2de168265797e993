"""What a model is asked to write when it samples its own calibration text.

Short windows cover many subjects and languages. If the model has a chat template, half of the
tokens are in long windows instead, as conversations with thinking and tool calls where the template
supports them.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, TypeVar

import numpy as np

from mlxq.calibration.conversations import Conversations
from mlxq.calibration.sampler import Script
from mlxq.calibration.windows import WINDOW, usable
from mlxq.model.arch.chat_form import (
    ChatForm,
    NoSuchForm,
    plain_form,
    thinking_form,
    tool_result_form,
    tool_schemas,
)
from mlxq.model.arch.tokenizer import Tokenizer, common_prefix_length
from mlxq.texts import built_in

Item = TypeVar("Item")

LONG_WINDOW = 512
# With fewer long windows than this, the few subjects would cost more than the length gains.
_LEAST_LONG_WINDOWS = 4
# The order in which long windows take the kinds that the template supports.
_MIX = ("calls", "chats", "thoughts", "chats")
# A long window has a turn ready for every this many tokens.
_TOKENS_PER_TURN = 64
_TOOLS_OFFERED = 2
# One short window in this many is a chat.
_CHAT_STRIDE = 4
# A preamble that is cut keeps its first tokens, which open the system turn.
_PREAMBLE_START = 8


def _endless(items: Sequence[Item], generator: np.random.Generator) -> Iterator[Item]:
    """Yield all the items in a random order, again and again."""
    while True:
        yield from (items[number] for number in generator.permutation(len(items)))


def _with_short_preamble(chats: list[list[int]], length: int) -> list[list[int]]:
    """Cut the middle out of a system prompt that would take over half of a window."""
    preamble = common_prefix_length(chats)
    if preamble <= length // 2:
        return chats
    return [chat[:_PREAMBLE_START] + chat[preamble - length // 4 :] for chat in chats]


class Scripts:
    """Writes the scripts of one sampled set."""

    def __init__(
        self, tokenizer: Tokenizer, written: Conversations, generator: np.random.Generator
    ) -> None:
        self._tokenizer = tokenizer
        self._written = written
        self._generator = generator
        self._texts = json.loads(built_in("openings.json"))
        self._requests = _endless(self._texts["chat"], generator)
        self._follow_ups = _endless(self._texts["follow_ups"], generator)
        self._tools = _endless(self._texts["tools"], generator)

    def _question(self, request: str) -> list[int]:
        tokenizer = self._tokenizer
        chat = tokenizer.render([{"role": "user", "content": request}], prompt=True)
        return tokenizer.encode(chat, special=not tokenizer.has_chat_template)

    def _short(self, count: int) -> list[Script]:
        texts = usable([self._tokenizer.encode(text) for text in self._texts["text"]])
        requests = islice(self._requests, max(2, count // _CHAT_STRIDE))
        chats = _with_short_preamble(list(map(self._question, requests)), WINDOW)
        openings = chats[: count // _CHAT_STRIDE]
        openings += islice(_endless(texts, self._generator), count - len(openings))
        return [Script(openings[number]) for number in self._generator.permutation(count)]

    def _chat(self, form: ChatForm, turns: int) -> list[str]:
        """Return an opening and its later turns, which follow up and change the subject in turn."""
        sources = islice(cycle([self._requests, self._follow_ups]), turns)
        first, *later = (next(source) + form.ask for source in sources)
        return [form.header + first, *(form.between + turn for turn in later)]

    def _calls(self, turns: int) -> list[str]:
        """Return requests for a few tools, each followed by a result if the template shows any."""
        stock = self._tokenizer.stock
        offered: list[dict[str, Any]] = list(islice(self._tools, _TOOLS_OFFERED))
        schemas = tool_schemas(offered)
        form = plain_form(stock, schemas)
        around = None
        with suppress(NoSuchForm):
            around = tool_result_form(stock, schemas)
        uses = _endless([use for tool in offered for use in tool["uses"]], self._generator)
        texts: list[str] = []
        for request, result in islice(uses, turns):
            texts.append((form.between if texts else form.header) + request + form.ask)
            if around:
                texts.append(result.join(around))
        return texts

    def _long(self, count: int, length: int) -> list[Script]:
        stock = self._tokenizer.stock
        turns = length // _TOKENS_PER_TURN
        writers: dict[str, Callable[[], list[str]]] = {
            "calls": lambda: self._calls(turns),
            "chats": lambda: self._chat(plain_form(stock), turns),
            "thoughts": lambda: self._chat(thinking_form(stock), turns),
        }
        # The written conversations come first, since a model may never sample some special tokens.
        unused = dict(self._written.by_kind)
        scripts = []
        for kind in islice(cycle(kind for kind in _MIX if kind in self._written.by_kind), count):
            opening, *later = (self._tokenizer.encode(x, special=False) for x in writers[kind]())
            scripts.append(Script(unused.pop(kind, _cut(opening, length)), later))
        return scripts

    def by_length(self, shapes: dict[int, int]) -> dict[int, list[Script]]:
        """Return the scripts for `window_counts`."""
        return {
            length: self._short(count) if length <= WINDOW else self._long(count, length)
            for length, count in shapes.items()
        }


def _cut(opening: list[int], length: int) -> list[int]:
    """Cut the middle out of an opening that would take over three quarters of its window."""
    kept = 3 * length // 4
    if len(opening) <= kept:
        return opening
    return opening[:_PREAMBLE_START] + opening[_PREAMBLE_START - kept :]


def window_counts(tokens: int, context_length: int, has_conversations: bool) -> dict[int, int]:
    """Return how many windows of each length make up a sampled set of about this many tokens."""
    short = min(WINDOW, context_length, tokens)
    long = min(LONG_WINDOW, context_length)
    count = tokens // (2 * long)
    if not (has_conversations and long > WINDOW and count >= _LEAST_LONG_WINDOWS):
        return {short: round(tokens / short)}
    return {short: round((tokens - count * long) / short), long: count}
