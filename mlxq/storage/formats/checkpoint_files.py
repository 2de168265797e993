"""Deciding which files of a folder or repo belong to its checkpoint.

Uploads send and delete only these files, and `--overwrite` removes only these.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from mlxq.runtime import SourceError
from mlxq.storage.formats.cards.card import CARD
from mlxq.storage.formats.companions import (
    companion_files,
    is_licence,
    is_loader_file,
    is_usage_file,
)
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.manifest import Manifest, checksum, read_manifest
from mlxq.storage.formats.shards import module_files, weight_map
from mlxq.storage.formats.source import CONFIG, LAYERS, REPORT

# Names that no other program uses. An upload may add the plot to a checkpoint.
_MLXQ_FILE = re.compile(
    r"mlxq_(manifest\.json|report\.json|recipe\.toml|layers\.json|ranges\.npz|sizes\.png)"
)
_SHARD = re.compile(r"(mlxq_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def is_mlxq_file(name: str) -> bool:
    return bool(_MLXQ_FILE.fullmatch(name))


def is_settings_file(name: str) -> bool:
    """Whether it is a config or a chat template, which users edit to change a model's behaviour."""
    return name == CONFIG or is_usage_file(name)


def _config(folder: Folder) -> dict:
    with suppress(SourceError):
        return folder.json(CONFIG) if CONFIG in folder.names else {}
    return {}


def shards_of(folder: Folder) -> set[str]:
    """List the index, and the top-level weight files that it names or that have standard names."""
    indexed: set[str] = set()
    with suppress(SourceError):
        indexed = {name for name in weight_map(folder).values() if name.endswith(".safetensors")}
    top = [name for name in folder.names if "/" not in name]
    return {name for name in top if name in indexed or _SHARD.fullmatch(name)}


def _files_by_name(folder: Folder) -> set[str]:
    """List the files that have the name of a checkpoint's part, or that such a part refers to."""
    files = {x for x in folder.names if is_loader_file(x) or is_licence(x) or x in (CONFIG, CARD)}
    with suppress(SourceError):
        files.update(companion_files(folder, _config(folder)))
    return files | shards_of(folder) | set(module_files(folder))


def written_files(folder: Folder) -> set[str]:
    """List the files that the conversion wrote, except for any licence that the user has edited."""
    mlxq_files = set(filter(is_mlxq_file, folder.names))
    manifest = read_manifest(folder)
    if manifest is None:
        return mlxq_files | _files_by_name(folder)
    files = mlxq_files | set(manifest.files).intersection(folder.names)
    for name in files & manifest.licences.keys():
        if checksum(folder.path(name).read_bytes()) != manifest.licences[name]:
            files.remove(name)
    return files


def checkpoint_files(folder: Folder) -> set[str]:
    """List the checkpoint's files, whether a conversion or the user put them there.

    The manifest is not consulted, since earlier releases copied and listed unrelated files.
    """
    return set(filter(is_mlxq_file, folder.names)) | _files_by_name(folder)


def with_files(manifest: Manifest, names: Iterable[str], read: Callable[[str], bytes]) -> Manifest:
    """Return the manifest of a checkpoint of these files. Only small ones are read."""
    files = tuple(names)
    licences = {name: checksum(read(name)) for name in filter(is_licence, files)}
    settings = {name: checksum(read(name)) for name in filter(is_settings_file, files)}
    return replace(manifest, files=files, licences=licences, settings=settings)


def is_converted(folder: Folder) -> bool:
    """Whether the folder's weights are quantized for MLX, or are floats that mlxq wrote."""
    if "quantization" in _config(folder) or LAYERS in folder.names:
        return True
    manifest = read_manifest(folder)
    # An upload in several commits lists its shards first, and adds the config last.
    if manifest and CONFIG not in folder.names and shards_of(folder) <= set(manifest.files):
        return True
    # If the report lists quantized layers but the weights are floats, the weights were replaced.
    if REPORT in folder.names:
        with suppress(SourceError):
            return folder.json(REPORT).get("layers_quantized") == 0
    return bool(manifest and manifest.is_draft_head)
