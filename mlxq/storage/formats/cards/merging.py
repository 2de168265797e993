"""Carrying what a person wrote in a card over to the card that replaces it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import yaml

from mlxq.storage.formats.cards.card import Card, Fingerprints, Line, places_in
from mlxq.storage.formats.cards.unsigned import GENERATED_KEYS


def _merged_lines(new: list[Line], base: Sequence[str], edited: list[Line]) -> list[Line]:
    """Make the changes that lead from `base` to `new` in `edited`, and keep its order."""
    places = places_in(base, edited)
    if not places:
        return [*new, *edited]
    present = set(places.values())
    becomes: dict[int, list[Line]] = defaultdict(list)
    homeless = []
    matcher = SequenceMatcher(None, base, [line.fingerprint for line in new], autojunk=False)
    for change, start, stop, first, last in matcher.get_opcodes():
        if change == "equal":
            for place, line in zip(range(start, stop), new[first:last], strict=True):
                becomes[place].append(line)
            continue
        near = [place for place in (*range(stop - 1, start - 2, -1), stop) if place in present]
        if near:
            becomes[near[0]] += new[first:last]
        else:  # The person removed all around it, and so would not want what mlxq says here.
            homeless += [line for line in new[first:last] if not line.is_generated]
    merged = []
    for number, line in enumerate(edited):
        merged += becomes[places[number]] if number in places else [line]
    return merged + homeless


def _joined_tags(*cards: Card) -> str:
    tags = dict.fromkeys(tag for card in cards for tag in card.texts("tags"))
    return yaml.safe_dump({"tags": list(tags)})


def _may_be_a_converters(key: str, card: Card) -> bool:
    """Whether an unsigned card's entry is taken to describe the earlier checkpoint."""
    return card.is_unsigned or (not card.generated.lines and key in GENERATED_KEYS)


def _merged_entries(new: Card, base: Fingerprints, edited: Card) -> dict[str, str]:
    """Merge the metadata. An entry that the person added, changed or removed stays so."""
    merged = {}
    for key, entry in (new.entries | edited.entries).items():
        theirs = edited.entries.get(key)
        ours = new.entries.get(key)
        is_edited = theirs is not None and not base.has_entry(theirs)
        is_news = ours is not None and not base.has_entry(ours)
        if is_edited and is_news and key == "tags":
            merged[key] = _joined_tags(new, edited)
        elif is_edited and not (ours and _may_be_a_converters(key, edited)):
            merged[key] = entry
        elif ours and (theirs or is_news):
            merged[key] = ours
    return merged


def _paragraphs(lines: list[Line]) -> list[list[Line]]:
    """Split at blank lines outside code blocks, and wherever the author changes."""
    paragraphs: list[list[Line]] = []
    in_code = False
    for line in lines:
        same_author = paragraphs and paragraphs[-1][-1].is_generated == line.is_generated
        if not same_author or (line.blanks and not in_code):
            paragraphs.append([])
        paragraphs[-1].append(line)
        in_code ^= line.text.lstrip().startswith(("```", "~~~"))
    return paragraphs


def _without_repeats(edited: list[Line], new: list[Line]) -> list[Line]:
    """Leave out a person's paragraphs that the new card has too."""

    def wording(paragraph: list[Line]) -> tuple[object, ...]:
        return paragraph[0].is_generated, *(line.fingerprint for line in paragraph)

    known = {wording(paragraph) for paragraph in _paragraphs(new) if not paragraph[0].is_generated}
    return [line for part in _paragraphs(edited) if wording(part) not in known for line in part]


def with_edits(new: Card, edited: Card, sent: Card | None = None) -> Card:
    """Return `new` with what a person added to, changed in and removed from the `edited` card.

    Args:
        sent: An earlier version of `new`, from which `edited` may have come. With it, text that
            the person has since changed in `new` does not come back from `edited`.
    """
    if sent and sent.generated == edited.generated:
        base = sent.fingerprints()
        lines = edited.lines
    else:
        base = edited.generated
        lines = _without_repeats(edited.lines, new.lines)
    entries = _merged_entries(new, base, edited)
    return replace(new, entries=entries, lines=_merged_lines(new.lines, base.lines, lines))
