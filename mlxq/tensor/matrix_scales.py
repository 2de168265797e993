"""NVFP4's float32 scale for a whole matrix, which multiplies the E4M3 scale of each group."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.quantized import QuantizedTensor

# ModelOpt and mlx-vlm store the factor itself, and compressed-tensors its inverse.
FACTOR = "weight_scale_2"
INVERSE = "weight_global_scale"
# mlx-lm stores the largest weight that the format can represent with this factor.
LARGEST = "global_scale"
NAMES = (FACTOR, INVERSE, LARGEST)
_LARGEST_UNSCALED = 6 * 448
_NO_PLACE = "NVFP4 has a scale for the whole matrix, which its layer lacks"


def as_factors(name: str, stored: mx.array) -> mx.array:
    """Convert the tensor stored under `name` to the factors that multiply the weights."""
    stored = stored.astype(mx.float32)
    if name.endswith(INVERSE):
        return 1 / stored
    return stored / _LARGEST_UNSCALED if name.endswith(LARGEST) else stored


def as_stored(name: str, factors: mx.array) -> mx.array:
    return factors * _LARGEST_UNSCALED if name == LARGEST else factors


def with_matrix_scales(
    codes: LazyTensor, count: int, factors: Callable[[], mx.array]
) -> LazyTensor:
    """Divide the rows into `count` equal runs, and give each run one of the `factors`.

    The result has an `obstacle`, which is removed later if its layer supports such a scale.
    """
    assert codes.encoding and codes.encoding.scheme
    run = codes.rows // count

    def read(start: int, stop: int) -> QuantizedTensor:
        row_scales = factors().flatten()[mx.arange(start, stop) // run]
        return replace(stored_codes(codes, start, stop), row_scales=row_scales[:, None])

    encoding = replace(codes.encoding, read=read, obstacle=_NO_PLACE, scaled_rows=run)
    return replace(codes, open=lambda: lambda *span: read(*span).dequantize(), encoding=encoding)


def matrix_factors(rows: QuantizedTensor, shape: tuple[int, ...]) -> mx.array:
    """Return the factor of each matrix in a weight of `shape`, given the factors of its rows."""
    if rows.row_scales is None:
        return mx.ones(shape[:-2])
    return rows.row_scales[:: shape[-2]].reshape(shape[:-2])
