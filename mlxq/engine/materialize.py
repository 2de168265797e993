"""From a lazy model to one that holds its weights."""

import mlx.core as mx
import mlx.nn as nn

from mlxq.engine.model import LazyModel
from mlxq.nn._modules import parameter_name
from mlxq.nn._quantize import install_codes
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

    floats = dict(model.tensors)
    for path, layer in model.layers.items():
        weight = model.weight(path)
        if packed and (encoding := weight.encoding) and encoding.scheme and encoding.read:
            arrays = {
                part: loaded(array.reshape(*weight.shape[:-1], -1), weight.dtype)
                for part, array in encoding.read(0, weight.rows).to_mlx().items()
            }
            install_codes(layer, encoding.scheme.mlx_arguments(), arrays)
            del floats[parameter_name(path)]
    arrays = {name: loaded(tensor.read(), tensor.dtype) for name, tensor in floats.items()}
    return model.module.load_weights(list(arrays.items()), strict=False)
