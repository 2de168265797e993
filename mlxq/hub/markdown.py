"""The pieces that cards are written in."""

import re
from collections.abc import Iterable, Sequence

from mlxq.memory.macs import MACS, mac_text, smallest_mac


def literal(text: object) -> str:
    """Write a code span, in which nothing is Markdown or HTML."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Write a table. Bars are escaped, since they end a cell even within a code span."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(x.replace('|', '¦') for x in line)} |" for line in lines)


def macs_for(needed: int) -> str:
    memory = smallest_mac(needed)
    if memory is None:
        return "no single Mac"
    return "any Apple-silicon Mac" if memory == MACS[0] else f"a Mac of {mac_text(memory)} or more"
