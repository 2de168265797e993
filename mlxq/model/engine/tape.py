"""Custom steps that are opaque to MLX's automatic differentiation.

Inside a transformation, MLX keeps every array that a result came from. A step's result is a copy,
so it keeps none of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlxq.runtime.streams import evaluated
from mlxq.tensor.dtypes import is_float


def _is_float(x: Any) -> bool:
    return isinstance(x, mx.array) and is_float(x.dtype)


def float_arrays(tree: Any) -> list[mx.array]:
    """List the float arrays in a tree of arguments or results."""
    return [x for _, x in tree_flatten(tree) if _is_float(x)]


def replace_floats(tree: Any, floats: Sequence[mx.array]) -> Any:
    """Return the tree with other arrays in place of its `float_arrays`."""
    rest = iter(floats)
    return tree_map(lambda x: next(rest) if _is_float(x) else x, tree)


def detached(tree: Any) -> Any:
    """Copy the arrays of a tree, so that they no longer depend on anything."""

    def copied(x: Any) -> Any:
        if not isinstance(x, mx.array):
            return x
        wide = x.astype(mx.float32) if x.dtype == mx.bfloat16 else x
        return mx.array(np.asarray(evaluated(mx.contiguous(wide)))).astype(x.dtype)

    return tree_map(copied, tree)


def taped(
    anchor: mx.array, inputs: Any, result: Any, backward: Callable[[list[mx.array]], list[mx.array]]
) -> Any:
    """Make `result` a function of the floats in `inputs`, with `backward` as its gradient.

    It also depends on `anchor`, so that `backward` runs even if the inputs are tokens.
    """

    @mx.custom_function
    def step(*_: mx.array) -> list[mx.array]:
        return float_arrays(result)

    @step.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        return mx.zeros(()), *detached(backward(detached(float_arrays(cotangents))))

    return replace_floats(result, step(anchor, *float_arrays(inputs)))
