"""Encoding probe items as conversations in a model's own chat format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from random import Random

from mlxq.model.arch.chat_form import (
    ChatForm,
    NoSuchForm,
    plain_form,
    thinking_form,
    tool_call_text,
)
from mlxq.model.arch.tokenizer import Tokenizer
from mlxq.quality.probes import items as probe_items
from mlxq.quality.probes.items import Item, Scored

_MOST_TURNS = 10
# A template has at most this many tokens between a reply and its stop token.
_MOST_BEFORE_STOP = 4
_RETRIEVAL_TOKENS = 2048
# Each first turn repeats the whole system prompt, so there are fewer of them than of other items.
_FIRST_CALLS = 10


@dataclass(frozen=True)
class Conversation:
    """The tokens of a conversation, and the positions of those that decide each item.

    Attributes:
        spans: For each item, the runs of tokens that the model must get right.
        stops: If the correct token is one of these, any of them is accepted.
    """

    tokens: list[int]
    spans: list[list[range]]
    stops: frozenset[int]

    @property
    def positions(self) -> list[int]:
        """The positions whose logits predict the tokens in `spans`, in ascending order."""
        return sorted({place - 1 for spans in self.spans for span in spans for place in span})


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip_longest(first, second))
    return next((place for place, (a, b) in pairs if a != b), len(first))


def _conversation(tokenizer: Tokenizer, form: ChatForm, items: Sequence[Item]) -> Conversation:
    text = form.header
    scored: list[list[tuple[int, int]]] = []
    ends = []
    for item in items:
        text += item.request + form.ask
        scored.append([])
        for part in item.reply:
            if isinstance(part, Scored):
                scored[-1].append((len(text), len(text) + len(part)))
            text += part
        ends.append(len(text))
        text += form.between
    tokens = tokenizer.encode(text, special=False)
    stops = tokenizer.stops

    def tokens_of(start: int, stop: int) -> range:
        """Return the tokens that hold any of these characters."""
        before, up_to = (tokenizer.encode(text[:end], special=False) for end in (start, stop))
        last = _shared(up_to, tokens)
        return range(_shared(before, tokens), last + (last < len(up_to)))

    def stopping(end: int) -> range:
        first = tokens_of(end, end).start
        following = tokens[first : first + _MOST_BEFORE_STOP + 1]
        if stops.isdisjoint(following):
            raise NoSuchForm("the model's chat template ends a turn with none of its stop tokens")
        return range(first, first + 1 + min(map(following.index, stops.intersection(following))))

    spans = []
    for item, characters, end in zip(items, scored, ends, strict=True):
        spans.append([tokens_of(*span) for span in characters])
        if item.must_stop:
            spans[-1].append(stopping(end))
    return Conversation(tokens[: spans[-1][-1].stop], spans, stops)


def _has_stop(tokenizer: Tokenizer, ending: str) -> bool:
    tokens = tokenizer.encode(ending, special=False)[: _MOST_BEFORE_STOP + 1]
    return not tokenizer.stops.isdisjoint(tokens)


def packed(
    tokenizer: Tokenizer, form: ChatForm, items: list[Item], turns: int = _MOST_TURNS
) -> list[Conversation]:
    """Return conversations of `turns` items each, or of fewer if the model's context is short."""
    conversations = []
    ends_only_last_turn = _has_stop(tokenizer, form.end) and not _has_stop(tokenizer, form.between)
    if ends_only_last_turn and any(item.must_stop for item in items):
        form, turns = replace(form, between=form.end), 1
    while items:
        conversation = _conversation(tokenizer, form, items[:turns])
        if len(conversation.tokens) <= tokenizer.context_length:
            conversations.append(conversation)
            items = items[turns:]
        elif turns > 1:
            turns //= 2
        else:
            raise NoSuchForm("the model's context is too short for it")
    return conversations


