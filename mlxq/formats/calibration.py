"""A user's calibration file: plain text, or JSON Lines of texts and chats."""

from pathlib import Path
from typing import Any

from mlxq.formats.text import parse_json, read_text
from mlxq.runtime.errors import SourceError

Chat = list[dict[str, Any]]
Document = str | Chat


def _document(record: Any, where: str) -> Document:
    match record:
        case str() as text:
            return text
        case {"text": str() as text}:
            return text
        case {"prompt": str() as prompt, "completion": str() as completion}:
            return [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": completion},
            ]
        case {"messages": [*messages]} | [*messages] if messages and all(
            isinstance(message, dict) and "role" in message for message in messages
        ):
            return messages
    raise SourceError(
        f'{where} needs "text", "messages" (each with "role" and "content"), or "prompt" and '
        '"completion"'
    )


def read_calibration(path: Path) -> list[Document]:
    """Files named .jsonl, .ndjson or .json hold records. Any other file is one text."""
    text, suffix = read_text(path), path.suffix.lower()
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix == ".json" and text.lstrip().startswith("["):
        records = [(f"{path}, item {n}", r) for n, r in enumerate(parse_json(text, path), 1)]
    elif suffix in (".jsonl", ".ndjson", ".json"):
        places = [(f"{path}, line {number}", line) for number, line in lines]
        records = [(where, parse_json(line, where)) for where, line in places]
    else:
        # Blank lines and trailing spaces differ between editors, and tell the model nothing.
        records = [(str(path), "\n".join(line.rstrip() for _, line in lines))]
    documents = [_document(record, where) for where, record in records]
    documents = [d for d in documents if not isinstance(d, str) or d.strip()]
    if not documents:
        raise SourceError(f"{path} holds no text to calibrate on")
    return documents
