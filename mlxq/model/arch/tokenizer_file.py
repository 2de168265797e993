"""`tokenizer.json` for a source that has only older tokenizer files. Swift apps read no other."""

import tempfile
from contextlib import suppress
from pathlib import Path

from mlxq.model.arch.config import Config
from mlxq.model.arch.library import auto_tokenizer
from mlxq.runtime import SourceError, blaming
from mlxq.storage.formats.source import CONFIG
from mlxq.storage.formats.text import json_bytes
from mlxq.storage.output.files import write_files


def tokenizer_json(files: dict[str, bytes], config: Config, trusted: bool) -> bytes | None:
    """Return the file as transformers would save it, or None if it cannot for this tokenizer."""
    # A tokenizer that does not load is reported when the result is opened.
    with tempfile.TemporaryDirectory() as folder, suppress(SourceError, OSError):
        write_files(Path(folder), files | {CONFIG: json_bytes(config)})
        with blaming(SourceError, "the tokenizer does not load"):
            backend = getattr(auto_tokenizer(Path(folder), trusted), "backend_tokenizer", None)
            return backend.to_str().encode() if backend else None
    return None
