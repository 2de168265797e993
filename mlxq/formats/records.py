"""The records of a data file, whichever of the usual forms it has."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxq.formats.text import MAX_TEXT_BYTES, over_limit, parse_json, read_text
from mlxq.runtime import SourceError

# Where it stands, for messages, and its value.
Record = tuple[str, Any]
_BYTES_FOR_A_ROW = 16


def _json_records(text: str, path: Path) -> list[Record]:
    """JSON Lines, or one document of any layout, under either name."""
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


def _table_records(text: str, path: Path, columns: set[str]) -> Iterator[Record]:
    """The header is the first row that names one of `columns`, with any usual separator."""
    lines = io.StringIO(text).readlines()
    headers = (
        (number, separator, f"{separator} " in line)
        for number, line in enumerate(lines[:20])
        for separator in ",;\t|"
        if columns & {cell.strip(' "\n').lower() for cell in line.split(separator)}
    )
    if (found := next(headers, None)) is None:
        raise SourceError(f"{path} needs a header row with a column such as text")
    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    rows = csv.reader(lines[found[0] :], delimiter=found[1], skipinitialspace=found[2], strict=True)
    try:
        names = [name.strip().lower() for name in next(rows)]
        for row in rows:
            where = f"{path}, line {found[0] + rows.line_num}"
            if any(cell.strip() for cell in row[len(names) :]):
                raise SourceError(f"{where} has more cells than the header; put quotes around text")
            if any(cell.strip() for cell in row):
                yield where, dict(zip(names, row + [""] * len(names), strict=False))
    except csv.Error as error:
        raise SourceError(f"{path}, line {found[0] + rows.line_num} is not CSV: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _parquet_records(path: Path, columns: set[str]) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SourceError(f"reading {path} needs pyarrow: `pip install 'mlxq[parquet]'`") from None
    try:
        file, size, number = pyarrow.parquet.ParquetFile(path), 0, 0
        names = file.schema_arrow.names
        kept = [name for name in names if name.lower() in columns] or names[:1]
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        own = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in kept]
        sizes = [chunk.total_uncompressed_size for chunk in own]
        if max(sum(sizes), _BYTES_FOR_A_ROW * file.metadata.num_rows) > MAX_TEXT_BYTES:
            raise over_limit(path)
        # A value that is stored once may stand in every row.
        for batch in file.iter_batches(min(1024, MAX_TEXT_BYTES // max([1, *sizes])), columns=kept):
            if (size := size + batch.nbytes) > MAX_TEXT_BYTES:
                raise over_limit(path)
            for row in batch.to_pylist():
                yield f"{path}, row {(number := number + 1)}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise SourceError(f"cannot read {path} as Parquet: {error}") from None


def read_records(path: Path, columns: set[str]) -> list[Record]:
    """The name tells the form, and any other file is one text. `columns` are those of any use."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return list(_parquet_records(path, columns))
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return list(_table_records(text, path, columns))
    # A pipe has no name to go by.
    looks_like_json = not suffix and text.lstrip().startswith(('{"', "[{"))
    if suffix in (".jsonl", ".ndjson", ".json") or looks_like_json:
        return _json_records(text, path)
    # Blank lines and trailing spaces differ between editors, and tell the model nothing.
    return [(str(path), "\n".join(line.rstrip() for line in text.split("\n") if line.strip()))]
