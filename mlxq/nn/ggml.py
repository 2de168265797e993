"""An embedding table that stays in GGML's blocks."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.runtime import OptionError, choices
from mlxq.runtime.streams import bulk_elements
from mlxq.tensor.ggml import CODECS

_PLAIN = "f32"


class GGMLEmbedding(nn.Module):
    """An embedding that looks up packed rows, and dequantizes only those rows to float32.

    Args:
        rows: uint8 [vocabulary, bytes per row], as in a GGUF file. For `f32`, floats also work.
        encoding: `q4_0`, `q4_1`, `q5_0`, `q5_1`, `q8_0`, `q4_k`, `q5_k`, `q6_k` or `f32`, in any
            case, or the `gguf` package's enum member.

    Raises:
        OptionError: The encoding is unknown, or the rows are not whole blocks of it.

    Example:
        >>> GGMLEmbedding(mx.zeros((10, 144), mx.uint8), "q4_k")(mx.array([[1, 2]])).shape
        (1, 2, 256)
    """

    def __init__(self, rows: Any, encoding: Any) -> None:
        super().__init__()
        given = str(getattr(encoding, "name", encoding))
        self.encoding = _PLAIN if given.lower() == "float32" else given.lower()
        if self.encoding not in (*CODECS, _PLAIN):
            known = choices([*CODECS, _PLAIN])
            raise OptionError(f"unknown encoding {given!r}; choose from {known}")
        rows = mx.array(rows)
        codec = CODECS.get(self.encoding)
        if codec is None and rows.dtype == mx.float32 and rows.ndim:
            rows = rows.view(mx.uint8)
        values, size = (codec.block_values, codec.block_bytes) if codec else (1, 4)
        if rows.dtype != mx.uint8 or rows.ndim != 2 or not rows.size or rows.shape[1] % size:
            raise OptionError(
                f"{self.encoding} rows must be uint8 [vocabulary, a multiple of {size} bytes], "
                f"not {rows.dtype} {rows.shape}"
            )
        self.weight = rows
        self.num_embeddings = len(rows)
        self.dims = rows.shape[1] // size * values
        self.freeze()

    def _decode(self, rows: mx.array) -> mx.array:
        codec = CODECS.get(self.encoding)
        return codec.dequantize(rows) if codec else rows.view(mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        if x.size == 0:
            return mx.zeros((*x.shape, self.dims))
        return self._decode(self.weight[x.flatten()]).reshape(*x.shape, self.dims)

    def as_linear(self, x: mx.array) -> mx.array:
        """Multiply `x` by the table's transpose, as a tied output layer does."""
        step = max(1, bulk_elements() // self.dims)
        runs = (self.weight[start : start + step] for start in range(0, self.num_embeddings, step))
        return mx.concatenate([x @ self._decode(rows).astype(x.dtype).T for rows in runs], -1)

    def to_float(self) -> nn.Module:
        """Return an `nn.Embedding` with the whole table in float32."""
        layer = nn.Embedding(self.num_embeddings, self.dims)
        return layer.update({"weight": self._decode(self.weight)})

    def _extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.dims}, encoding={self.encoding}"
