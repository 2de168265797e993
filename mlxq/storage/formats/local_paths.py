"""Removing local paths from a model's configs."""

import json
import re
from typing import Any

from mlxq.storage.formats.text import json_bytes

# transformers records where it loaded a model from under these keys. No loader reads them.
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")
_PATH_KEY = re.compile(r"(path|file|dir|folder|tower|encoder|model|checkpoint|name)$")
_ABSOLUTE = re.compile(r"(~?/|[A-Za-z]:\\).*?([^/\\]*)[/\\]?")


def _cleaned(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _cleaned(item, k) for k, item in value.items() if k not in _ORIGIN_KEYS}
    if isinstance(value, list):
        return [_cleaned(item, key) for item in value]
    if isinstance(value, str) and _PATH_KEY.search(key) and (path := _ABSOLUTE.fullmatch(value)):
        return path[2]  # Some loaders identify a tower's type by its name.
    return value


def is_config(name: str) -> bool:
    return name.endswith("config.json")


def _cleaned_config(content: bytes) -> bytes:
    try:
        config = json.loads(content)
        cleaned = _cleaned(config)
    except (ValueError, RecursionError):  # Leave the error to the loader that needs this file.
        return content
    return content if cleaned == config else json_bytes(cleaned)


def without_local_paths(files: dict[str, bytes]) -> dict[str, bytes]:
    """Cut each absolute path in a config to its last component. Other files are unchanged."""
    return {name: _cleaned_config(x) if is_config(name) else x for name, x in files.items()}
