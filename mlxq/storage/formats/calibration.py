"""Reading a calibration file as texts and chats, in the layouts that public datasets use."""

import json
import re
from typing import Any

from mlxq.runtime import Progress, SourceError
from mlxq.storage.formats.records import TextData, cleaned, name_of, read_records

Chat = list[dict[str, Any]]
Document = str | Chat

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("content",)
_QUESTIONS = ("instruction", "prompt", "question")
_ANSWERS = ("output", "completion", "response", "answer")
_CONTEXTS = ("input", "context")
_COLUMNS = {"text", "system", *_CHATS, *_TEXTS, *_QUESTIONS, *_ANSWERS, *_CONTEXTS}
_ASSISTANT = ("gpt", "chatgpt", "bot", "bard", "bing", "model", "function_call")
_ROLES = {"human": "user", "prompter": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(_ASSISTANT, "assistant")
_EXPECTED = (
    'needs "text"; "messages" or "conversations", each with a speaker and its content; or a '
    'question and an answer, such as "prompt" and "completion" or "instruction" and "output"'
)


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _text(value: Any) -> str:
    """Extract the text from typed parts. Replace lone surrogates, which tokenizers reject."""
    if isinstance(value, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in value)
        value = "".join(part for part in parts if isinstance(part, str))
    if isinstance(value, dict):
        raise ValueError
    return re.sub("[\ud800-\udfff]", "\ufffd", str(value))


def _message(message: Any) -> dict[str, Any]:
    spoken = ("content", "value", "text")
    speakers = ("role", "from", "speaker")
    role = _first(message, speakers) if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise ValueError
    rest = {k: v for k, v in message.items() if v is not None and k not in (*spoken, *speakers)}
    content = _first(message, spoken)
    if content is None and not (rest.get("tool_calls") or {*spoken} & {*message}):
        raise ValueError
    role = role.strip().lower()
    role = _ROLES.get(role, role)
    return {"role": role, "content": "" if content is None else _text(content), **rest}


def _chat(messages: Any) -> Chat:
    if isinstance(messages, str):  # In a table, the messages are stored as a string.
        messages = cleaned(json.loads(messages), "a chat")
    if not isinstance(messages, list):
        raise ValueError
    return [_message(message) for message in messages]


def _exchange(question: Any, context: Any, answer: Any) -> Chat:
    if isinstance(question, list) and isinstance(answer, list):
        return _chat(question + answer)
    asked = "\n\n".join(_text(part) for part in (question, context) if part)
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": _text(answer)}]


def _is_blank(column: str, cell: Any) -> bool:
    """Whether a cell is empty.

    In a table of mixed rows, each row leaves the others' columns empty.
    """
    if isinstance(cell, str):
        return not cell.strip() or (column in _CHATS and cell.strip() == "[]")
    return cell is None or cell == []


def _document(record: Any) -> Document:
    if record is None:
        return ""
    if isinstance(record, str):
        return _text(record)
    if not isinstance(record, dict):
        return _chat(record)
    record = {key.lower(): value for key, value in record.items()}
    columns = set(record)
    cells = {column: cell for column, cell in record.items() if not _is_blank(column, cell)}
    if isinstance(cells.get("text"), str):
        return _text(cells["text"])
    question, context, answer = (_first(cells, k) for k in (_QUESTIONS, _CONTEXTS, _ANSWERS))
    is_exchange = columns & {*_QUESTIONS, "input"} and columns & {*_ANSWERS}
    messages = _first(cells, _CHATS)
    text = _first(cells, _TEXTS)
    if messages is not None:
        chat = _chat(messages)
    elif is_exchange and (question, context, answer) != (None, None, None):
        chat = _exchange(question, context, "" if answer is None else answer)
    elif isinstance(text, str):
        return _text(text)
    elif _has_no_text(columns, cells):
        return ""
    else:
        raise ValueError
    instruction = cells.get("system")
    system = [{"role": "system", "content": _text(instruction)}] if instruction else []
    return chat if not chat or chat[0]["role"] == "system" else system + chat


def _has_no_text(columns: set[str], cells: dict[str, Any]) -> bool:
    """Whether a record has a text or chat column, but that column is empty."""
    whole = {"text", *_CHATS, *_TEXTS}
    known = columns & whole or columns & _COLUMNS
    return bool(known) and not known & cells.keys()


def _is_empty(document: Document) -> bool:
    if isinstance(document, str):
        return not document.strip()
    return not any(message["content"].strip() or message.get("tool_calls") for message in document)


def read_calibration(data: TextData, progress: Progress) -> list[Document]:
    """Return the texts and chats in the data, skipping empty ones."""
    records = read_records(data, _COLUMNS)
    documents = []
    for where, record in records:
        try:
            document = _document(record)
        except (ValueError, RecursionError):
            raise SourceError(f"{where} {_EXPECTED}") from None
        if not _is_empty(document):
            documents.append(document)
    if not documents:
        raise SourceError(f"{name_of(data)} holds no text to calibrate on")
    if empty := len(records) - len(documents):
        progress.note(f"Skipped {empty} of {len(records)} calibration records that have no text.")
    return documents