def _stop(tokenizer: Tokenizer, length: int | None) -> list[Conversation]:
    return packed(tokenizer, plain_form(tokenizer.stock), probe_items.stop_items())


def _copy(tokenizer: Tokenizer, length: int | None) -> list[Conversation]:
    return packed(tokenizer, plain_form(tokenizer.stock), probe_items.copy_items())


def _call_items(tokenizer: Tokenizer) -> tuple[ChatForm, list[Item]]:
    tools = probe_items.tools()
    form = plain_form(tokenizer.stock, tools)
    return form, probe_items.tool_call_items(partial(tool_call_text, tokenizer.stock, tools))


def _tool_call(tokenizer: Tokenizer, length: int | None) -> list[Conversation]:
    return packed(tokenizer, *_call_items(tokenizer))


def first_calls(tokenizer: Tokenizer, count: int) -> list[Conversation]:
    """Return tool calls that each open a conversation, with no earlier call to imitate."""
    form, items = _call_items(tokenizer)
    return packed(tokenizer, form, items[:count], turns=1)


def _first_call(tokenizer: Tokenizer, length: int | None) -> list[Conversation]:
    return first_calls(tokenizer, _FIRST_CALLS)


def _reasoning(tokenizer: Tokenizer, length: int | None) -> list[Conversation]:
    form = thinking_form(tokenizer.stock)
    return packed(tokenizer, form, probe_items.reasoning_items(form.close, form.after_close))


def _bare_length(tokenizer: Tokenizer, form: ChatForm, pairs: Sequence[tuple[str, Item]]) -> int:
    """Estimate the number of tokens in some facts, their questions and their answers."""
    turns = (fact + item.request + form.ask + fact + form.between for fact, item in pairs)
    return len(tokenizer.encode(form.header + " ".join(turns), special=False))


def _long_text(
    tokenizer: Tokenizer, form: ChatForm, pairs: Sequence[tuple[str, Item]], length: int, seed: int
) -> Conversation:
    """Spread facts evenly over a text of `length` tokens, and ask for them in a different order."""
    random = Random(seed)
    facts = [fact for fact, _ in pairs]
    first, *others = random.sample([item for _, item in pairs], len(pairs))

    def with_filler(filler: list[str]) -> Conversation:
        sentences = list(filler)
        for number, fact in reversed(list(enumerate(facts))):
            sentences.insert(round(len(filler) * (number + random.random()) / len(facts)), fact)
        request = f"Read this logbook.\n\n{' '.join(sentences)}\n\n{first.request}"
        return _conversation(tokenizer, form, [replace(first, request=request), *others])

    room = length - len(with_filler([]).tokens)
    if room < 0:
        raise NoSuchForm(f"{length} tokens are too few for it")
    filler: list[str] = []
    while True:
        sentence = probe_items.filler_sentence(random)
        room -= len(tokenizer.encode(f" {sentence}", special=False))
        if room < 1:
            return with_filler(filler)
        filler.append(sentence)


def _retrieval(tokenizer: Tokenizer, length: int | None) -> list[Conversation]:
    form = plain_form(tokenizer.stock)
    length = min(length or _RETRIEVAL_TOKENS, tokenizer.context_length)
    pairs = probe_items.retrieval_items()
    # At least half of each prompt is the long text.
    facts = len(pairs)
    while facts > 1 and 2 * _bare_length(tokenizer, form, pairs[:facts]) > length:
        facts //= 2
    return [
        _long_text(tokenizer, form, pairs[start : start + facts], length, start)
        for start in range(0, len(pairs), facts)
    ]


# Each takes the value of `--length`, and raises NoSuchForm if the model does not support the probe.
PROBES: dict[str, Callable[[Tokenizer, int | None], list[Conversation]]] = {
    "stop": _stop,
    "tool_call": _tool_call,
    "first_call": _first_call,
    "reasoning": _reasoning,
    "copy": _copy,
    "retrieval": _retrieval,
}
