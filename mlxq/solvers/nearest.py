"""Stock MLX's rounding."""

import mlx.core as mx

from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme


def round_to_nearest(weight: mx.array, scheme: Scheme) -> QuantizedTensor:
    return QuantizedTensor.from_mlx(scheme, *mx.quantize(weight, **scheme.mlx_arguments()))
