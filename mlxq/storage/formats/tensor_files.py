"""safetensors files as lazy tensors.

`mx.load` reads each tensor whole, caches it, and rejects files with float64. So the `safetensors`
library only validates the header here, and rows are read directly from their offsets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import numpy as np
from safetensors import SafetensorError, safe_open

from mlxq.runtime import SourceError
from mlxq.tensor.lazy import LazyTensor, StoredRows

# Takes a byte offset within a tensor and a count, and returns those bytes.
ByteReader = Callable[[int, int], np.ndarray]

# The metadata key that marks a `--statistics` file.
STATISTICS_KEY = "mlxq.statistics"
DTYPES = {"BOOL": mx.bool_, "F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}
DTYPES |= {"U8": mx.uint8, "U16": mx.uint16, "U32": mx.uint32, "U64": mx.uint64}
DTYPES |= {"I8": mx.int8, "I16": mx.int16, "I32": mx.int32, "I64": mx.int64}
# For each type that MLX cannot compute with: its stored size, the type to read it as, and its
# decoder.
_DECODED = {
    "F64": (8, mx.float32, lambda raw: mx.array(raw.view(np.float64), mx.float32)),
    "F8_E4M3": (1, mx.bfloat16, lambda raw: mx.from_fp8(mx.array(raw), mx.float32)),
    "F8_E5M2": (1, mx.bfloat16, lambda raw: mx.array(raw.astype(np.uint16) << 8).view(mx.float16)),
    "F8_E8M0": (1, mx.float32, lambda raw: mx.array(raw.astype(np.uint32) << 23).view(mx.float32)),
}


@dataclass(frozen=True)
class Entry:
    """A tensor in a file. If the file is not on disk, it has a reader instead of a path."""

    dtype: str
    shape: tuple[int, ...]
    path: Path | None = None
    offset: int = 0
    reader: ByteReader | None = field(default=None, compare=False)

    @property
    def itemsize(self) -> int:
        if self.dtype not in DTYPES and self.dtype not in _DECODED:
            raise SourceError(f"{self.path} has {self.dtype} tensors, which mlxq can't read")
        return DTYPES[self.dtype].size if self.dtype in DTYPES else _DECODED[self.dtype][0]

    @property
    def is_fp8(self) -> bool:
        return self.dtype in ("F8_E4M3", "F8_E5M2")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def _fill(self, rows: np.ndarray, start: int) -> None:
        """Read rows of bytes. Without a file, they stay as they are."""
        offset = start * rows.shape[1]
        if self.reader:
            rows[:] = self.reader(offset, rows.size).reshape(rows.shape)
        elif self.path:
            _read_into(rows.reshape(-1), self.path, self.offset + offset)

    def lazy(self) -> LazyTensor:
        width = self.shape[-1] if self.shape else 1
        row_bytes = width * self.itemsize
        if self.dtype in DTYPES:
            dtype = DTYPES[self.dtype]
            return LazyTensor(self.shape, dtype, StoredRows(width, dtype, self._fill))
        _, dtype, decode = _DECODED[self.dtype]

        def read(start: int, stop: int) -> mx.array:
            raw = np.zeros((stop - start, row_bytes), np.uint8)
            self._fill(raw, start)
            return decode(raw).astype(dtype)

        return LazyTensor(self.shape, dtype, lambda: read)


def _read_into(data: np.ndarray, path: Path, offset: int) -> None:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            complete = file.readinto(data.data) == len(data)
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    if not complete:
        raise SourceError(f"{path} is truncated; download it again")


def read_bytes(path: Path, offset: int, count: int) -> np.ndarray:
    data = np.empty(count, np.uint8)
    _read_into(data, path, offset)
    return data


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            described = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise SourceError(
            f"{path} is truncated or not a safetensors file ({error}); download it again"
        ) from None
    # The library has checked that the tensors follow the header without gaps.
    offset = 8 + int.from_bytes(read_bytes(path, 0, 8).tobytes(), "little")
    entries = {}
    for name, (dtype, shape) in described.items():
        entries[name] = Entry(dtype, shape, path, offset)
        offset += entries[name].nbytes
    return entries


def read_metadata(path: Path) -> dict[str, str]:
    """Return a valid file's metadata."""
    with safe_open(path, "np") as file:
        return file.metadata() or {}


def holds_statistics(path: Path) -> bool:
    """Whether this is a `--statistics` file. False if it is damaged or not downloaded."""
    try:
        with safe_open(path, "np") as file:
            return STATISTICS_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False
