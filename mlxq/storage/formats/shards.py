"""Deciding which of a folder's files are the model's weights."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

from mlxq.runtime import Progress, SourceError, some_of
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.tensor_files import Entry, holds_statistics

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
# sentence-transformers stores each projection in a folder. Its tensors get that folder's name as a
# prefix.
DENSE_MODULE = re.compile(r"\d+_Dense[/.]")
_DRAFT_FILE = re.compile(r"(model[-_.])?(mtp|nextn)([-_.][\w-]+)?\.safetensors")
_NUMBERED = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d+)\.safetensors")


def weight_map(folder: Folder) -> dict[str, str]:
    if INDEX not in folder.names:
        return {}
    index = folder.json(INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise SourceError(f"{INDEX} of {folder} has no valid weight_map; download it again")
    for name in set(index.values()):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise SourceError(f"{INDEX} of {folder} names {name!r}, which is outside the folder")
    return index


def _sets(names: list[str]) -> list[list[str]]:
    """List each set of weight files that the names suggest, including any missing shards."""
    numbered = defaultdict(list)
    loose = []
    for name in names:
        match = _NUMBERED.fullmatch(name)
        if match and len(match[4]) < 7:
            numbered[match[1], match[3], match[4]].append(match[2])
        elif name != SINGLE:
            loose.append(name)
    sets = [[SINGLE]] if SINGLE in names else []
    for (prefix, of, total), present in numbered.items():
        first = min(1, *map(int, present))
        digits = min(map(len, present))
        numbers = sorted({*range(first, first + int(total)), *map(int, present)})
        sets.append([f"{prefix}{n:0{digits}d}{of}{total}.safetensors" for n in numbers])
    return sets or ([loose] if loose else [])


def _explain_no_weights(folder: Folder) -> SourceError:
    if pickled := [n for n in folder.names if n.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        return SourceError(
            f"{folder} has only pickled weights ({some_of(pickled)}), which can run code when "
            "opened; load the model in transformers and call save_pretrained() to get safetensors"
        )
    return SourceError(f"{folder} has no safetensors weights")


def _draft_files(folder: Folder, files: list[str], others: list[str]) -> list[str]:
    """Return those of the `others` that add a draft head to the shards, outside their index.

    Beside an MLX checkpoint such a file is for other runtimes, and no stock loader reads it.
    """
    named = list(filter(_DRAFT_FILE.fullmatch, others))
    if not named or folder.metadata(files[0]).get("format") == "mlx":
        return []
    held = {name for file in files for name in folder.header(file)}
    return [file for file in named if held.isdisjoint(folder.header(file))]


def weight_files(folder: Folder, progress: Progress) -> list[str]:
    """Choose one complete set of shards, using only the file names and the index."""
    present = set(folder.names)
    top = [n for n in folder.names if n.endswith(".safetensors") and "/" not in n]
    top = [n for n in top if not holds_statistics(folder.root / n)]
    preferred = [n for n in top if not n.startswith(("consolidated", "adapter"))]
    preferred = [name for name in preferred if not _DRAFT_FILE.fullmatch(name)]
    indexed = sorted(set(weight_map(folder).values()))
    sets = _sets(preferred or top)
    if folder.chosen:
        sets = [next((s for s in (indexed, *sets) if folder.chosen in s), [folder.chosen])]
    elif indexed and present.issuperset(indexed):
        sets = [indexed]
    complete = [s for s in sets if present.issuperset(s)]
    # A subset of the indexed shards is not a separate set.
    complete = [s for s in complete if not set(s) < set(indexed)]
    if not complete:
        if missing := some_of(n for n in indexed or next(iter(sets), []) if n not in present):
            raise SourceError(f"{folder} lacks {missing}; a shard is missing, so download it again")
        raise _explain_no_weights(folder)
    standard = [s for s in complete if s[0].startswith("model")] or complete
    if len(standard) > 1:
        raise SourceError(
            f"{folder} holds several sets of weights ({some_of(s[0] for s in standard)}); "
            "give the path of a file of the one to use"
        )
    files = standard[0]
    if indexed and files != indexed and not folder.chosen:
        progress.warn(f"{INDEX} is stale: it names files that are gone. Using {some_of(files)}.")
    files = files + _draft_files(folder, files, [name for name in top if name not in files])
    if others := [name for name in top if name not in files]:
        progress.note(f"Using {some_of(files)}, and not {some_of(others)}.")
    return files


def module_files(folder: Folder) -> list[str]:
    return [
        name for name in folder.names if DENSE_MODULE.match(name) and name.endswith(f"/{SINGLE}")
    ]


def is_counted(folder: Folder, files: list[str]) -> bool:
    """Whether the file names or an index confirm that no shard is missing."""
    files = [name for name in files if not _DRAFT_FILE.fullmatch(name)] or files
    named = files == [SINGLE] or all(map(_NUMBERED.fullmatch, files))
    return named or set(weight_map(folder).values()) == set(files)


def read_entries(folder: Folder, files: list[str], progress: Progress) -> dict[str, Entry]:
    """List every tensor in the files. The files' headers take precedence over the index."""
    entries: dict[str, Entry] = {}
    file_of: dict[str, str] = {}
    index = weight_map(folder)
    folder.fetch_headers(files)
    for file in files:
        for name, entry in folder.header(file).items():
            if name in entries and index.get(name) not in (file, file_of[name]):
                raise SourceError(
                    f"{name} is in both {file_of[name]} and {file} of {folder}; "
                    "remove the file that does not belong"
                )
            if name not in entries or index[name] == file:
                entries[name] = entry
                file_of[name] = file
    if set(index.values()) == set(files) and index != file_of:
        progress.warn(
            f"{INDEX} is stale: it disagrees with the shards, so their own headers are used."
        )
    return entries
