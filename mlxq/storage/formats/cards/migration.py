"""Reading the cards of earlier releases, which have no section markers.

Cards of format 1 end with a signature: a comment with a hash of each generated line. The oldest
cards have no signature, and their generated lines are recognised by their wording. In both cases
the generated lines are grouped into sections, and every other line becomes the user's text.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from mlxq.storage.formats.cards.body import SECTIONS, Block, Section, paragraphs, split_lines

GENERATED_KEYS = ("library_name", "base_model", "base_model_relation")
_SUMMARY = re.compile(r"`.*`, converted for MLX with mlxq: .* bits per weight\.")
_SIZE = r"[\d.]+ \w*B"
_WORDINGS = (
    _SUMMARY.pattern,
    r"# `.*`|## (Recipe|Memory|Quality|Speculative decoding|Use)|### All sizes",
    r"<!-- (mlxq writes what follows|up to here) -->",
    r"- [a-z_]+: `.*`|- schemes \(bits/group\): .*",
    rf"The weights take {_SIZE}: .* comes on top\.",
    r"This is a prediction for text, .* by default\.",
    r"- (KL divergence from the source|Same most likely token|Mean cosine with the source's).*",
    r"- .*, with its standard error: .* of built-in data\.|- By domain: .*\d",
    r"- Smoke check against the source, .*(passed|damaged\*\*|evaluate`'s\.)",
    r"- From a short check on .* built-in text|- Not compared with the source end to end",
    r"- \*\*The (check found|evaluation gave|source itself, as read,) .*\*\*",
    r"- Quantized, and not measured, .*`|- Distillation took the .*\d",
    r"- Mean SQNR of the weights: .* rows|- Loaded strictly by stock \S+ after the conversion",
    r"These figures are the smoke check's, .* properly\.|!\[Loss against size\]\(.*\)",
    r"`mlxq_report.json` has the figures for each layer\.",
    r"(Its draft head, for|The checkpoint holds its draft head: give) mlx-vlm.*(name|time)\.",
)
_LINE = re.compile("|".join(_WORDINGS))
_TABLE_HEADINGS = ("| context in tokens | memory |", "| model | size | bits per weight |")
_SIGNATURE = re.compile(r"<!-- mlxq wrote these parts \(1\): ([0-9a-f ]*)/([0-9a-f ]*) -->\n?")
_QUALITY_MARKERS = ("<!-- mlxq writes what follows -->", "<!-- up to here -->")
_SECTION_STARTS = {
    "## Quality": "quality",
    _QUALITY_MARKERS[0]: "quality",
    "## Memory": "memory",
    "## Recipe": "recipe",
    "## Speculative decoding": "recipe",
    "## Use": "use",
}


def fingerprint(text: str) -> str:
    """Hash a line or a metadata entry without its spaces and quotes, which editors change."""
    return hashlib.sha256(re.sub(r"[\s'\"]", "", text).encode(errors="replace")).hexdigest()[:6]


@dataclass(frozen=True)
class Migrated:
    """An earlier card's body, and the fingerprints of its generated metadata entries."""

    blocks: list[Block]
    generated_entries: tuple[str, ...]
    is_unsigned: bool


def _signed_lines(lines: Sequence[str], signed: Sequence[str]) -> set[int]:
    """Return the numbers of the lines that the signature lists, including any that were moved."""
    hashes = list(map(fingerprint, lines))
    matches = SequenceMatcher(None, hashes, signed, autojunk=False).get_matching_blocks()
    numbers = {here + n for here, _, size in matches for n in range(size)}
    matched = {there + n for _, there, size in matches for n in range(size)}
    moved = {line for n, line in enumerate(signed) if n not in matched}
    for number, line in enumerate(hashes):
        if number not in numbers and line in moved:
            moved.remove(line)
            numbers.add(number)
    return numbers


def _unsigned_lines(lines: Sequence[str]) -> set[int]:
    """Return the numbers of the generated lines. There are none if mlxq did not write the card."""
    if not any(map(_SUMMARY.fullmatch, lines)):
        return set()
    numbers = set()
    in_table = False
    in_usage = False
    for number, line in enumerate(lines):
        in_table = line.startswith(_TABLE_HEADINGS) or (in_table and line.startswith("|"))
        in_usage = in_usage or (line == "```python" and lines[number - 1] == "## Use")
        if in_table or in_usage or _LINE.fullmatch(line):
            numbers.add(number)
        in_usage = in_usage and line != "```"
    return numbers


def _blocks(lines: Sequence[str], generated: set[int]) -> list[Block]:
    """Group the generated lines into sections, each followed by the user's lines from that part."""
    parts: dict[str, list[int]] = {name: [] for name in ("", *SECTIONS)}
    name = ""
    for number, line in enumerate(map(str.strip, lines)):
        if number in generated:
            if name in ("", "title"):
                name = "title" if line.startswith("# ") else "summary"
            name = _SECTION_STARTS.get(line, name)
        if line not in _QUALITY_MARKERS:
            parts[name].append(number)

    blocks: list[Block] = []
    for name, numbers in parts.items():
        own = [n for n in numbers if n in generated]
        users = [n for n in numbers if n not in generated]
        if name:
            section = Section.generated(name, "".join(lines[n] for n in own))
            if own and not section.has_figures:  # Keep the user's edits to a snippet in place.
                text = "".join(lines[n] for n in numbers if n <= own[-1])
                section = replace(section, text=text.strip())
                users = [n for n in users if n > own[-1]]
            blocks.append(section)
        blocks += paragraphs("".join(lines[n] for n in users).lstrip("\n"))
    return blocks


def migrate(body: str, entries: Mapping[str, str]) -> Migrated | None:
    """Return the card in the current form, or None if no earlier release wrote it."""
    signature = _SIGNATURE.search(body)
    lines = split_lines(_SIGNATURE.sub("", body))
    if signature:
        generated = _signed_lines(lines, signature[2].split())
        return Migrated(_blocks(lines, generated), tuple(signature[1].split()), is_unsigned=False)
    if generated := _unsigned_lines([line.strip() for line in lines]):
        own = tuple(fingerprint(entries[key]) for key in GENERATED_KEYS if key in entries)
        return Migrated(_blocks(lines, generated), own, is_unsigned=True)
    return None
