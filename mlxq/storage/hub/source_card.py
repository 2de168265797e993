"""The metadata that a result's card inherits from its source's card."""

import re
from dataclasses import dataclass, field
from typing import Any

from mlxq.runtime import Progress, SourceError, size_text
from mlxq.storage.formats.cards.card import CARD, MAX_METADATA, Card
from mlxq.storage.formats.source import Source

_KEPT = ("license", "license_name", "license_link", "language", "tags", "pipeline_tag")
_TERMS_KEY = re.compile(r"^(license|extra_gated_\w+):", re.MULTILINE)


@dataclass(frozen=True)
class Inherited:
    """The metadata of a source.

    Attributes:
        metadata: The values that also apply to the result.
        terms: The entries that state a gated repo's terms, as they were typed.
        tuned_from: The models that the source is a fine-tune or merge of, in lower case.
        is_unread: It has a card that could not be read, so its licence and terms are unknown.
    """

    metadata: dict[str, Any] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    tuned_from: tuple[str, ...] = ()
    is_unread: bool = False


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(x, str) and x not in ("null", "~") for x in items)


def gating_terms(card: Card) -> dict[str, str]:
    """Return the entries with a gated repo's terms, except those that are invalid on their own."""
    keys = [key for key in card.entries if key.startswith("extra_gated_")]
    return {key: card.entries[key] for key in keys if Card({key: card.entries[key]}, []).value(key)}


def _check_terms_are_read(card: Card) -> None:
    """Raise SourceError if the card states a licence or terms that parsing it has missed."""
    if not card.entries and (stray := _TERMS_KEY.search(card.body)):
        raise SourceError(f"its {stray[1]} is not in a block between two `---` lines at its start")
    terms = gating_terms(card)
    for key in card.entries:
        value = card.value(key)
        is_lost = key.startswith("extra_gated_") and value != "" and key not in terms
        if is_lost or (
            key == "license" and value not in ("", [], "null", "~") and not _is_text(value)
        ):
            raise SourceError(f"its {key} is not a plain value")


def _from_card(card: Card) -> Inherited:
    _check_terms_are_read(card)
    metadata = {key: card.value(key) for key in _KEPT if _is_text(card.value(key))}
    # A YAML alias can repeat an arbitrarily long value in a few bytes.
    if sum(len(text) for key in metadata for text in card.texts(key)) > MAX_METADATA:
        raise SourceError(f"its metadata is over the limit of {size_text(MAX_METADATA)}")
    bases = [] if card.value("base_model_relation") == "quantized" else card.texts("base_model")
    return Inherited(metadata, gating_terms(card), tuple(base.lower() for base in bases))


def read_inherited(source: Source, progress: Progress) -> Inherited:
    stated = {key: value for key, value in source.stated_metadata.items() if _is_text(value)}
    if not source.owns_folder or CARD not in source.folder.names:
        return Inherited(stated)
    try:
        from_card = _from_card(Card.read(source.folder.path(CARD)))
    except SourceError as error:
        progress.warn(
            f"The source's README.md is unreadable: {error}. The result's card has no licence, and "
            "it cannot be uploaded until you add one."
        )
        return Inherited(stated, is_unread=True)
    return Inherited(stated | from_card.metadata, from_card.terms, from_card.tuned_from)
