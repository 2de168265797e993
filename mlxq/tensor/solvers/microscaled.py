"""The grids of mxfp4, nvfp4 and mxfp8: small floats multiplied by a one-byte scale.

The MX formats are those of Rouhani et al., 2023 (arXiv:2310.10537). Stock MLX takes each scale from
its group's largest value. Here a few scales around that one are tried.
"""

import mlx.core as mx

from mlxq.tensor.packing import pack
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.transposing import groups_first

# Offsets to try, relative to the scale byte that maps the largest weight to the largest element.
_OFFSETS = {"nvfp4": range(-3, 8), "mxfp4": range(-1, 2), "mxfp8": range(-1, 2)}
_LARGEST_E4M3 = 126
_E8M0_OF_ONE = 127


def _whole(x: mx.array) -> mx.array:
    return (x + 0.5).astype(mx.int32).astype(mx.float32)


def _fp4_steps(x: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """Return the index of the FP4 magnitude nearest to |x|.

    Steps are 0.5 up to 2, then 1, then 2.
    """
    size = mx.abs(x)
    over = mx.maximum(mx.minimum(size, 4) - 2, 0)
    return _whole(2 * mx.minimum(size, 2)), _whole(over), (size > 5).astype(mx.float32)


@mx.compile
def _nearest_fp4(x: mx.array) -> mx.array:
    halves, ones, twos = _fp4_steps(x)
    return mx.sign(x) * (0.5 * halves + ones + 2 * twos)


def _fp8_codes(x: mx.array) -> mx.array:
    return mx.to_fp8(mx.clip(x, -448, 448))


def nearest_elements(x: mx.array, scheme: Scheme) -> mx.array:
    return _nearest_fp4(x) if scheme.bits == 4 else mx.from_fp8(_fp8_codes(x), mx.float32)


def candidate_scales(largest: mx.array, scheme: Scheme) -> mx.array:
    """Return candidate scale bytes [candidates, groups], including the one that stock MLX uses."""
    exact = largest / scheme.range[1]
    offsets = mx.array(list(_OFFSETS[scheme.dtype]))[:, None]
    if scheme.dtype == "nvfp4":
        return mx.clip(_fp8_codes(exact) + offsets, 1, _LARGEST_E4M3).astype(mx.uint8)
    exponents = mx.ceil(mx.log2(mx.maximum(exact, 1e-30)))
    return mx.clip(exponents + offsets + _E8M0_OF_ONE, 1, 253).astype(mx.uint8)


def scale_values(scales: mx.array, scheme: Scheme) -> mx.array:
    if scheme.dtype == "nvfp4":
        return mx.from_fp8(scales, mx.float32)
    return (scales.astype(mx.uint32) << 23).view(mx.float32)


def from_elements(elements: mx.array, scales: mx.array, scheme: Scheme) -> QuantizedTensor:
    """Round `elements` [rows, width] and pack them with their scale bytes [rows, groups]."""
    if scheme.bits == 4:
        codes = (mx.stack(_fp4_steps(elements)).sum(0) + 8 * (elements < 0)).astype(mx.uint8)
    else:
        codes = _fp8_codes(elements)
    packed = pack(mx.contiguous(codes), scheme.bits)
    return QuantizedTensor(packed, mx.contiguous(scales), None, scheme, elements.shape)


def scale_search(x: mx.array, weights: mx.array, scheme: Scheme, rows: int) -> QuantizedTensor:
    """Choose each group's scale by lowest weighted error. Both arrays are [group size, groups]."""
    candidates = candidate_scales(mx.abs(x).max(0), scheme)
    errors = []
    values = scale_values(candidates, scheme)
    for scale in values:
        gaps = nearest_elements(x / scale, scheme) * scale - x
        errors.append((weights * gaps * gaps).sum(0))
    best = mx.stack(errors).argmin(0, keepdims=True)
    elements = groups_first(x / mx.take_along_axis(values, best, 0)).reshape(rows, -1)
    scales = mx.take_along_axis(candidates, best, 0).reshape(rows, -1)
    return from_elements(elements, scales, scheme)
