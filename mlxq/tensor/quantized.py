"""A tensor as packed codes with a scale and a bias for each block."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from mlxq.runtime import OptionError, QuantizationError
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.grids import values_on
from mlxq.tensor.packing import pack, unpack
from mlxq.tensor.scheme import Scheme, largest_group

Shape = tuple[int, ...]


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def as_block_rows(x: mx.array, block: Shape) -> mx.array:
    """Return [blocks, values]. A partial block at an edge is padded with its own values."""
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


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Each value is `scale * code + bias`, with the scale and the bias of its block.

    Attributes:
        codes: The packed bytes. A code is counted from the type's smallest value. For a plain cast,
            these are the cast values.
        scales, biases: One for each block, with as many axes as the tensor. A plain cast has
            neither, and MLX's microscaled modes have no biases.
        minimum, maximum: The range that each scale was computed from, if there was one.
        row_scales: NVFP4's scale for a whole matrix, repeated for each row: [..., rows, 1].
    """

    codes: mx.array = field(repr=False)
    scales: mx.array | None = field(repr=False)
    biases: mx.array | None = field(repr=False)
    scheme: Scheme
    shape: tuple[int, ...]
    minimum: mx.array | None = field(default=None, repr=False)
    maximum: mx.array | None = field(default=None, repr=False)
    row_scales: mx.array | None = field(default=None, repr=False)

    @classmethod
    def from_codes(
        cls, codes: mx.array, scales: mx.array, biases: mx.array, scheme: Scheme
    ) -> "QuantizedTensor":
        """Pack codes.

        Args:
            codes: Integers that count up from zero.
            scales, biases: One for each block of `scheme`.
        """
        return cls(pack(codes.astype(mx.uint8), scheme.bits), scales, biases, scheme, codes.shape)

    @classmethod
    def from_mlx(
        cls, scheme: Scheme, weight: mx.array, scales: mx.array, biases: mx.array | None = None
    ) -> "QuantizedTensor":
        """Wrap the arrays that `mx.quantize` returns.

        Args:
            scheme: The scheme that they were made with.
            weight, scales, biases: The arrays. A microscaled mode has no biases.
        """
        shape = (*weight.shape[:-1], weight.shape[-1] * 32 // scheme.bits)
        return cls(weight.view(mx.uint8), scales, biases, scheme, shape)

    @property
    def nbytes(self) -> int:
        """The bytes needed to dequantize.

        A symmetric scheme's biases are implied, and not counted.
        """
        needed = (self.codes, self.scales, None if self.scheme.symmetric else self.biases)
        return sum(array.nbytes for array in needed if array is not None)

    @property
    def zero_points(self) -> mx.array | None:
        """For each block, the integer on its grid that is nearest to zero."""
        if self.scales is None or self.biases is None:
            return None
        steps = self.biases.astype(mx.float32) / self.scales.astype(mx.float32)
        return mx.round(self.scheme.range[0] - mx.nan_to_num(steps, 0, 0, 0)).astype(mx.int32)

    def unpack(self) -> mx.array:
        """Return the integers, one for each value, as int8 or uint8.

        Raises:
            QuantizationError: The scheme is not an integer scheme.
        """
        if not self.scheme.is_integer:
            raise QuantizationError(f"{self.scheme} holds no integers")
        codes = unpack(self.codes, self.scheme.bits, self.shape)
        least = int(self.scheme.range[0])
        return (codes.astype(mx.int16) + least).astype(mx.int8) if least else codes

    def dequantize(self, dtype: mx.Dtype | str = mx.float32) -> mx.array:
        """Return the values.

        Args:
            dtype: float32, float16, bfloat16, or float64, which is computed on the CPU.

        Raises:
            OptionError: `dtype` is not one of those types.
        """
        name = dtype_name(dtype)
        if name == "float64":
            with mx.stream(mx.cpu):
                return self._values(mx.float64)
        if name not in FLOATS:
            raise OptionError(f"cannot dequantize to {name}; choose a float type")
        return self._values(mx.float32).astype(FLOATS[name])

    def _values(self, dtype: mx.Dtype) -> mx.array:
        if self.scales is None:
            return self.codes.astype(dtype)
        if self.biases is None:
            words = self.codes.view(mx.uint32)
            arguments = self.scheme.mlx_arguments()
            values = mx.dequantize(words, self.scales, **arguments, dtype=mx.float32).astype(dtype)
            return values if self.row_scales is None else values * self.row_scales
        codes = unpack(self.codes, self.scheme.bits, self.shape).astype(dtype)
        scales = self.scales.astype(dtype)
        biases = self.biases.astype(dtype)
        block = self.scheme.block_shape(self.shape)
        if self.minimum is None and self.scheme.is_stock and self.shape[-1] % block[-1] == 0:
            groups = mx.unflatten(codes, -1, (-1, block[-1]))
            return (groups * scales[..., None] + biases[..., None]).flatten(-2)
        return values_on(codes, *(spread(x, block, self.shape) for x in (scales, biases)))

    def as_stock(self) -> "QuantizedTensor":
        """Return the same codes and values in a scheme that `mx.quantized_matmul` supports.

        Scales of larger blocks are repeated for each of MLX's groups. Nothing is rounded again.

        Raises:
            QuantizationError: MLX has no kernel for this scheme and shape.
        """
        scheme = self.scheme
        if scheme.is_stock and self.shape[1:] and self.shape[-1] % scheme.group_size == 0:
            return self
        if self.scales is None or self.biases is None or len(self.shape) < 2:
            raise QuantizationError(f"MLX has no kernel for {scheme} of shape {self.shape}")
        *outer, inner = scheme.block_shape(self.shape)
        group = largest_group(self.shape[-1], largest_group(inner) or 0)
        if group is None:
            raise QuantizationError(
                f"MLX has no kernel for {scheme} of shape {self.shape}: along the last axis both "
                "the tensor and the block must be multiples of 32"
            )
        shape = (*self.shape[:-1], self.shape[-1] // group)
        scales, biases = (
            mx.contiguous(mx.broadcast_to(spread(x, (*outer, inner // group), shape), shape))
            for x in (self.scales, self.biases)
        )
        stock = Scheme.for_mlx(scheme.bits, group)
        return QuantizedTensor(self.codes, scales, biases, stock, self.shape)

    def to_mlx(self) -> dict[str, mx.array]:
        """Return the `weight`, `scales` and `biases` of a stock layer. See `as_stock`."""
        stock = self.as_stock()
        weight = stock.codes.view(mx.uint32)
        arrays = {"weight": weight, "scales": stock.scales, "biases": stock.biases}
        return {name: array for name, array in arrays.items() if array is not None}

    def _evaluated(self) -> "QuantizedTensor":
        mx.eval(self.codes, self.scales, self.biases, self.minimum, self.maximum, self.row_scales)
        return self


def join_rows(pieces: list[QuantizedTensor], shape: tuple[int, ...]) -> QuantizedTensor:
    """Join runs of rows in a grouped scheme into one tensor of `shape`."""

    def joined(name: str) -> mx.array | None:
        parts = [getattr(piece, name) for piece in pieces]
        return None if parts[0] is None else mx.concatenate(parts).reshape(*shape[:-1], -1)

    arrays: dict[str, Any] = {name: joined(name) for name in ("codes", "scales", "biases")}
    if any(piece.row_scales is not None for piece in pieces):
        parts = [
            mx.ones((len(x.codes), 1)) if x.row_scales is None else x.row_scales for x in pieces
        ]
        arrays["row_scales"] = mx.concatenate(parts).reshape(*shape[:-1], 1)
    return replace(pieces[0], shape=shape, minimum=None, maximum=None, **arrays)._evaluated()


def with_parts(
    rows: QuantizedTensor, shape: tuple[int, int], change: Callable[[mx.array], mx.array]
) -> QuantizedTensor:
    """Apply `change` to each of the tensor's arrays that has one row per tensor row."""
    parts = {name: getattr(rows, name) for name in ("codes", "scales", "biases", "row_scales")}
    changed: dict[str, Any] = {name: change(x) for name, x in parts.items() if x is not None}
    return replace(rows, shape=shape, **changed)
