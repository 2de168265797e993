"""Carrying the user's text from an existing card over to the card that replaces it."""

from collections.abc import Collection
from dataclasses import replace

import yaml

from mlxq.runtime import OutputError
from mlxq.storage.formats.cards.body import SECTIONS, Block, Section, checksum
from mlxq.storage.formats.cards.card import Card
from mlxq.storage.formats.cards.migration import GENERATED_KEYS, fingerprint


def _edit_conflict(section: Section, where: object) -> OutputError:
    return OutputError(
        f"the {section.name} section of {where} was edited, and mlxq has to rewrite it; move your "
        "text out and leave nothing between the section's two markers, or delete both markers to "
        "keep the section as your own"
    )


def check_sections_are_unedited(card: Card, where: object) -> None:
    """Raise OutputError if the figures of another checkpoint would overwrite an edit."""
    for section in card.sections.values():
        if section.is_edited and section.has_figures:
            raise _edit_conflict(section, where)


def updated_section(old: Section, new: Section, where: object) -> Section:
    """Return the section that replaces `old`. Raise OutputError if an edit would be lost."""
    if not old.is_edited or checksum(old.text) == checksum(new.text):
        return new
    if old.has_figures and old.generated_checksum != new.generated_checksum:
        raise _edit_conflict(old, where)
    return old


def _key(block: Block) -> tuple[str, ...]:
    """Return what identifies a block across versions of a card."""
    return (block.name,) if isinstance(block, Section) else ("", *block.split())


def _merged_blocks(new: Card, old: Card, sent: Card | None, where: object) -> list[Block]:
    """Apply the blocks that were added to or removed from `new` since `sent`, to `old`."""
    before = set(map(_key, sent.blocks)) if sent else set()
    if old.sections and not sent:  # A section that the user has removed stays out.
        before = {(name,) for name in SECTIONS}
    sections = new.sections
    sent_blocks = sent.blocks if sent else []
    wanted = set(map(_key, new.blocks))
    merged: list[Block] = []
    for block in old.blocks:
        if isinstance(block, str):
            if _key(block) in wanted or _key(block) not in before:
                merged.append(block)
        elif block in sent_blocks:  # Any edit in it came from this folder.
            merged += [sections[block.name]] if block.name in sections else []
        elif block.name in sections:
            merged.append(updated_section(block, sections[block.name], where))
        elif block.is_edited:
            merged.append(block)

    # Each added block goes after the block that precedes it in `new`.
    present = set(map(_key, merged))
    added: dict[tuple[str, ...], list[Block]] = {}
    anchor: tuple[str, ...] = ()
    for block in new.blocks:
        if _key(block) in present:
            anchor = _key(block)
        elif _key(block) not in before:
            added.setdefault(anchor, []).append(block)
    return added.pop((), []) + [x for y in merged for x in (y, *added.pop(_key(y), []))]


def _joined_tags(*cards: Card) -> str:
    tags = dict.fromkeys(tag for card in cards for tag in card.texts("tags"))
    return yaml.safe_dump({"tags": list(tags)})


def _describes_old_checkpoint(key: str, card: Card) -> bool:
    """Whether an entry that is not recorded as generated is still taken to be a converter's."""
    return card.is_unsigned or (not card.generated_entries and key in GENERATED_KEYS)


def _merged_entries(new: Card, old: Card, unedited: Collection[str]) -> dict[str, str]:
    """Merge the metadata. An entry that the user added, changed or removed stays that way."""
    merged = {}
    for key, entry in (new.entries | old.entries).items():
        theirs = old.entries.get(key)
        ours = new.entries.get(key)
        is_edited = theirs is not None and fingerprint(theirs) not in unedited
        is_changed = ours is not None and fingerprint(ours) not in unedited
        if is_edited and is_changed and key == "tags":
            merged[key] = _joined_tags(new, old)
        elif is_edited and not (ours and _describes_old_checkpoint(key, old)):
            merged[key] = entry
        elif ours and (theirs or is_changed):
            merged[key] = ours
    return merged


def with_users_text(new: Card, old: Card, where: object, sent: Card | None = None) -> Card:
    """Return `new` with the user's additions, changes and removals from the `old` card.

    Args:
        where: The name of `old`, for an error message.
        sent: The version of `new` that was last uploaded to where `old` is. With it, a paragraph
            that the user has since corrected in `new` replaces its earlier version.

    Raises:
        OutputError: The user edited a section whose figures have changed.
    """
    if sent and sent.generated_entries != old.generated_entries:
        sent = None
    unedited = list(map(fingerprint, sent.entries.values())) if sent else old.generated_entries
    entries = _merged_entries(new, old, unedited)
    return replace(new, entries=entries, blocks=_merged_blocks(new, old, sent, where))
