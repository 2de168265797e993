"""The form of a model's chats, as found by rendering its own template on marked messages."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlxq.arch.tokenizer import common_prefix_length, render_chat
from mlxq.runtime import SourceError

# They stand for contents. No template has them, and none trims or escapes them.
_FIRST, _ANSWER, _SECOND, _THOUGHT = (f"Mark{name}Mark" for name in ("One", "Two", "Three", "Four"))
# Some templates insist on nine letters and digits.
_CALL_ID = "call00001"
# A JSON object with a name and arguments, between two tags.
_SHOWN_CALL = re.compile(
    r'(?P<opening><[^<>\s]+>\s*)\{"name": .*"arguments": .*\}(?P<closing>\s*<[^<>\s]+>)'
)


class NoSuchForm(Exception):
    """The template cannot express what was asked. The message says so in a few words."""


@dataclass(frozen=True)
class ChatForm:
    """A conversation is `header`, and then for each turn: the request, `ask`, the reply, `between`.

    Attributes:
        ask: It ends where the model starts to write.
        between: It starts with what ends the model's turn.
    """

    header: str
    ask: str
    between: str


def _message(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def _rendered(stock: Any, chat: list[dict[str, Any]], prompt: bool, **settings: Any) -> str:
    if not stock.has_chat_template:
        raise NoSuchForm("the model has no chat template")
    try:
        return render_chat(stock, chat, prompt, **settings)
    except SourceError as error:
        raise NoSuchForm(str(error)) from None


def _parts(stock: Any, **settings: Any) -> list[str]:
    """Return what stands around the contents of two turns, of which the second is yet to come."""
    chat = [_message("user", _FIRST), _message("assistant", _ANSWER), _message("user", _SECOND)]
    text = _rendered(stock, chat, True, **settings)
    parts = re.split(f"{_FIRST}|{_ANSWER}|{_SECOND}", text)
    if len(parts) != len(chat) + 1:
        raise NoSuchForm("the model's chat template does not show each message once")
    return parts


def _is_thinking(stock: Any, text: str) -> bool:
    return stock.has_thinking and text.rfind(stock.think_start) > text.rfind(stock.think_end)


def plain_form(stock: Any, tools: Sequence[Mapping[str, Any]] = ()) -> ChatForm:
    """Return the form in which a model replies at once, without thinking.

    Args:
        stock: mlx-lm's tokenizer.
        tools: Functions that it may call, in the OpenAI API's form.
    """
    settings = {"tools": list(tools)} if tools else {}
    header, before_reply, between, ask = _parts(stock, enable_thinking=False, **settings)
    if tools and tools[0]["function"]["name"] not in header + between + ask:
        raise NoSuchForm("the model's chat template takes no tools")
    if _is_thinking(stock, ask):  # It cannot be told not to.
        ask += f"\n{stock.think_end}\n\n"
    elif before_reply.startswith(ask) and not tools:  # As where a reply names its channel first.
        ask = before_reply
    return ChatForm(header, ask, between)


@dataclass(frozen=True)
class ThinkingForm(ChatForm):
    """A reply is a thought, `close`, `after_close` and the answer. `ask` opens the thought."""

    close: str
    after_close: str


def thinking_form(stock: Any) -> ThinkingForm:
    """Return the form in which a model thinks before it answers."""
    header, _, between, ask = _parts(stock, enable_thinking=True)
    if not stock.has_thinking:
        raise NoSuchForm("the model has no tokens for thinking")
    if not _is_thinking(stock, ask):
        ask += f"{stock.think_start}\n"
    # A template shows the blanks around the closing mark in a past thought, or in an empty one.
    reply = _message("assistant", _ANSWER, reasoning_content=_THOUGHT, thinking=_THOUGHT)
    past = _rendered(stock, [_message("user", _FIRST), reply], False, enable_thinking=True)
    empty = _parts(stock, enable_thinking=False)[-1]
    mark = re.escape(stock.think_end)
    if blanks := re.search(rf"{_THOUGHT}(\s*){mark}(\s*){_ANSWER}", past):
        return ThinkingForm(header, ask, between, blanks[1] + stock.think_end, blanks[2])
    if stock.think_start not in header + ask + empty:
        raise NoSuchForm("the model's chat template has no thinking")
    after = re.search(rf"{mark}(\s*)$", empty)
    return ThinkingForm(header, ask, between, f"\n{stock.think_end}", after[1] if after else "\n\n")


def _until_stop(stock: Any, text: str) -> str:
    stops = [
        stock.decode([token], clean_up_tokenization_spaces=False) for token in stock.eos_token_ids
    ]
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def tool_call_text(
    stock: Any, tools: Sequence[Mapping[str, Any]], name: str, arguments: Mapping[str, Any]
) -> str:
    """Return what a model should write to call a function, up to the end of its turn."""
    settings = {"tools": list(tools), "enable_thinking": False}
    function = {"name": name, "arguments": dict(arguments)}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    request = _message("user", _FIRST)
    prompt = _rendered(stock, [request], True, **settings)
    whole = _rendered(
        stock, [request, _message("assistant", "", tool_calls=[call])], False, **settings
    )
    ask, reply = (text.rpartition(_FIRST)[2] for text in (prompt, whole))
    text = reply[common_prefix_length([ask, reply]) :]
    if name in text:
        return _until_stop(stock, text)

    # Some templates render no past call, and only show in their instructions how to write one.
    shown = _SHOWN_CALL.search(prompt)
    if not shown:
        raise NoSuchForm("the model's chat template shows no form for a call")
    return shown["opening"] + json.dumps(function) + shown["closing"]
