"""Queries with passages to rank, read from a user's records or cut from plain text."""

from typing import Any, NamedTuple

import numpy as np

from mlxq.runtime import SourceError
from mlxq.storage.formats.records import TextData, name_of, read_records

_QUERIES = ("query", "question", "anchor")
_PASSAGES = (
    *("passages", "documents", "passage", "document", "answer", "context"),
    *("positive", "negative", "positives", "negatives", "pos", "neg"),
)
_PASSAGE_WORDS = 48
_QUERY_WORDS = 8
_CANDIDATES = 6


class Query(NamedTuple):
    text: str
    passages: list[str]


def queries_from_text(text: str, most: int) -> list[Query]:
    """Cut queries of a few words from a text. Each query's passages are the text around it."""
    words = text.split()
    if len(words) < _PASSAGE_WORDS * _CANDIDATES:  # Some writing systems use no spaces.
        words = [word[i : i + 4] for word in words for i in range(0, len(word), 4)]
    if len(words) < 2 * _PASSAGE_WORDS:
        raise SourceError("the text is too short to cut queries and passages out of")
    count = min(most, len(words) // _PASSAGE_WORDS)
    queries = []
    ring = words + words[:_PASSAGE_WORDS]
    for start in np.linspace(0, len(words), count, endpoint=False).astype(int):
        # Make close competitors, like those that a search would find. Each has one end of the
        # query.
        shifts = (3, 5, 7, *(kept - _PASSAGE_WORDS for kept in (5, 3, 1)))
        firsts = [(start + shift) % len(words) for shift in shifts]
        passages = [" ".join(ring[first : first + _PASSAGE_WORDS]) for first in firsts]
        queries.append(Query(" ".join(ring[start : start + _QUERY_WORDS]), passages))
    return queries


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    return [item.strip() for item in items if isinstance(item, str) and item.strip()]


def read_queries(data: TextData, most: int) -> list[Query]:
    """Read at most `most` queries, combining records that share a query. Plain text is cut up."""
    by_query: dict[str, list[str]] = {}
    running = []
    for where, record in read_records(data, {"text", *_QUERIES, *_PASSAGES}):
        row = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
        asked = [text for key in _QUERIES for text in _texts(row.get(key))]
        passages = [text for key in (*_PASSAGES, "text") for text in _texts(row.get(key))]
        if asked and passages:
            by_query.setdefault(asked[0], []).extend(passages)
        elif isinstance(record, str) or (not asked and "text" in row):
            running += passages or _texts(record)
        elif not (row.keys() & {*_QUERIES} and row.keys() & {*_PASSAGES, "text"}):
            # If both columns exist, the record just has an empty cell, and is skipped.
            raise SourceError(f'{where} needs "text", or a "query" with "passages" or a "passage"')
    if not (by_query or running):
        raise SourceError(f"{name_of(data)} has no records")
    if not by_query:
        return queries_from_text(" ".join(running), most)
    if running:
        raise SourceError(f"{name_of(data)} mixes queries with plain text; keep one of the two")
    queries = [Query(text, list(dict.fromkeys(passages))) for text, passages in by_query.items()]
    places = np.linspace(0, len(queries) - 1, min(most, len(queries))).round().astype(int)
    # A query with too few passages to rank also gets those of the next queries.
    padded = []
    for place in places:
        following = (queries[(place + i) % len(queries)].passages[0] for i in range(1, _CANDIDATES))
        text, passages = queries[place]
        padded.append(
            Query(
                text,
                list(dict.fromkeys([*passages, *following][: max(len(passages), _CANDIDATES)])),
            )
        )
    return padded
