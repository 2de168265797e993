"""Deciding which outputs may be replaced, and carrying the user's card text over."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlxq.runtime import OutputError, some_of
from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.cards.merging import check_sections_are_unedited, with_users_text
from mlxq.storage.formats.cards.uploads import UPLOADS
from mlxq.storage.formats.checkpoint_files import is_converted, written_files
from mlxq.storage.formats.edits import lost_edits
from mlxq.storage.formats.folder import Folder
from mlxq.storage.output.files import UNFINISHED_FILE, write_whole

# Files that macOS, Python and the Hub client create in a folder, and recreate when needed.
_DISPOSABLE = (".DS_Store", "__pycache__", ".gitattributes")
_DOWNLOAD_RECORDS = ".cache/huggingface"


def files_within(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yield the relative path of every file, except those that programs create automatically."""
    for entry in folder.iterdir():
        name = prefix + entry.name
        is_litter = entry.name.startswith("._") or UNFINISHED_FILE.fullmatch(entry.name)
        if is_litter or entry.name in _DISPOSABLE or name == _DOWNLOAD_RECORDS:
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from files_within(entry, f"{name}/")
        else:
            yield name


def _card(folder: Path) -> Card | None:
    return Card.read(folder / CARD) if (folder / CARD).exists() else None


def _foreign_files(output: Path, keeps_card: bool) -> set[str]:
    folder = Folder(output)
    files = set(files_within(output))
    if not is_converted(folder):
        return files
    removable = {*written_files(folder), CARD, UPLOADS}
    card = _card(output)
    if card and card.has_users_text and not keeps_card:
        removable.remove(CARD)
    return files - removable


def check_output(
    output: Path, inputs: list[Path], overwrite: bool, keeps_card: bool = True
) -> None:
    """Refuse an output that would destroy something.

    Args:
        inputs: The paths that the job reads.
        keeps_card: A new checkpoint will replace this one, and keep the user's text from its card.
    """
    if not output.exists():
        return
    for path in map(Path.resolve, inputs):
        if any(folder.exists() and folder.samefile(output) for folder in (path, *path.parents)):
            raise OutputError(f"{output} is or holds the source {path}; choose another output")
    if not output.is_dir():
        raise OutputError(f"{output} already exists and is not a folder; choose another output")
    if not overwrite:
        raise OutputError(f"{output} already exists; choose another output, or pass --overwrite")
    if foreign := _foreign_files(output, keeps_card):
        raise OutputError(
            f"--overwrite removes only what a conversion wrote, and {output} holds "
            f"{some_of(sorted(foreign))}; move that elsewhere or choose another output"
        )
    if card := _card(output):
        check_sections_are_unedited(card, output / CARD)


def check_edits_survive(output: Path, files: Mapping[str, bytes], source: str | None) -> None:
    """Refuse to replace a checkpoint if the new `files` would discard the user's edits to it."""
    if output.is_dir() and (lost := lost_edits(Folder(output), files, source)):
        raise OutputError(
            f"{some_of(lost)} in {output} was edited after its conversion, and --overwrite would "
            "discard the edit; move that file away, or make the same edit in the source"
        )


def carry_card(replaced: Path, successor: Path) -> None:
    """Copy the user's text from the replaced checkpoint's card into its successor's card."""
    old = _card(replaced)
    if not old:
        return
    card = with_users_text(_card(successor) or Card({}, []), old, replaced / CARD)
    if card.blocks or card.entries:
        write_whole(successor / CARD, card.to_bytes())
    if (replaced / UPLOADS).exists():
        shutil.copyfile(replaced / UPLOADS, successor / UPLOADS)
