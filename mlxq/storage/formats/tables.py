"""Finding a language model's token embedding and output head, whatever its family calls them."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from mlxq.tensor.dtypes import raw_bytes
from mlxq.tensor.lazy import LazyTensor

_TABLES = ("embed_tokens", "wte", "tok_embeddings", "embed_in", "word_embeddings", "embeddings")
_HEADS = ("lm_head", "output", "embed_out")


def _shortest(names: Iterable[str], layers: tuple[str, ...]) -> str | None:
    """Find a matching layer outside the numbered blocks, which may contain a draft model's own."""
    paths = (name.split(".") for name in names if name.endswith(".weight"))
    matching = [
        p for p in paths if p[-2] in layers and not any(x.isdigit() or x == "mtp" for x in p)
    ]
    return min(map(".".join, matching), key=len, default=None)


def table_name(names: Iterable[str]) -> str | None:
    return _shortest(names, _TABLES)


def head_name(names: Iterable[str]) -> str | None:
    return _shortest(names, _HEADS)


def head_name_beside(table: str) -> str:
    """Return transformers' name for the head of a model that stores only this embedding."""
    if table.startswith("language_model."):
        return "language_model.lm_head.weight"
    return "lm_head.weight"


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal, within the rounding error of 16-bit floats."""
    if first is second or first.shape != second.shape:
        return first is second
    readers = first.open(), second.open()
    for span in first.spans():
        a, b = (read(*span) for read in readers)
        same = a.dtype == b.dtype and np.array_equal(raw_bytes(a), raw_bytes(b))
        if not same and not mx.allclose(a.astype(mx.float32), b.astype(mx.float32), 2**-8, 1e-7):
            return False
    return True
