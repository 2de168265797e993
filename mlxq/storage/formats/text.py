"""Reading text and JSON files as users really save them, within size limits."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any

from mlxq.runtime import SourceError, size_text

MAX_TEXT_BYTES = 64_000_000
MAX_NESTING = 64


def over_limit(path: Path, limit: int = MAX_TEXT_BYTES) -> SourceError:
    return SourceError(f"{path} is over the limit of {size_text(limit)}")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8 from a file, a pipe or .gz. Accept a byte order mark and any line endings."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
            if len(content) > limit:
                raise over_limit(path, limit)
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SourceError(f"cannot read {path}: {cause}") from None
    if "\0" in text:
        raise SourceError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text


def parse_json(text: str, where: object) -> Any:
    too_deep = SourceError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise SourceError(f"{where} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise SourceError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def check_version(document: dict[str, Any], newest: int, where: object) -> None:
    """Refuse a file of one of mlxq's own formats that this release cannot read."""
    version = document.get("version")
    if version is None:
        raise SourceError(f"{where} states no format version; the current one is {newest}")
    if str(version) not in map(str, range(1, newest + 1)):
        raise SourceError(
            f"{where} has format version {version}, and this mlxq reads up to {newest}; "
            "upgrade mlxq if a newer one wrote it"
        )


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
