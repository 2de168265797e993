"""Reading the records of a data file in any of the supported formats."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlxq.runtime import SourceError
from mlxq.storage.formats.text import MAX_TEXT_BYTES, over_limit, parse_json, read_text

# A record's location, for error messages, and its value.
Record = tuple[str, Any]
# A file, or the records themselves: strings, chats, or JSON Lines rows.
TextData = Path | Sequence[Any]
_BYTES_FOR_A_ROW = 16
_SEPARATORS = ",;\t|"
# A separator that never occurs in text, so that lines are not split.
_NO_SEPARATOR = "\0"
# What pandas, R, spreadsheets and databases write into a cell that has no value.
_MISSING_CELLS = {"NaN", "nan", "NA", "<NA>", "#N/A", "NULL"}


def cleaned(value: Any, where: str) -> Any:
    """Return a record's value with each NaN replaced by None, and bytes decoded to text."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, list | tuple):
        return [cleaned(item, where) for item in value]
    if isinstance(value, dict):
        # An image or audio column of a dataset stores a whole file under the key "bytes".
        return {key: cleaned(item, where) for key, item in value.items() if key != "bytes"}
    if isinstance(value, bytes):
        try:
            return value.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SourceError(f"{where} has bytes that are not UTF-8 ({error.reason})") from None
    return value


def _json_records(text: str, path: Path) -> list[Record]:
    """Read JSON Lines or a single JSON document, whichever extension the file has."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    try:
        first = json.loads(lines[0][1]) if lines[1:] else None
    except (ValueError, RecursionError):
        first = None
    if first is None and lines and (not lines[1:] or lines[0][1].strip()[-1] != "}"):
        document = parse_json(text, path)
        is_chat = isinstance(document, list) and all(
            isinstance(item, dict) and {"role", "from"} & item.keys() for item in document
        )
        if isinstance(document, list) and not is_chat:
            return [(f"{path}, item {n}", record) for n, record in enumerate(document, 1)]
        return [(f"{path}, line {lines[0][0]}", document)]
    places = [(f"{path}, line {number}", line) for number, line in lines]
    return [(where, parse_json(line, where)) for where, line in places]


def _find_header(lines: list[str], path: Path, columns: set[str]) -> tuple[int, str]:
    """Return the line number and separator of the first line that names one of `columns`."""
    for number, line in enumerate(lines[:20]):
        # With only one column, treat commas as text. Only a writer that separates by commas would
        # have quoted them.
        for separator in (_NO_SEPARATOR, *_SEPARATORS):
            if columns & {cell.strip(' "\n').lower() for cell in line.split(separator)}:
                return number, separator
    raise SourceError(f"{path} needs a header row with a column such as text")


def _table_records(text: str, path: Path, columns: set[str]) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    header, separator = _find_header(lines, path, columns)
    is_spaced = f"{separator} " in lines[header]
    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    rows = csv.reader(lines[header:], delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        names = [name.strip().lower() for name in next(rows)]
        for row in rows:
            where = f"{path}, line {header + rows.line_num}"
            if any(cell.strip() for cell in row[len(names) :]):
                raise SourceError(f"{where} has more cells than the header; put quotes around text")
            cells = ["" if cell.strip() in _MISSING_CELLS else cell for cell in row]
            if any(cell.strip() for cell in cells):
                yield where, dict(zip(names, cells + [""] * len(names), strict=False))
    except csv.Error as error:
        raise SourceError(f"{path}, line {header + rows.line_num} is not CSV: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _parquet_records(path: Path, columns: set[str]) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SourceError(f"reading {path} needs pyarrow: `pip install 'mlxq[parquet]'`") from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        size = 0
        number = 0
        names = file.schema_arrow.names
        kept = [name for name in names if name.lower() in columns] or names[:1]
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        kept_chunks = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in kept]
        sizes = [chunk.total_uncompressed_size for chunk in kept_chunks]
        if max(sum(sizes), _BYTES_FOR_A_ROW * file.metadata.num_rows) > MAX_TEXT_BYTES:
            raise over_limit(path)
        # Parquet can store a value once for many rows, so the decoded size may be much larger.
        for batch in file.iter_batches(min(1024, MAX_TEXT_BYTES // max([1, *sizes])), columns=kept):
            size += batch.nbytes
            if size > MAX_TEXT_BYTES:
                raise over_limit(path)
            for row in batch.to_pylist():
                number += 1
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise SourceError(f"cannot read {path} as Parquet: {error}") from None


def _stored_records(path: Path, columns: set[str]) -> Iterable[Record]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return _parquet_records(path, columns)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _table_records(text, path, columns)
    # A pipe has no file extension.
    looks_like_json = not suffix and text.lstrip().startswith(('{"', "[{"))
    if suffix in (".jsonl", ".ndjson", ".json") or looks_like_json:
        return _json_records(text, path)
    # Blank lines and trailing spaces vary between editors, and do not help calibration.
    return [(str(path), "\n".join(line.rstrip() for line in text.split("\n") if line.strip()))]


def name_of(data: TextData) -> str:
    """Return the name to use for this data in messages."""
    return str(data) if isinstance(data, Path) else "the calibration list"


def read_records(data: TextData, columns: set[str]) -> list[Record]:
    """Read a file in the format that its extension indicates. Any other file is a single text.

    Args:
        columns: The names of the columns that the caller uses.
    """
    if isinstance(data, Path):
        records = _stored_records(data, columns)
    else:
        records = [(f"{name_of(data)}, item {number}", item) for number, item in enumerate(data)]
    return [(where, cleaned(value, where)) for where, value in records]
