"""The arithmetic of merging. Merged values are float32, so that small updates are preserved."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.runtime.linalg import leading_column_basis, leading_singular_basis
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor, RowReader, widest_encoding


def _changed(weight: LazyTensor, change: Callable[[mx.array, int], mx.array]) -> LazyTensor:
    changed = weight.map(lambda rows, start: change(rows.astype(mx.float32), start))
    return replace(changed, encoding=widest_encoding([weight]))


def plus(weight: LazyTensor, update: mx.array) -> LazyTensor:
    rows = evaluated(update.reshape(weight.rows, weight.width))
    return _changed(weight, lambda values, start: values + rows[start : start + len(values)])


def plus_product(name: str, weight: LazyTensor, left: mx.array, right: mx.array) -> LazyTensor:
    """Add `left @ right` to a matrix or to a stack of them."""
    shape = (*left.shape[:-1], right.shape[-1])
    if shape != weight.shape or left.shape[-1] != right.shape[-2]:
        raise SourceError(f"the adapter makes {name} {shape}, and the model has {weight.shape}")
    left = evaluated(left.reshape(-1, left.shape[-1]))
    right = evaluated(right.reshape(-1, *right.shape[-2:]))
    height = shape[-2]

    def merge(rows: mx.array, start: int) -> mx.array:
        stop = start + len(rows)
        updates = [
            left[max(start, i * height) : min(stop, (i + 1) * height)] @ right[i]
            for i in range(start // height, -(-stop // height))
        ]
        return rows + mx.concatenate(updates)

    return _changed(weight, merge)


def with_rows(weight: LazyTensor, indices: list[int], rows: mx.array) -> LazyTensor:
    places = mx.full(weight.rows, -1)
    places[mx.array(indices)] = mx.arange(len(indices))
    mx.eval(places, rows)

    def put(values: mx.array, start: int) -> mx.array:
        chosen = places[start : start + len(values)]
        return mx.where(chosen[:, None] < 0, values, rows[mx.maximum(chosen, 0)])

    return _changed(weight, put)


def with_row_lengths(weight: LazyTensor, lengths: mx.array) -> LazyTensor:
    lengths = evaluated(lengths.reshape(weight.rows, 1))

    def stretch(rows: mx.array, start: int) -> mx.array:
        row_lengths = lengths[start : start + len(rows)]
        return rows * row_lengths * mx.rsqrt(mx.square(rows).sum(-1, keepdims=True))

    return _changed(weight, stretch)


def _prepared(weight: LazyTensor, prepare: Callable[[], LazyTensor]) -> LazyTensor:
    """Defer a pass over the whole `weight` until the tensor is first read, and cache the result."""
    prepared = cache(prepare)

    def open_() -> RowReader:
        return prepared().open()

    return replace(weight, open=open_, encoding=widest_encoding([weight]))


def with_column_lengths(weight: LazyTensor, lengths: mx.array) -> LazyTensor:
    lengths = evaluated(lengths.reshape(weight.width))

    def stretched() -> LazyTensor:
        read = weight.open()
        squares = mx.zeros(weight.width)
        for span in weight.spans():
            squares = evaluated(squares + mx.square(read(*span).astype(mx.float32)).sum(0))
        factors = evaluated(lengths * mx.rsqrt(squares))
        return _changed(weight, lambda rows, _: rows * factors)

    return _prepared(weight, stretched)


def without_start(
    name: str, weight: LazyTensor, kind: str, rank: int, scale: float, transposed: bool
) -> LazyTensor:
    """Return a weight minus the part that PEFT used to initialise the factors.

    PiSSA (arXiv:2404.02948) takes the leading singular components. OLoRA (arXiv:2406.01775) takes
    the leading ones of the QR factorisation, times the adapter's scale.
    """

    def residual() -> LazyTensor:
        matrix = weight.read().astype(mx.float32)
        matrix = matrix.T if transposed else matrix
        if kind == "pissa":
            basis = leading_singular_basis(matrix, rank)
            share = 1.0
        else:
            basis = leading_column_basis(matrix, rank)
            share = scale
        left = -share * basis
        right = basis.T @ matrix
        return plus_product(name, weight, *((right.T, left.T) if transposed else (left, right)))

    return _prepared(weight, residual)
