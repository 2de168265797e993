"""Reading a user's folder of images or recordings, with their prompts."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlxq.runtime import Progress, SourceError, choices, some_of
from mlxq.storage.formats.records import read_records
from mlxq.storage.formats.text import read_text
from mlxq.tensor.names import natural_key

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
RECORDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".webm")
MAX_FILES = 1_000_000

_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_NAMES = ("file_name", "filename", "image", "file", "path")
_PROMPTS = ("prompt", "question", "instruction", "query")
_NO_MEDIA = (".txt", ".md", ".json", ".jsonl", ".csv", ".parquet", ".db", ".ini")


@dataclass(frozen=True)
class MediaFile:
    """An image or a recording. Its `repr` depends on its content, but not on its location."""

    path: Path = field(repr=False)
    prompt: str
    digest: str


def is_media(path: Path, suffixes: Collection[str]) -> bool:
    return path.is_dir() or path.suffix.lower() in suffixes


def _visible_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise SourceError(f"{folder} holds more than the limit of {MAX_FILES} files")
    return sorted(files, key=lambda file: natural_key(str(file)))


def _listed_prompts(tables: list[Path], files: set[Path]) -> dict[Path, str]:
    prompts = {}
    for table in tables:
        for where, record in read_records(table, {*_NAMES, *_PROMPTS}):
            items = record.items() if isinstance(record, dict) else ()
            row = {key.lower().replace(" ", "_"): value for key, value in items}
            name, prompt = (next(filter(None, map(row.get, k)), "") for k in (_NAMES, _PROMPTS))
            if not (name and isinstance(name, str) and isinstance(prompt, str)):
                raise SourceError(f'{where} needs a "file_name", and text for any "prompt"')
            file = table.parent / name.strip().replace("\\", "/")
            if file not in files:
                raise SourceError(f"{where} names {name!r}, which is not in {table.parent}")
            prompts[file] = prompt.strip()
    return prompts


def _described(file: Path, listed: dict[Path, str], files: set[Path]) -> MediaFile:
    names = (Path(f"{x}.{end}") for x in (file.with_suffix(""), file) for end in ("txt", "TXT"))
    beside = [name for name in names if name in files]
    prompt = listed.get(file) or (read_text(beside[0]).strip() if beside else "")
    try:
        with file.open("rb") as stream:
            return MediaFile(file, prompt, hashlib.file_digest(stream, "sha256").hexdigest())
    except OSError as error:
        raise SourceError(f"cannot read {file}: {error.strerror}") from None


def read_media(
    path: Path, suffixes: Collection[str], most: int, progress: Progress, prompted: bool = True
) -> list[MediaFile]:
    """Read one file, or at most `most` files spread evenly over a folder and its subfolders."""
    if not path.exists():
        raise SourceError(f"cannot read {path}: there is no such file or folder")
    files = _visible_files(path) if path.is_dir() else [path]
    usable = [file for file in files if file.suffix.lower() in suffixes]
    if not usable:
        raise SourceError(f"{path} has no file that this model takes: {choices(suffixes)}")
    if others := [x.name for x in files if x.suffix.lower() not in (*suffixes, *_NO_MEDIA)]:
        progress.warn(f"Left out {some_of(others)}: this model takes {choices(suffixes)}.")
    if len(usable) > most:
        progress.note(f"Using {most} of the {len(usable)} files in {path}, spread over them.")
    present = set(files) if prompted else set()
    tables = sorted(file for file in present if file.name.lower() in _TABLES)
    listed = _listed_prompts(tables, present)
    if not any(listed.values()) and tables:
        progress.note(f'{tables[0]} has no "prompt" or "question", so it is not used.')
    places = np.linspace(0, len(usable) - 1, min(most, len(usable)))
    return [_described(usable[round(place)], listed, present) for place in places]
