"""From a lazy model to one that holds its weights."""

import mlx.core as mx
import mlx.nn as nn

from mlxq.engine.model import LazyModel
from mlxq.nn._loading import load_weights
from mlxq.runtime.streams import evaluated
from mlxq.tensor.dtypes import is_float


def materialize(model: LazyModel, dtype: mx.Dtype | None = None, packed: bool = True) -> nn.Module:
    """Fill the model's own module, which is then of no more use to a streamed pass.

    Args:
        dtype: For all floats, in place of the stored types.
        packed: Keep the source's codes in quantized layers, where MLX can run them.
    """

    def loaded(array: mx.array, stored: mx.Dtype) -> mx.array:
        return evaluated(array.astype(dtype or stored) if is_float(array.dtype) else array)

    arrays = {}
    for name, tensor in model.tensors.items():
        path, encoding = name.removesuffix(".weight"), tensor.encoding
        if packed and path in model.layers and encoding and encoding.scheme and encoding.read:
            for part, array in encoding.read(0, tensor.rows).to_mlx().items():
                arrays[f"{path}.{part}"] = loaded(
                    array.reshape(*tensor.shape[:-1], -1), tensor.dtype
                )
        else:
            arrays[name] = loaded(tensor.read(), tensor.dtype)
    for head, table in model.ties.items():
        if model.weight(head) is model.weight(table):
            arrays[f"{head}.weight"] = arrays[f"{table}.weight"]
    return load_weights(model.module, arrays, strict=False)
