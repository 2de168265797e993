"""Checking, in bounded memory, that a stock loader reads the same tensors as mlxq."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.model.arch.graph import Graph
from mlxq.model.arch.stock import Loader, StockWeight, sampled_rows, stock_weights, thinned_weights
from mlxq.quality.layers import read_spans
from mlxq.runtime import MlxqError, Progress, SourceError, blaming, some_of
from mlxq.tensor.dtypes import raw_bytes
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import kind_of

# Tensors with up to this many values are always compared in full.
_SMALL = 1 << 16
# Above this many bytes, the loader gets only a few rows of a tensor that it just renames or stacks.
_THINNED = 1 << 24
# If the loader fails on those rows, it reads the whole tensor, up to this size.
_READABLE = 1 << 28
# The tolerance for values that the two sides round to 16 bits at different steps.
_ROUNDING = 2.0**-6


class NotLoadable(SourceError):
    """The stock loader cannot load the files, so there is nothing to compare."""


class Difference(MlxqError):
    """The stock loader loads the files, but gets a different model from them."""


def _sample(tensors: Mapping[str, LazyTensor], streamed: Collection[str]) -> list[str]:
    """Choose all small tensors, and the first and the last of each pattern of large ones."""
    patterns = defaultdict(list)
    for name, tensor in tensors.items():
        pattern = name if tensor.size <= _SMALL else kind_of(name)
        scheme = tensor.encoding and tensor.encoding.scheme
        patterns[pattern, tensor.shape, tensor.dtype, scheme, name in streamed].append(name)
    return [name for same in patterns.values() for name in dict.fromkeys((same[0], same[-1]))]


def _rows_of(tensor: LazyTensor) -> list[int] | None:
    """Return the rows to compare of each matrix, or None to compare the whole tensor."""
    by_rows = tensor.size > _SMALL and len(tensor.shape) in (2, 3)
    is_tall = by_rows and tensor.rows <= 1024 * tensor.shape[-2]
    return sampled_rows(tensor.shape[-2]) if is_tall else None


def _matrices_of(tensor: LazyTensor, is_remote: bool) -> list[int]:
    """Return the matrices of a stack to compare. Each one of a streamed source takes requests."""
    count = tensor.rows // tensor.shape[-2]
    return sampled_rows(count)[-3:] if is_remote else list(range(count))


def _our_values(tensor: LazyTensor, rows: list[int] | None, is_remote: bool) -> mx.array:
    if rows is None:
        return tensor.read()
    tops = [number * tensor.shape[-2] for number in _matrices_of(tensor, is_remote)]
    return read_spans(tensor.open(), [(top + row, top + row + 1) for top in tops for row in rows])


def read_compared_values(ours: Mapping[str, LazyTensor], streamed: Collection[str]) -> None:
    """Read every value of a streamed source that `compare_with_stock` compares, and discard it."""
    for name in _sample(ours, streamed):
        mx.eval(_our_values(ours[name], _rows_of(ours[name]), is_remote=True))


def _as_numpy(array: mx.array) -> np.ndarray:
    if array.dtype != mx.bfloat16:
        return np.array(array)
    # Widen with numpy, which avoids an MLX evaluation for each of many small tensors.
    halves = raw_bytes(array).view(np.uint16).reshape(array.shape)
    return np.array(halves.astype(np.uint32) << 16).view(np.float32)


def _check_values(
    name: str, ours: np.ndarray, stock: np.ndarray, packed: bool, exact: bool
) -> None:
    ours = ours.reshape(stock.shape)
    if np.array_equal(ours, stock):
        return
    ours = ours.astype(np.float64)
    stock = stock.astype(np.float64)
    gaps = np.abs(ours - stock)
    size = np.abs(ours)
    # A bias can be as large as the largest weight, and its rounding error scales with it.
    if packed:
        size = size.max(-1, keepdims=True)
    if exact or not (gaps <= _ROUNDING * size + 1e-7).all():
        raise Difference(f"{name} differs by up to {gaps.max():.3g}")


def check_shapes(ours: Mapping[str, LazyTensor], stock: Mapping[str, StockWeight]) -> None:
    for name in sorted(ours.keys() | stock.keys()):
        stock_shape = stock[name].shape if name in stock else "nothing"
        our_shape = ours[name].shape if name in ours else "nothing"
        if stock_shape != our_shape:
            raise Difference(f"for {name} it has {stock_shape}, and mlxq has {our_shape}")


def stock_code() -> AbstractContextManager[None]:
    return blaming(NotLoadable, "its loader fails")


def _thinned(
    load: Loader,
    folder: Path,
    ours: Mapping[str, LazyTensor],
    sources: Mapping[str, set[str]],
    scratch: Path | None,
) -> dict[str, StockWeight]:
    """Load files with only a few rows of each tensor, and return those that load correctly."""
    try:
        with stock_code():
            loaded = thinned_weights(load, folder, ours, set().union(*sources.values()), scratch)
    except NotLoadable:  # The model's `sanitize` depends on the tensors' shapes.
        return {}
    shapes = {
        k: (*ours[k].shape[:-2], len(_rows_of(ours[k]) or ()), ours[k].width) for k in sources
    }
    return {k: loaded[k] for k in sources if k in loaded and loaded[k].shape == shapes[k]}


def compare_with_stock(
    load: Loader,
    folder: Path,
    ours: Mapping[str, LazyTensor],
    streamed: Mapping[str, set[str]],
    progress: Progress,
    exact: bool = False,
    fp8: bool = False,
    is_remote: bool = False,
    scratch: Path | None = None,
) -> int:
    """Check that the stock loader gets `ours` from a folder.

    Only one tensor is in memory at a time. A large tensor is read whole only if a conversion also
    holds it whole.

    Args:
        streamed: For each tensor in `ours` that is read by rows, the stored tensors that it comes
            from.
        exact: Allow no rounding differences.
        fp8: The files hold FP8, which only some architectures of the library decode.
        is_remote: The files have only the values that `read_compared_values` reads.
        scratch: The folder for temporary files, instead of the system's.

    Returns:
        The number of tensors whose values were compared.

    Raises:
        NotLoadable: The loader fails.
        Difference: The loader gets different names, shapes or values.
    """
    with stock_code():
        stock = stock_weights(load, folder, ours)
    if fp8 and not Graph({}, {name: w.arrays[0] for name, w in stock.items()}).decodes_fp8:
        raise NotLoadable("its loader does not decode FP8")
    check_shapes(ours, stock)
    names = _sample(ours, streamed)
    stock = {name: stock[name] for name in names}
    large = [k for k in names if k in streamed and stock[k].nbytes > _THINNED and _rows_of(ours[k])]
    sources = {name: streamed[name] for name in large if streamed[name]}
    thin = _thinned(load, folder, ours, sources, scratch) if sources else {}
    unread = [name for name in large if name not in thin and stock[name].nbytes > _READABLE]
    for name in names:
        weight = stock.pop(name)
        tensor = ours[name]
        rows = _rows_of(ours[name])
        packed = weight.arguments is not None
        # If the loader quantizes a tensor that it has computed, we would only measure its rounding
        # error.
        if name in unread or (packed and not (tensor.encoding and tensor.encoding.scheme)):
            continue
        with stock_code():
            values = _as_numpy(thin[name].values() if name in thin else weight.values(rows))
        del weight
        if rows is not None:
            values = values.reshape(-1, *values.shape[-2:])[_matrices_of(tensor, is_remote)]
        _check_values(name, _as_numpy(_our_values(tensor, rows, is_remote)), values, packed, exact)
    if unread:
        progress.note(
            f"For {some_of(unread)}, only the shape is verified: the stock loader would have to "
            "read too much at once."
        )
    return len(names) - len(unread)
