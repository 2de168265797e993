"""A model card: its metadata and its body, with the generated parts told apart from the user's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

from mlxq.runtime import SourceError, one_line, size_text
from mlxq.storage.formats.cards.body import Block, Section, body_text, parse_body
from mlxq.storage.formats.cards.migration import fingerprint, migrate
from mlxq.storage.formats.text import read_text

CARD = "README.md"
MAX_METADATA = 1_000_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
# Markers cannot be put into the metadata, which the Hub's editor rewrites. So this comment lists a
# fingerprint of each generated entry, and gives the version of the card's format.
_HEADER = "<!-- mlxq rewrites the text between its markers. Write outside them. (2): {} -->"
_HEADER_PATTERN = re.compile(r"<!-- mlxq rewrites [^\n]{0,99} \(2\): ([0-9a-f ]*) -->\n?")


def _split_entries(front_matter: str) -> dict[str, str] | None:
    """Return each top-level key with its lines as they were typed, comments included.

    Return None if this is ordinary text between two horizontal rules.
    """
    root = yaml.compose(front_matter, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        return None if front_matter.strip() else {}
    if root.flow_style or root.start_mark.column:  # Rewrite it, so that entries can be mixed.
        pairs = {
            str(key.value): yaml.MappingNode(root.tag, [(key, x)], flow_style=False)
            for key, x in root.value
        }
        return {key: yaml.serialize(pair) for key, pair in pairs.items()}
    keys = [key for key, _ in root.value]
    starts = [0, *(key.start_mark.index - key.start_mark.column for key in keys[1:])]
    ends = [*starts[1:], len(front_matter)]
    return {str(k.value): front_matter[a:b] for k, a, b in zip(keys, starts, ends, strict=True)}


def _split(text: str, where: object) -> tuple[dict[str, str], str]:
    front_matter = _FRONT_MATTER.match(text)
    if not front_matter:
        return {}, text
    if len(front_matter[1]) > MAX_METADATA:
        raise SourceError(f"the metadata of {where} is over the limit of {size_text(MAX_METADATA)}")
    try:
        entries = _split_entries(front_matter[1])
    except (yaml.YAMLError, RecursionError) as error:
        raise SourceError(f"the metadata of {where} is not valid YAML: {one_line(error)}") from None
    return entries or {}, text if entries is None else text[front_matter.end() :]


@dataclass(frozen=True)
class Card:
    """A parsed README.md.

    Attributes:
        entries: The text of each metadata entry, by its key.
        generated_entries: The fingerprints of the entries that mlxq wrote, including any that the
            user has since changed or removed.
        is_unsigned: It is in the oldest format, which does not record its generated entries.
    """

    entries: dict[str, str]
    blocks: list[Block]
    generated_entries: tuple[str, ...] = ()
    is_unsigned: bool = False

    @classmethod
    def parse(cls, text: str, where: object = CARD) -> "Card":
        """Parse a card in any format. Raise SourceError if its metadata is not valid YAML."""
        entries, body = _split(text, where)
        header = _HEADER_PATTERN.search(body)
        if header:
            body = _HEADER_PATTERN.sub("", body).lstrip("\n")
        card = cls(entries, list(parse_body(body)), tuple(header[1].split()) if header else ())
        if not (header or card.sections) and (old := migrate(body, entries)):
            return cls(entries, old.blocks, old.generated_entries, old.is_unsigned)
        return card

    @classmethod
    def read(cls, path: Path, where: object = None) -> "Card":
        return cls.parse(read_text(path), where or path)

    @classmethod
    def generated(cls, front_matter: str, sections: Mapping[str, str]) -> "Card":
        """Make a card in which everything is mlxq's, from YAML and the text of each section."""
        entries = _split_entries(front_matter) or {}
        blocks: list[Block] = [Section.generated(name, text) for name, text in sections.items()]
        return cls(entries, blocks, tuple(map(fingerprint, entries.values())))

    @property
    def sections(self) -> dict[str, Section]:
        return {block.name: block for block in self.blocks if isinstance(block, Section)}

    @property
    def body(self) -> str:
        header = _HEADER.format(" ".join(self.generated_entries))
        return body_text([f"\n{header}\n", *self.blocks] if self.generated_entries else self.blocks)

    @property
    def text(self) -> str:
        front_matter = ["---\n", *self.entries.values(), "---\n"] if self.entries else []
        return "".join([*front_matter, self.body])

    def to_bytes(self) -> bytes:
        return self.text.encode(errors="replace")

    @cached_property
    def _metadata(self) -> dict[str, object]:
        # BaseLoader keeps every value a string. The other loaders read the language `no` as False.
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load("".join(self.entries.values()), yaml.BaseLoader) or {}
        return {}

    def value(self, key: str) -> object:
        return self._metadata.get(key)

    def texts(self, key: str) -> list[str]:
        """Return an entry that is a string or a list of strings, as a list."""
        value = self.value(key)
        return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]

    @property
    def has_users_text(self) -> bool:
        has_entry = any(fingerprint(x) not in self.generated_entries for x in self.entries.values())
        has_text = any(isinstance(block, str) or block.is_edited for block in self.blocks)
        return has_text or (has_entry and not self.is_unsigned)
