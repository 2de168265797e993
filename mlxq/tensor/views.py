"""Lazy tensors that reorder another tensor's values. They keep its codes if possible."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter

import mlx.core as mx
import numpy as np

from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor, RowReader, StoredRows, stored_codes, widest_encoding
from mlxq.tensor.quantized import QuantizedTensor, join_rows, with_parts

# Rows at most this far apart are read together. That is enough to span an attention head.
_LONGEST_STEP = 256


def taking_rows(tensor: LazyTensor, order: np.ndarray) -> LazyTensor:
    """Select the rows `order` from each matrix."""
    height = tensor.shape[-2]
    count = len(order)

    def runs(start: int, stop: int) -> Iterator[tuple[tuple[int, int], mx.array]]:
        """Yield spans to read, and the rows to take of each."""
        wanted = np.arange(start, stop)
        rows = wanted // count * height + order[wanted % count]
        for run in np.split(rows, np.flatnonzero(np.abs(np.diff(rows)) > _LONGEST_STEP) + 1):
            yield (int(run.min()), int(run.max()) + 1), mx.array(run - run.min(), mx.int32)

    def open_() -> RowReader:
        read = tensor.open()
        return lambda *span: mx.concatenate([read(*run)[rows] for run, rows in runs(*span)])

    def read_codes(start: int, stop: int) -> QuantizedTensor:
        pieces = [
            _changed(stored_codes(tensor, *run), itemgetter(rows))
            for run, rows in runs(start, stop)
        ]
        return join_rows(pieces, (stop - start, tensor.width))

    encoding = tensor.encoding
    if encoding and encoding.read:
        encoding = replace(encoding, read=read_codes)
    shape = *tensor.shape[:-2], count, tensor.width
    if tensor.stored and count and (np.diff(order) == 1).all():
        tops = [(tensor.stored, top + int(order[0])) for top in range(0, tensor.rows, height)]
        return LazyTensor(shape, tensor.dtype, StoredRows.of_matrices(count, tops), encoding)
    return LazyTensor(shape, tensor.dtype, open_, encoding)


def _changed(rows: QuantizedTensor, change: Callable[[mx.array], mx.array]) -> QuantizedTensor:
    return with_parts(rows, (rows.shape[0], rows.shape[1]), change)


def with_column_blocks(tensor: LazyTensor, order: np.ndarray) -> LazyTensor:
    """Split the columns into `len(order)` equal blocks, and reorder the blocks."""

    def reordered(rows: mx.array, _: int = 0) -> mx.array:
        if rows.shape[1] == 1:  # One scale for the whole row.
            return rows
        return rows.reshape(len(rows), len(order), -1)[:, mx.array(order, mx.int32)].flatten(1)

    encoding = tensor.encoding
    if encoding and encoding.read and tensor.width // len(order) % encoding.group_size == 0:
        encoding = replace(encoding, read=lambda *s: _changed(stored_codes(tensor, *s), reordered))
    else:
        encoding = widest_encoding([tensor])
    return replace(tensor.map(reordered), encoding=encoding)


def transposed(tensor: LazyTensor) -> LazyTensor:
    """Transpose each matrix of a stack, holding at most two of them in memory."""
    *count, height, width = tensor.shape

    def open_() -> RowReader:
        read = tensor.open()

        @lru_cache(maxsize=2)
        def matrix(number: int) -> mx.array:
            return evaluated(read(number * height, (number + 1) * height))

        def columns(start: int, stop: int) -> mx.array:
            numbers = range(start // width, -(-stop // width))
            parts = (matrix(n)[:, max(start - n * width, 0) : stop - n * width] for n in numbers)
            return mx.concatenate([evaluated(mx.contiguous(part.T)) for part in parts])

        return columns

    if encoding := widest_encoding([tensor]):
        encoding = replace(encoding, obstacle="its groups run along the outputs")
    return LazyTensor((*count, width, height), tensor.dtype, open_, encoding)


@dataclass(frozen=True)
class _OpenMatrix:
    whole: LazyTensor
    number: int

    def __call__(self) -> RowReader:
        read = self.whole.open()
        top = self.number * self.whole.shape[1]
        return lambda start, stop: read(top + start, top + stop)


def unstacked(whole: LazyTensor) -> list[LazyTensor]:
    """Split a stack into its matrices. `restacked` can recover the stack with its codes."""
    shape = whole.shape[1:]
    encoding = widest_encoding([whole])
    openers = (_OpenMatrix(whole, number) for number in range(whole.shape[0]))
    return [LazyTensor(shape, whole.dtype, open_, encoding) for open_ in openers]


def restacked(parts: Sequence[LazyTensor]) -> LazyTensor | None:
    """If these are all the matrices of one stack in order, return that stack."""
    first = parts[0].open
    if not isinstance(first, _OpenMatrix):
        return None
    openers = [_OpenMatrix(first.whole, number) for number in range(first.whole.shape[0])]
    return first.whole if [part.open for part in parts] == openers else None
