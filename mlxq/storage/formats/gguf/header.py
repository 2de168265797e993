"""Reading a GGUF file's metadata and tensor offsets with the `gguf` package, within limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from mlxq.runtime import SourceError, size_text

MAX_HEADER_BYTES = 64_000_000
_MAX_ITEMS = 2_000_000


@dataclass(frozen=True)
class StoredTensor:
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    path: Path
    offset: int
    nbytes: int


class _BoundedReader(gguf.GGUFReader):
    """A reader with limits.

    The package itself trusts every count, and reads past the file's end.
    """

    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = offset + np.dtype(dtype).itemsize * int(count)
        if end > len(self.data):
            raise ValueError("it is truncated")
        if end > MAX_HEADER_BYTES and not hasattr(self, "data_offset"):
            raise ValueError(f"its header is over the limit of {size_text(MAX_HEADER_BYTES)}")
        # Use a plain view. Slicing a memmap is much slower, and a vocabulary needs a million
        # slices.
        values = np.ndarray(int(count), dtype, self.data, offset)
        return values.view(values.dtype.newbyteorder(override_order or self.byte_order))

    def _count(self, items: int) -> None:
        self._items += int(items)
        if self._items > _MAX_ITEMS:
            raise ValueError(f"its header has more than the limit of {_MAX_ITEMS} items")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            self._count(self._get(orig_offs + 4, np.uint64)[0])
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_fields(self, offs: int, count: int) -> Any:
        self._count(count + self.fields["GGUF.tensor_count"].contents())
        return super()._build_fields(offs, count)


def read_gguf(file: Path, data: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Read the header from `file`. `data` is the path of the whole file, once it is downloaded."""
    try:
        reader = _BoundedReader(file)
        if reader.byte_order != "I":
            raise ValueError("it is big-endian")
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, OSError, RecursionError, OverflowError) as error:
        raise SourceError(f"cannot read {data} as GGUF: {error}; download it again") from None
    tensors = {}
    for t in reader.tensors:
        shape = tuple(t.shape[::-1].tolist())
        tensors[t.name] = StoredTensor(t.tensor_type, shape, data, t.data_offset, t.n_bytes)
    return metadata, tensors
