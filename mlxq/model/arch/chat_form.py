"""Discovering a model's chat format, by rendering its template on marker messages."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlxq.model.arch.tokenizer import common_prefix_length, render_chat
from mlxq.runtime import SourceError

# Placeholders for message contents. No template contains, trims or escapes them.
_FIRST, _ANSWER, _SECOND, _THOUGHT = (f"Mark{name}Mark" for name in ("One", "Two", "Three", "Four"))
# Some templates require an id of nine letters and digits.
CALL_ID = "call00001"
_USUAL_MARKS = ("<think>", "</think>")
# A JSON object with a name and arguments, between two tags.
_SHOWN_CALL = re.compile(
    r'(?P<opening><[^<>\s]+>\s*)\{"name": .*"arguments": .*\}(?P<closing>\s*<[^<>\s]+>)'
)


class NoSuchForm(Exception):
    """The template cannot express the request. The message briefly says why."""


@dataclass(frozen=True)
class ChatForm:
    """A conversation is `header`, and then for each turn: the request, `ask`, the reply, `between`.

    Attributes:
        ask: The text that ends where the model's reply begins.
        between: It starts with what ends a turn that is in the past.
        end: What ends the last reply. In gpt-oss, only this has a stop token.
    """

    header: str
    ask: str
    between: str
    end: str

    def joined(self, turns: Sequence[str]) -> str:
        """Return a whole conversation. Each turn is a request, `ask` and a reply."""
        return self.header + self.between.join(turns) + self.end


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
    """Return the text around the contents of two turns, where the second is not yet answered."""
    chat = [_message("user", _FIRST), _message("assistant", _ANSWER), _message("user", _SECOND)]
    text = _rendered(stock, chat, True, **settings)
    parts = re.split(f"{_FIRST}|{_ANSWER}|{_SECOND}", text)
    if len(parts) != len(chat) + 1:
        raise NoSuchForm("the model's chat template does not show each message once")
    return parts


def _last_ending(stock: Any, **settings: Any) -> str:
    """Return what follows a reply that ends the chat, or nothing if the template rejects that."""
    with suppress(NoSuchForm):
        chat = [_message("user", _FIRST), _message("assistant", _ANSWER)]
        return _rendered(stock, chat, False, **settings).partition(_ANSWER)[2]
    return ""


def _thought_marks(stock: Any) -> tuple[str, str] | None:
    """Return what opens and closes a thought. Some models spell the marks in ordinary tokens."""
    if stock.has_thinking:
        return stock.think_start, stock.think_end
    return _USUAL_MARKS if _USUAL_MARKS[0] in str(stock.chat_template) else None


def _is_thinking(text: str, marks: tuple[str, str]) -> bool:
    return text.rfind(marks[0]) > text.rfind(marks[1])


def plain_form(stock: Any, tools: Sequence[Mapping[str, Any]] = ()) -> ChatForm:
    """Return the format in which a model replies directly, without thinking.

    Args:
        stock: mlx-lm's tokenizer.
        tools: The functions that the model may call, in the OpenAI API's format.
    """
    settings = {"tools": list(tools)} if tools else {}
    header, before_reply, between, ask = _parts(stock, enable_thinking=False, **settings)
    if tools and tools[0]["function"]["name"] not in header + between + ask:
        raise NoSuchForm("the model's chat template takes no tools")
    marks = _thought_marks(stock)
    if marks and _is_thinking(ask, marks):  # The model cannot be told to skip thinking.
        ask += f"\n{marks[1]}\n\n"
    # For example, the reply starts with the name of its channel.
    elif before_reply.startswith(ask) and not tools:
        ask = before_reply
    return ChatForm(header, ask, between, _last_ending(stock, enable_thinking=False, **settings))


@dataclass(frozen=True)
class ThinkingForm(ChatForm):
    """A reply is a thought, `close`, `after_close` and the answer. `ask` opens the thought."""

    close: str
    after_close: str


def thinking_form(stock: Any) -> ThinkingForm:
    """Return the form in which a model thinks before it answers."""
    header, _, between, ask = _parts(stock, enable_thinking=True)
    marks = _thought_marks(stock)
    if not marks:
        raise NoSuchForm("the model has no tokens for thinking")
    opening, closing = marks
    # The whitespace around the closing mark can be read from a past thought or an empty one.
    reply = _message("assistant", _ANSWER, reasoning_content=_THOUGHT, thinking=_THOUGHT)
    past = _rendered(stock, [_message("user", _FIRST), reply], False, enable_thinking=True)
    empty = _parts(stock, enable_thinking=False)[-1]
    mark = re.escape(closing)
    if blanks := re.search(rf"{_THOUGHT}(\s*){mark}(\s*){_ANSWER}", past):
        close, after_close = blanks[1] + closing, blanks[2]
    elif opening in header + ask + empty or closing in str(stock.chat_template):
        after = re.search(rf"{mark}(\s*)$", empty)
        close, after_close = f"\n{closing}", after[1] if after else "\n\n"
    else:  # The tokens may be left over from other models of its family.
        raise NoSuchForm("the model's chat template has no thinking")
    if not _is_thinking(ask, marks):
        ask += f"{opening}\n"
    return ThinkingForm(header, ask, between, past.partition(_ANSWER)[2], close, after_close)


def _after_prompt(stock: Any, ask: str, reply: str) -> str:
    """Return the part of a rendered reply that the model writes after the generation prompt.

    The prompt need not be a prefix of the reply: either may have an empty thought that the other
    lacks, and they may part in the middle of a special token.
    """
    start = common_prefix_length([ask, reply])
    for token in stock.get_added_vocab():
        begin = reply.find(token, max(start - len(token) + 1, 0), start + len(token) - 1)
        start = begin if 0 <= begin < start else start
    text = reply[start:]
    marks = _thought_marks(stock)
    if marks and marks[1] in text:  # `plain_form` closes any thought that the prompt opens.
        return text.partition(marks[1])[2].lstrip("\n")
    return text


def _stops_in(stock: Any, text: str) -> list[str]:
    stops = (stock.decode([x], clean_up_tokenization_spaces=False) for x in stock.eos_token_ids)
    return [stop for stop in stops if stop in text]


def _until_stop(stock: Any, text: str) -> str:
    return text[: min(map(text.index, _stops_in(stock, text)), default=len(text))]


def _call_message(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    function = {"name": name, "arguments": dict(arguments)}
    call = {"id": CALL_ID, "type": "function", "function": function}
    return _message("assistant", "", tool_calls=[call])


def tool_schemas(tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Convert functions to the OpenAI API's format, with every parameter required.

    Args:
        tools: Each has a `name`, a `description`, and `parameters` that map names to JSON types.
    """
    schemas = []
    for tool in tools:
        properties = {name: {"type": kind} for name, kind in tool["parameters"].items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {
            "name": tool["name"],
            "description": tool["description"],
            "parameters": parameters,
        }
        schemas.append({"type": "function", "function": function})
    return schemas


def tool_call_text(
    stock: Any, tools: Sequence[Mapping[str, Any]], name: str, arguments: Mapping[str, Any]
) -> str:
    """Return what a model should write to call a function, up to the end of its turn."""
    settings = {"tools": list(tools), "enable_thinking": False}
    request = _message("user", _FIRST)
    prompt = _rendered(stock, [request], True, **settings)
    whole = _rendered(stock, [request, _call_message(name, arguments)], False, **settings)
    ask, reply = (text.rpartition(_FIRST)[2] for text in (prompt, whole))
    text = _after_prompt(stock, ask, reply)
    if name in text:
        return _until_stop(stock, text)

    # Some templates never render a past call, and only show the format in their instructions.
    shown = _SHOWN_CALL.search(prompt)
    if not shown:
        raise NoSuchForm("the model's chat template shows no form for a call")
    return (
        shown["opening"]
        + json.dumps({"name": name, "arguments": dict(arguments)})
        + shown["closing"]
    )


def tool_result_form(stock: Any, tools: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
    """Return the text from the end of a call to its result, and from there to the next reply."""
    name = tools[0]["function"]["name"]
    result = _message("tool", _SECOND, name=name, tool_call_id=CALL_ID)
    chat = [_message("user", _FIRST), _call_message(name, {}), result]
    text = _rendered(stock, chat, True, tools=list(tools), enable_thinking=False)
    before, found, after = text.rpartition(_FIRST)[2].partition(_SECOND)
    stops = _stops_in(stock, before)
    if not (found and stops):
        raise NoSuchForm("the model's chat template shows no form for a tool's result")
    return before[max(map(before.rindex, stops)) :], after
