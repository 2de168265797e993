""".mlxq_uploads.json: the card that a folder last sent to each repo.

An upload uses it to tell text that came from this folder from text that was written on the Hub.
The file is never uploaded, and only a card with the user's own text needs it.
"""

from pathlib import Path

from mlxq.storage.formats.text import check_version, json_bytes, read_json_object

UPLOADS = ".mlxq_uploads.json"
VERSION = 1


def read_sent_cards(folder: Path) -> dict[str, str]:
    """Return the text of the card that was last sent to each repo."""
    if not (folder / UPLOADS).exists():
        return {}
    saved = read_json_object(folder / UPLOADS)
    check_version(saved, VERSION, folder / UPLOADS)
    return saved.get("cards", {})


def sent_cards_bytes(cards: dict[str, str]) -> bytes:
    return json_bytes({"version": VERSION, "cards": cards})
