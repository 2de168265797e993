"""A model card, with each line and each entry of its metadata known as mlxq's or a person's.

A card that mlxq writes ends with a signature: a comment with a fingerprint of each entry and line.
Whatever the signature does not list was written by a person.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

import yaml

from mlxq.runtime import SourceError, one_line, size_text
from mlxq.storage.formats.cards.unsigned import GENERATED_KEYS, generated_lines
from mlxq.storage.formats.text import read_text

CARD = "README.md"
MAX_METADATA = 1_000_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_SIGNATURE = re.compile(r"<!-- mlxq wrote these parts \(1\): ([0-9a-f ]*)/([0-9a-f ]*) -->")
# The fingerprint of every signature, so that one takes the place of another.
_SIGNATURE_PRINT = "signature"


def _fingerprint(text: str) -> str:
    """Hash a text without its spaces and quotation marks, which editors change unasked."""
    return hashlib.sha256(re.sub(r"[\s'\"]", "", text).encode(errors="replace")).hexdigest()[:6]


@dataclass(frozen=True)
class Line:
    """A line of the body, with the blank lines that come before it."""

    blanks: str
    text: str
    is_generated: bool = False

    @property
    def fingerprint(self) -> str:
        is_signature = _SIGNATURE.fullmatch(self.text.strip())
        return _SIGNATURE_PRINT if is_signature else _fingerprint(self.text)


@dataclass(frozen=True)
class Fingerprints:
    """What a card held at some time."""

    entries: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()

    def has_entry(self, entry: str) -> bool:
        return _fingerprint(entry) in self.entries


def places_in(earlier: Sequence[str], lines: Sequence[Line]) -> dict[int, int]:
    """Map the number of each line that was among the `earlier` fingerprints to its number there."""
    now = [line.fingerprint for line in lines]
    blocks = SequenceMatcher(None, now, earlier, autojunk=False).get_matching_blocks()
    places = {here + n: there + n for here, there, size in blocks for n in range(size)}
    taken = set(places.values())
    moved = {fingerprint: n for n, fingerprint in enumerate(earlier) if n not in taken}
    for number, fingerprint in enumerate(now):
        if number not in places and fingerprint in moved:
            places[number] = moved.pop(fingerprint)
    return places


def _split_lines(body: str) -> list[Line]:
    lines = []
    blanks = ""
    for text in re.findall(r"[^\n]*\n|[^\n]+", body):
        if not text.strip():
            blanks += text
            continue
        # Text that is typed on straight after the signature is a line of its own.
        signature = _SIGNATURE.match(text)
        if signature and text[signature.end() :].strip():
            lines.append(Line(blanks, f"{signature[0]}\n"))
            blanks = ""
            text = text[signature.end() :]
        lines.append(Line(blanks, text))
        blanks = ""
    if lines:
        lines[-1] = replace(lines[-1], text=lines[-1].text + blanks)
    return lines


def _split_entries(front_matter: str) -> dict[str, str] | None:
    """Return each top-level key with its lines as they were typed, comments included.

    None means that this is no metadata, but text between two rules.
    """
    root = yaml.compose(front_matter, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        return None if front_matter.strip() else {}
    if root.flow_style or root.start_mark.column:  # Its lines could not stand beside others.
        pairs = {
            str(key.value): yaml.MappingNode(root.tag, [(key, x)], flow_style=False)
            for key, x in root.value
        }
        return {key: yaml.serialize(pair) for key, pair in pairs.items()}
    keys = [key for key, _ in root.value]
    starts = [0, *(key.start_mark.index - key.start_mark.column for key in keys[1:])]
    ends = [*starts[1:], len(front_matter)]
    return {str(k.value): front_matter[a:b] for k, a, b in zip(keys, starts, ends, strict=True)}


def _split(text: str, where: object) -> tuple[dict[str, str], list[Line]]:
    front_matter = _FRONT_MATTER.match(text)
    if not front_matter:
        return {}, _split_lines(text)
    if len(front_matter[1]) > MAX_METADATA:
        raise SourceError(f"the metadata of {where} is over the limit of {size_text(MAX_METADATA)}")
    try:
        entries = _split_entries(front_matter[1])
    except (yaml.YAMLError, RecursionError) as error:
        raise SourceError(f"the metadata of {where} is not valid YAML: {one_line(error)}") from None
    body = text if entries is None else text[front_matter.end() :]
    return entries or {}, _split_lines(body)


@dataclass(frozen=True)
class Card:
    """A parsed README.md.

    Attributes:
        entries: The text of each entry of the metadata, by its key.
        generated: What mlxq wrote in it, with all that a person has removed since.
        is_unsigned: mlxq 0.1.0 wrote it, so its parts are known only by their wording.
    """

    entries: dict[str, str]
    lines: list[Line]
    generated: Fingerprints = Fingerprints()
    is_unsigned: bool = False

    @classmethod
    def parse(cls, text: str, where: object = CARD) -> "Card":
        """Split a card into metadata and lines. Metadata that is not YAML is a SourceError."""
        entries, lines = _split(text, where)
        signatures = filter(None, (_SIGNATURE.fullmatch(line.text.strip()) for line in lines))
        if signature := next(signatures, None):
            of_entries, of_lines = (tuple(group.split()) for group in signature.groups())
            generated = Fingerprints(of_entries, (*of_lines, _SIGNATURE_PRINT))
            numbers = set(places_in(generated.lines, lines))
        elif numbers := generated_lines([line.text.strip() for line in lines]):
            own_entries = {key: entries[key] for key in GENERATED_KEYS if key in entries}
            generated = cls(own_entries, [lines[n] for n in sorted(numbers)]).fingerprints()
        else:
            return cls(entries, lines)
        lines = [replace(line, is_generated=n in numbers) for n, line in enumerate(lines)]
        return cls(entries, lines, generated, is_unsigned=not signature)

    @classmethod
    def read(cls, path: Path, where: object = None) -> "Card":
        return cls.parse(read_text(path), where or path)

    @classmethod
    def signed(cls, text: str) -> "Card":
        """Return the card of a text that is all mlxq's."""
        whole = cls.parse(text).fingerprints()
        signature = f"(1): {' '.join(whole.entries)}/{' '.join(whole.lines)}"
        return cls.parse(f"{text.rstrip()}\n\n<!-- mlxq wrote these parts {signature} -->\n")

    @property
    def text(self) -> str:
        lines = [line.blanks + line.text for line in self.lines]
        ended = [line if line.endswith("\n") else f"{line}\n" for line in lines[:-1]]
        front_matter = ["---\n", *self.entries.values(), "---\n"] if self.entries else []
        return "".join([*front_matter, *ended, *lines[-1:]])

    def to_bytes(self) -> bytes:
        return self.text.encode(errors="replace")

    def fingerprints(self) -> Fingerprints:
        entries = tuple(map(_fingerprint, self.entries.values()))
        return Fingerprints(entries, tuple(line.fingerprint for line in self.lines))

    @cached_property
    def _metadata(self) -> dict[str, object]:
        # BaseLoader keeps every value a string: to the others, the language `no` is False.
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load("".join(self.entries.values()), yaml.BaseLoader) or {}
        return {}

    def value(self, key: str) -> object:
        return self._metadata.get(key)

    def texts(self, key: str) -> list[str]:
        """Return an entry that is one string, or a list of them, as a list."""
        value = self.value(key)
        return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]

    def generated_part(self) -> "Card":
        """Return what is left in it of mlxq's own text, without the signature."""
        entries = {
            key: text for key, text in self.entries.items() if self.generated.has_entry(text)
        }
        lines = [x for x in self.lines if x.is_generated and x.fingerprint != _SIGNATURE_PRINT]
        return Card(entries, lines)

    @property
    def has_personal_text(self) -> bool:
        has_own_entry = not all(map(self.generated.has_entry, self.entries.values()))
        has_own_line = not all(line.is_generated for line in self.lines)
        return has_own_line or (has_own_entry and not self.is_unsigned)
