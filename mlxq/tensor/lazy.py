"""Tensors that are read on demand, a run of rows at a time, and never cached."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxq.runtime.streams import chunk_elements, evaluated, even_runs, pipelined
from mlxq.tensor.dtypes import raw_bytes
from mlxq.tensor.quantized import QuantizedTensor, join_rows, with_parts
from mlxq.tensor.scheme import Scheme

# (start, stop) -> [stop - start, width]. Every axis but the last counts as rows.
RowReader = Callable[[int, int], mx.array]
CodeReader = Callable[[int, int], QuantizedTensor]
Span = tuple[int, int]
Rows = TypeVar("Rows")
Result = TypeVar("Result")

# More values than this are read into MLX's own buffer, since `mx.array` holds the GIL as it copies.
_MOST_COPIED = 1 << 18


@dataclass(frozen=True)
class Encoding:
    """How an already quantized source stores a tensor.

    Attributes:
        scheme, read: Set if MLX can store the codes unchanged.
        obstacle: If the values are not on a grid shared by neighbouring columns, the reason why.
        is_float: The encoding is precise enough to be treated like a float source.
        scaled_rows: The number of rows that share one NVFP4 per-matrix scale, if there are any.
        scale_name: The loader's name for that scale, if the layer is known to support one.
    """

    name: str
    bits: int
    group_size: int
    scheme: Scheme | None = None
    read: CodeReader | None = None
    obstacle: str = ""
    is_float: bool = False
    scaled_rows: int = 0
    scale_name: str = ""


@dataclass(frozen=True)
class StoredRows:
    """The `open` of a tensor whose values are in files as they are, so reading needs no device.

    Attributes:
        fill: Takes bytes [rows, bytes of a row] to overwrite, and the number of the first row.
    """

    width: int
    dtype: mx.Dtype
    fill: Callable[[np.ndarray, int], None]

    def __call__(self) -> RowReader:
        return self._read

    def _read(self, start: int, stop: int) -> mx.array:
        shape = stop - start, self.width
        if math.prod(shape) > _MOST_COPIED:
            rows = mx.zeros(shape, self.dtype, stream=mx.cpu)
            self.fill(raw_bytes(rows).reshape(len(rows), -1), start)
            return rows
        words = np.zeros(shape, f"u{self.dtype.size}")
        if words.size:
            self.fill(words.view(np.uint8), start)
        return mx.array(words).view(self.dtype, stream=mx.cpu)

    @classmethod
    def of_matrices(cls, height: int, tops: Sequence[tuple["StoredRows", int]]) -> "StoredRows":
        """Stack matrices of this height, each given by a tensor and its first row there."""

        def fill(rows: np.ndarray, start: int) -> None:
            for number, first, last in _by_matrix(height, start, start + len(rows)):
                stored, top = tops[number]
                place = number * height - start
                stored.fill(rows[place + first : place + last], top + first)

        return replace(tops[0][0], fill=fill)


def _by_matrix(height: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Split a span of a stack's rows. Yield each matrix's number, and its own span."""
    for number in range(start // height, -(-stop // height)):
        yield number, max(start - number * height, 0), min(stop - number * height, height)


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A shape and a way to read the values. Values are floats, even if the source stores codes.

    `open` does any work that needs the whole tensor, and returns a reader that any thread can
    call. Dropping the reader frees the memory.
    """

    shape: tuple[int, ...]
    dtype: mx.Dtype
    open: Callable[[], RowReader]
    encoding: Encoding | None = None

    @classmethod
    def computed(
        cls, shape: tuple[int, ...], dtype: mx.Dtype, compute: Callable[[], mx.array]
    ) -> "LazyTensor":
        def open_() -> RowReader:
            rows = evaluated(mx.contiguous(compute().reshape(math.prod(shape[:-1]), -1)))
            return lambda start, stop: rows[start:stop]

        return cls(shape, dtype, open_)

    @classmethod
    def of(cls, array: mx.array) -> "LazyTensor":
        return cls.computed(array.shape, array.dtype, lambda: array)

    @classmethod
    def of_codes(
        cls, shape: tuple[int, ...], dtype: mx.Dtype, name: str, scheme: Scheme, read: CodeReader
    ) -> "LazyTensor":
        """Wrap packed codes. `dtype` is the model's type, but values are read as exact float32."""
        encoding = Encoding(name, scheme.bits, scheme.group_size, scheme, read)
        return cls(shape, dtype, lambda: lambda *span: read(*span).dequantize(), encoding)

    @classmethod
    def of_rows(
        cls, rows: QuantizedTensor, shape: tuple[int, ...], dtype: mx.Dtype
    ) -> "LazyTensor":
        """Wrap a matrix of codes that is in memory."""

        def read(start: int, stop: int) -> QuantizedTensor:
            return with_parts(rows, (stop - start, shape[-1]), lambda x: x[start:stop])

        return cls.of_codes(shape, dtype, "MLX", rows.scheme, read)

    @property
    def stored(self) -> StoredRows | None:
        """Its rows in files, unless the files have another type than the tensor claims."""
        stored = self.open if isinstance(self.open, StoredRows) else None
        return stored if stored and stored.dtype == self.dtype else None

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> mx.array:
        if self.size == 0:
            return mx.zeros(self.shape, self.dtype)
        return self.open()(0, self.rows).reshape(self.shape)

    def spans(self, elements: int | None = None, least_rows: int = 1) -> Iterator[tuple[int, int]]:
        """Yield equal runs of rows with about `elements` values each.

        No run crosses two matrices.
        """
        height = self.shape[-2] if len(self.shape) == 3 and self.width >= 16 else self.rows
        if self.size:
            most = max(least_rows, (elements or chunk_elements()) // self.width)
            runs = even_runs(height, math.ceil(height / most))
            for top in range(0, self.rows, height):
                yield from ((top + run.start, top + run.stop) for run in runs)

    def map_spans(
        self, work: Callable[[Span, mx.array], Result], spans: Iterable[Span]
    ) -> Iterator[Result]:
        """Yield `work(span, its rows)` for each span, as `pipelined` does."""
        read = self.open()
        return pipelined(lambda span: read(*span), work, spans, bool(self.stored))

    def map(self, change: Callable[[mx.array, int], mx.array]) -> "LazyTensor":
        """Apply `change(rows, number of the first row)` to the tensor as it is read."""

        def open_() -> RowReader:
            read = self.open()
            return lambda start, stop: change(read(start, stop), start)

        return replace(self, open=open_)


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Stack tensors of equal shape on a new first axis. Each part is read independently."""
    first = parts[0]
    height = parts[0].rows

    def across(read: Callable[[LazyTensor, int, int], Rows], start: int, stop: int) -> list[Rows]:
        return [read(parts[number], *span) for number, *span in _by_matrix(height, start, stop)]

    def read_values(start: int, stop: int) -> mx.array:
        return mx.concatenate(across(lambda part, *span: part.open()(*span), start, stop))

    def read_codes(start: int, stop: int) -> QuantizedTensor:
        return join_rows(across(stored_codes, start, stop), (stop - start, first.width))

    encoding = widest_encoding(parts)
    schemes = {part.encoding and part.encoding.scheme for part in parts}
    scheme = schemes.pop() if len(schemes) == 1 else None
    if encoding and scheme:
        encoding = replace(encoding, scheme=scheme, read=read_codes)
    shape = len(parts), *first.shape
    stored = [(part.stored, 0) for part in parts if part.stored and part.dtype == first.dtype]
    if len(stored) == len(parts):
        return LazyTensor(shape, first.dtype, StoredRows.of_matrices(height, stored), encoding)
    return LazyTensor(shape, first.dtype, lambda: read_values, encoding)


def stored_codes(tensor: LazyTensor, start: int, stop: int) -> QuantizedTensor:
    assert tensor.encoding and tensor.encoding.read, "only for tensors whose codes MLX can hold"
    return tensor.encoding.read(start, stop)


def widest_encoding(parts: Sequence[LazyTensor]) -> Encoding | None:
    """Return the encoding for a tensor computed from `parts`: their widest, without any codes."""
    encodings = [part.encoding for part in parts if part.encoding]
    if not encodings:
        return None
    widest = max(encodings, key=lambda encoding: (encoding.bits, encoding.scaled_rows))
    obstacle = max(encoding.obstacle for encoding in encodings)
    return replace(widest, scheme=None, read=None, obstacle=obstacle, scale_name="")
