"""Sweeping over a matrix's columns, and passing each change on to the later columns.

GPTQ's authors batch these updates in blocks of 128 columns. Here the columns are split in half
recursively, so that nearly all the work is in large matrix products.
"""

import math
from collections.abc import Callable

import mlx.core as mx

from mlxq.runtime.streams import launched, product

# Takes a block's columns and their targets [matrices, columns, rows]. Returns their changes, split
# into any runs.
SolveBlock = Callable[[slice, mx.array], list[mx.array]]

# With at least this many columns, a product is evaluated in parts of bounded size.
_LARGE = 4096
# With at least this many columns, the graph is evaluated so that it stops growing.
_LAUNCHED = 256


# This is not a closure, because a recursive closure is a reference cycle that keeps its arrays
# alive.
def _changes(
    targets: mx.array, start: int, links: mx.array, solve_block: SolveBlock, block: int
) -> list[mx.array]:
    count = targets.shape[1]
    if count <= block:
        return solve_block(slice(start, start + count), targets)
    half = block * math.ceil(count / (2 * block))
    early, late = mx.split(targets, [half], 1)
    early_changes = mx.concatenate(_changes(early, start, links, solve_block, block), 1)
    across = links[:, start + half : start + count, start : start + half]
    if count < _LARGE:
        late = mx.addmm(late, across, early_changes, alpha=-1.0)
    else:
        late = late - product(across, early_changes)
    changes = [early_changes, *_changes(late, start + half, links, solve_block, block)]
    return launched(changes) if count >= _LAUNCHED else changes


def sweep(targets: mx.array, coupling: mx.array, solve_block: SolveBlock, block: int) -> mx.array:
    """Solve the blocks of columns in order, and return all their changes.

    Args:
        targets: [matrices, columns, rows]. Each block gets its targets minus the feedback from
            earlier changes.
        coupling: [matrices, columns, columns]: the share of column i's change to subtract from a
            later column j.
        block: The number of columns in a block.
    """
    return mx.concatenate(_changes(targets, 0, coupling.swapaxes(1, 2), solve_block, block), 1)
