"""Finding the user's edits to a checkpoint's configs and chat templates, before it is replaced."""

from collections.abc import Mapping
from contextlib import suppress

from mlxq.runtime import SourceError
from mlxq.storage.formats.chat_template import templates_of
from mlxq.storage.formats.checkpoint_files import is_settings_file
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.manifest import Manifest, checksum, read_manifest
from mlxq.storage.formats.source import REPORT


def read_settings(folder: Folder) -> dict[str, bytes]:
    return {name: folder.path(name).read_bytes() for name in filter(is_settings_file, folder.names)}


def edited_settings(manifest: Manifest, files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the checksum of each of these settings that is not as the conversion wrote it."""
    now = {name: checksum(content) for name, content in files.items() if is_settings_file(name)}
    return {name: x for name, x in now.items() if manifest.settings.get(name) != x}


def _is_from(folder: Folder, source: str | None) -> bool:
    with suppress(SourceError):
        return REPORT in folder.names and folder.json(REPORT).get("source") == source
    return False


def lost_edits(old: Folder, new: Mapping[str, bytes], source: str | None) -> list[str]:
    """List the edited files of a checkpoint that would be lost if `new` took its place.

    Args:
        new: The new checkpoint's settings, by their file names.
        source: The name of its source. Earlier releases recorded no checksums, so an edit to their
            checkpoints shows only as another template from the same source.
    """
    manifest = read_manifest(old)
    if manifest and manifest.settings:
        files = read_settings(old)
        edited = edited_settings(manifest, files).keys() & manifest.files
        return sorted(name for name in edited if files[name] != new.get(name))
    if not _is_from(old, source):
        return []
    files = read_settings(old)
    missing = templates_of(files, old).items() - templates_of(new, source).items()
    return [name for name in files if missing & templates_of({name: files[name]}, old).items()]
