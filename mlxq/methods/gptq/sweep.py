"""The walk over a matrix's columns, in which each change is passed on to the columns after it.

GPTQ's authors batch these updates in blocks of 128 columns. Here the columns are halved again and
again, which leaves nearly all the work to large matrix products.
"""

import math
from collections.abc import Callable

import mlx.core as mx

from mlxq.runtime.streams import launched, product

# Takes a block's columns and their targets [columns, rows], and gives their changes, in any runs.
SolveBlock = Callable[[slice, mx.array], list[mx.array]]

# From this many columns on, a product is evaluated in parts of bounded work.
_LARGE = 4096
# From this many on, the graph is launched and does not grow further.
_LAUNCHED = 256


# Not a closure: one that calls itself is a cycle, which keeps its arrays until it is collected.
def _changes(
    targets: mx.array, start: int, links: mx.array, solve_block: SolveBlock, block: int
) -> list[mx.array]:
    count = len(targets)
    if count <= block:
        return solve_block(slice(start, start + count), targets)
    half = block * math.ceil(count / (2 * block))
    early, late = mx.split(targets, [half])
    early_changes = mx.concatenate(_changes(early, start, links, solve_block, block))
    across = links[start + half : start + count, start : start + half]
    if count < _LARGE:
        late = mx.addmm(late, across, early_changes, alpha=-1.0)
    else:
        late = late - product(across, early_changes)
    changes = [early_changes, *_changes(late, start + half, links, solve_block, block)]
    return launched(changes) if count >= _LAUNCHED else changes


def sweep(targets: mx.array, coupling: mx.array, solve_block: SolveBlock, block: int) -> mx.array:
    """Solve the blocks of columns in order, and return all their changes.

    Args:
        targets: [columns, rows]. A block gets its own, less what the changes before it pass on.
        coupling: [columns, columns]: the share of column i's change that a later column j loses.
        block: The number of columns in a block.
    """
    return mx.concatenate(_changes(targets, 0, coupling.T, solve_block, block))
