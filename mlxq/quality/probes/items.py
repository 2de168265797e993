"""Each probe's requests, and their right replies."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from string import ascii_uppercase, digits
from typing import Any

from mlxq.model.arch.chat_form import CALL_ID, tool_schemas
from mlxq.texts import built_in

COUNT = 20


class Scored(str):
    """A part of a reply that the model must get right. The other parts are given to it."""


@dataclass(frozen=True)
class Item:
    """One turn of a conversation.

    Attributes:
        reply: The parts of the reply, in order.
        must_stop: The model must end its turn after the reply.
    """

    request: str
    reply: Sequence[str]
    must_stop: bool = False


@cache
def _lists() -> dict[str, Any]:
    return json.loads(built_in("probes.json"))


def stop_items() -> list[Item]:
    return [
        Item(f"{question} Answer in one short sentence.", [answer], must_stop=True)
        for question, answer in _lists()["questions"]
    ]


def _to_copy(number: int, random: Random) -> tuple[str, str]:
    first, second, third = random.sample(_lists()["things"], 3)
    code = "".join(random.choices(ascii_uppercase + digits, k=6))
    kinds = [
        ("identifier", f"{first}_{code}"),
        ("number", str(random.randrange(10**8, 10**9))),
        ("line", f"{first} = {second}[{random.randrange(100)}].{third}(x, -{random.randrange(9)})"),
    ]
    return kinds[number % len(kinds)]


def copy_items() -> list[Item]:
    random = Random(0)
    texts = (_to_copy(number, random) for number in range(COUNT))
    return [
        Item(f"Repeat this {kind} exactly: {text}", [f"The {kind} is:", Scored(f" {text}")])
        for kind, text in texts
    ]


def tools() -> list[dict[str, Any]]:
    """Return the functions that `tool_call` offers, in the OpenAI API's form."""
    return tool_schemas(_lists()["tools"])


def tool_call_items(call_text: Callable[[str, Mapping[str, Any]], str]) -> list[Item]:
    """Return the items. `call_text` writes a function and its arguments in the model's form."""
    random = Random(0)
    lists = _lists()
    items = []
    for _ in range(COUNT):
        tool = random.choice(lists["tools"])
        values = {
            "city": random.choice(lists["cities"]),
            "days": random.randrange(2, 10),
            "item": random.choice(lists["things"]),
            "quantity": random.randrange(11, 500),
            "person": random.choice(lists["people"]),
        }
        arguments = {name: values[name] for name in tool["parameters"]}
        text = call_text(tool["name"], arguments)
        # The model makes up the call's id, which may also follow the last argument.
        last = str([*arguments.values()][-1])
        end = text.index(last, text.index([*arguments][-1])) + len(last)
        before, call_id, after = text[:end].partition(CALL_ID)
        reply = [Scored(before), *([call_id, Scored(after)] if call_id else []), text[end:]]
        items.append(Item(tool["request"].format(**arguments), reply))
    return items


def reasoning_items(close: str, after_close: str) -> list[Item]:
    """Return sums with their working already given. `close` and `after_close` end a thought."""
    random = Random(0)
    lists = _lists()
    items = []
    for person, thing in zip(lists["people"], lists["things"], strict=True):
        boxes, each, lost = (
            random.randrange(3, 10),
            random.randrange(12, 40),
            random.randrange(2, 10),
        )
        packed = boxes * each
        left = packed - lost
        request = (
            f"{person} buys {boxes} packs of {each} {thing}s and loses {lost}. How many remain?"
        )
        thought = f"{boxes} x {each} = {packed}, and {packed} - {lost} = {left}. That is all."
        answer = [f"{after_close}The number that remain is", Scored(f" {left}"), "."]
        items.append(Item(request, [thought, Scored(close), *answer]))
    return items


def filler_sentence(random: Random) -> str:
    lists = _lists()
    worker, deed, thing, place = (
        random.choice(lists[name]) for name in ("workers", "deeds", "things", "places")
    )
    return f"The {worker} {deed} a spare {thing} {place}."


def retrieval_items() -> list[tuple[str, Item]]:
    """Return facts, each with the question that asks for it."""
    random = Random(0)
    pairs = []
    for person in _lists()["people"]:
        number = random.randrange(1000, 10_000)
        opening = f"{person}'s locker code is"
        item = Item(f"What is {person}'s locker code?", [opening, Scored(f" {number}"), "."])
        pairs.append((f"{opening} {number}.", item))
    return pairs
