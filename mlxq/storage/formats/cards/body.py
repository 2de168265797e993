"""The body of a model card: mlxq's sections between markers, and the user's paragraphs.

    <!-- mlxq:begin memory 6:3fa2c1 -->
    ...
    <!-- mlxq:end memory -->

The opening marker has the line count and a checksum of the text that mlxq generated. They show
whether the user has edited the section, so that the edit is never overwritten.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

# In the order of a new card.
SECTIONS = ("title", "summary", "quality", "memory", "recipe", "use")
# These contain no figures, so an edited one stays true for another checkpoint.
_WITHOUT_FIGURES = ("title", "use")
# The search for an inserted passage is quadratic in the length of a section.
_LONGEST_SEARCHED = 50_000
_BEGIN = re.compile(rf"<!-- mlxq:begin ({'|'.join(SECTIONS)}) (\d{{1,4}}):([0-9a-f]{{6}}) -->\s*")


def checksum(text: str) -> str:
    """Hash only the words, because editors reformat spaces, quotes and tables on their own."""
    return hashlib.sha256(re.sub(r"\W", "", text).encode(errors="replace")).hexdigest()[:6]


@dataclass(frozen=True)
class Section:
    """A part of the card that mlxq rewrites.

    Attributes:
        generated_lines, generated_checksum: Of the text that mlxq wrote, without blank lines.
    """

    name: str
    text: str
    generated_lines: int
    generated_checksum: str

    @classmethod
    def generated(cls, name: str, text: str) -> "Section":
        lines = sum(bool(line.strip()) for line in text.split("\n"))
        return cls(name, text.strip(), lines, checksum(text))

    @property
    def is_edited(self) -> bool:
        """Whether the user has changed its text. An empty section is simply filled again."""
        return bool(self.text) and checksum(self.text) != self.generated_checksum

    @property
    def has_figures(self) -> bool:
        return self.name not in _WITHOUT_FIGURES

    def transformed(self, change: Callable[[str], str]) -> "Section":
        """Change the text, without affecting whether the section counts as edited."""
        text = change(self.text)
        return replace(self, text=text) if self.is_edited else Section.generated(self.name, text)

    def __str__(self) -> str:
        begin = f"<!-- mlxq:begin {self.name} {self.generated_lines}:{self.generated_checksum} -->"
        return "\n\n".join(filter(None, [begin, self.text, _end_marker(self.name)])) + "\n"


# A paragraph of the user's includes the blank lines before it, so that it is written back as typed.
Block = Section | str


def _end_marker(name: str) -> str:
    return f"<!-- mlxq:end {name} -->"


def split_lines(text: str) -> list[str]:
    """Split text into lines that are not blank, each with the blank lines before it."""
    lines = []
    blanks = ""
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        if line.strip():
            lines.append(blanks + line)
        blanks = "" if line.strip() else blanks + line
    return [*lines[:-1], lines[-1] + blanks] if lines else []


def paragraphs(text: str) -> list[str]:
    """Split text at the blank lines outside code blocks."""
    groups: list[list[str]] = []
    in_code = False
    for line in split_lines(text):
        if not groups or (_starts_blank(line) and not in_code):
            groups.append([])
        groups[-1].append(line)
        in_code ^= line.lstrip().startswith(("```", "~~~"))
    return list(map("".join, groups))


def _starts_blank(text: str) -> bool:
    return not text.partition("\n")[0].strip()


def _with_addition_outside(section: Section) -> list[Block]:
    """Move a passage that the user has inserted out of the section, if that is the only edit."""
    lines = split_lines(section.text)
    added = len(lines) - section.generated_lines
    is_searched = section.has_figures and len(section.text) < _LONGEST_SEARCHED
    if not (section.is_edited and is_searched and added > 0):
        return [section]
    for start in range(section.generated_lines + 1):
        rest = "".join(lines[:start] + lines[start + added :]).strip()
        if checksum(rest) == section.generated_checksum:
            addition = paragraphs("\n" + "".join(lines[start : start + added]).strip("\n") + "\n")
            restored = replace(section, text=rest)
            return [restored, *addition] if start else [*addition, restored]
    return [section]


def parse_body(text: str) -> Iterator[Block]:
    """Yield the blocks of a card. Markers that are incomplete or repeated are the user's text."""
    position = 0
    seen = set()
    for begin in _BEGIN.finditer(text):
        name = begin[1]
        if name in seen or begin.start() < position:
            continue
        seen.add(name)
        end = text.find(_end_marker(name), begin.end())
        if end < 0:
            continue
        yield from paragraphs(text[position : begin.start()].rstrip() + "\n")
        content = text[begin.end() : end].strip()
        yield from _with_addition_outside(Section(name, content, int(begin[2]), begin[3]))
        position = end + len(_end_marker(name))
        if text.startswith("\n", position):
            position += 1
    yield from paragraphs(text[position:])


def body_text(blocks: Sequence[Block]) -> str:
    parts = []
    for number, block in enumerate(blocks):
        text = str(block)
        if number and not _starts_blank(text):
            text = f"\n{text}"
        is_last = number == len(blocks) - 1
        parts.append(text if is_last or text.endswith("\n") else f"{text}\n")
    return "".join(parts)
