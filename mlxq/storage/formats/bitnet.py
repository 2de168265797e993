"""BitNet's ternary weights. Each byte has two bits from each quarter of the rows, lowest first."""

from typing import Any

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.tensor.lazy import Encoding, LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme, largest_group

BITNET = "BitNet"


def _unpacked(name: str, packed: LazyTensor, scale: LazyTensor) -> LazyTensor:
    if len(packed.shape) != 2 or scale.size != 1:
        raise SourceError(f"{name} is not a valid {BITNET} layer: it has shape {packed.shape}")
    quarter = packed.rows
    shape = (4 * packed.rows, packed.width)

    def codes(start: int, stop: int) -> mx.array:
        parts = [
            packed.open()(max(start - n * quarter, 0), min(stop - n * quarter, quarter)) >> 2 * n
            for n in range(start // quarter, -(-stop // quarter))
        ]
        return mx.concatenate(parts) & 3

    def values(start: int, stop: int) -> mx.array:
        return (codes(start, stop) - 1.0) * scale.read().astype(mx.float32).flatten()

    group = largest_group(packed.width)
    if group is None:
        return LazyTensor(shape, scale.dtype, lambda: values, Encoding(BITNET, 2, packed.width))
    scheme = Scheme.for_mlx(2, group)

    def read(start: int, stop: int) -> QuantizedTensor:
        step = scale.read().astype(mx.float32).flatten()
        scales = mx.full((stop - start, packed.width // group), step)
        return QuantizedTensor.from_codes(codes(start, stop), scales, -scales, scheme)

    return LazyTensor.of_codes(shape, scale.dtype, BITNET, scheme, read)


def read_bitnet(
    tensors: dict[str, LazyTensor], settings: dict[str, Any], unpack: bool
) -> dict[str, LazyTensor]:
    """Read BitNet weights as ordinary tensors, or keep them packed for mlx-lm's own layer."""
    tensors = dict(tensors)
    divides = settings.get("linear_class") != "autobitlinear"
    for name in [k for k, t in tensors.items() if k.endswith(".weight") and t.dtype == mx.uint8]:
        scale = tensors.pop(f"{name}_scale", None)
        if scale is None:
            raise SourceError(f"{name} is packed as {BITNET}'s, and the source has no scale for it")
        if divides:
            scale = scale.map(lambda value, _: 1 / value.astype(mx.float32))
        if unpack:
            tensors[name] = _unpacked(name, tensors[name], scale)
        else:
            tensors[f"{name}_scale"] = scale
    return tensors
