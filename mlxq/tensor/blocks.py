"""Converting between a tensor and its blocks, for any block shape on any rank."""

import math

import mlx.core as mx

Shape = tuple[int, ...]


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def as_block_rows(x: mx.array, block: Shape) -> mx.array:
    """Return [blocks, values]. A partial block at an edge is filled up with its own values."""
    counts = block_counts(x.shape, block)
    for axis, (size, step) in enumerate(zip(x.shape, block, strict=True)):
        if rest := size % step:
            filler = size - rest + mx.arange(step - rest) % rest
            x = mx.concatenate([x, mx.take(x, filler, axis)], axis)
    split = x.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    order = [*range(0, split.ndim, 2), *range(1, split.ndim, 2)]
    return split.transpose(order).reshape(math.prod(counts), -1)


def spread(per_block: mx.array, block: Shape, shape: Shape) -> mx.array:
    """Repeat each block's value until the array broadcasts against `shape`."""
    for axis, (size, step) in enumerate(zip(shape, block, strict=True)):
        if 1 < step < size:
            per_block = mx.repeat(per_block, step, axis)[(slice(None),) * axis + (slice(size),)]
    return per_block
