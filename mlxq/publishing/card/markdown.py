"""Markdown helpers for cards."""

import re
from collections.abc import Iterable, Sequence

from mlxq.runtime import one_line


def literal(text: object) -> str:
    """Write a code span, so that the text is not interpreted as Markdown or HTML."""
    line = one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def plain(text: str) -> str:
    """Write ordinary words as they are, and any text that could be markup as a code span."""
    return text if re.fullmatch(r"[A-Za-z0-9 ,']*", text) else literal(text)


def code_block(language: str, code: str) -> str:
    """Write a fenced block whose fence cannot be closed by the code inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Write a table. Bars are replaced, because they end a cell even inside a code span."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(x.replace('|', '¦') for x in line)} |" for line in lines)
