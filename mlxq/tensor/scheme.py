"""How a tensor is quantized: element type, block shape and symmetry."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxq.runtime import OptionError, choices
from mlxq.tensor.dtypes import FLOATS, dtype_name

# The widths and group sizes that Metal has kernels for.
BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
DEFAULT_BITS = 4
DEFAULT_GROUP_SIZE = 64
# Mode -> its only (bits, group size).
MICROSCALED = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
MODES = ("affine", *MICROSCALED)

_INTEGERS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in BITS}
_BITS_OF = _INTEGERS | {name: 8 * dtype.size for name, dtype in FLOATS.items()}
_BITS_OF |= {mode: bits for mode, (bits, _) in MICROSCALED.items()}

Block = str | int | tuple[int, ...]


def _is_size(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def microscaled_mode(bits_per_group: int) -> str | None:
    """Infer the mode from the number of packed bits that share a scale."""
    return {bits * size: mode for mode, (bits, size) in MICROSCALED.items()}.get(bits_per_group)


def largest_group(width: int, limit: int = GROUP_SIZES[-1]) -> int | None:
    """Return the largest of MLX's group sizes, up to `limit`, that divides `width`."""
    return next((g for g in reversed(GROUP_SIZES) if g <= limit and width % g == 0), None)


@dataclass(frozen=True, init=False)
class Scheme:
    """An element type, and the block of values that shares one scale.

    Args:
        dtype: `int2` to `int8` or `uint2` to `uint8` (no 7), a float type for a plain cast, or
            one of MLX's modes `mxfp4`, `nvfp4` and `mxfp8`.
        block: `"tensor"`, `"channel"`, a group size along the last axis, or a tuple with one
            size per axis. The default is groups of 64, or the group size that the mode fixes.
        symmetric: Centre the grid on zero, so that only a scale is needed.
        axis: For `"channel"`, each index of this axis gets its own scale. For a matrix it is
            optional, and defaults to 0.

    Raises:
        OptionError: The type is unknown, or the block or axis is invalid for it.

    Example:
        >>> Scheme("int8", block="channel", symmetric=True).range
        (-128, 127)
    """

    dtype: str
    block: Block
    symmetric: bool
    axis: int | None

    def __init__(
        self,
        dtype: str | mx.Dtype = "uint4",
        block: Block | list[int] | None = None,
        symmetric: bool = False,
        axis: int | None = None,
    ) -> None:
        name = dtype_name(dtype)
        if name not in _BITS_OF:
            raise OptionError(f"unknown element type {name!r}; choose from {choices(_BITS_OF)}")
        default_size = MICROSCALED[name][1] if name in MICROSCALED else DEFAULT_GROUP_SIZE
        if block is None:
            block = default_size
        elif isinstance(block, list):
            block = tuple(block)
        sizes = block if isinstance(block, tuple) else (block,)
        if block not in ("tensor", "channel") and not all(map(_is_size, sizes)):
            raise OptionError(
                f"invalid block {block!r}; give 'tensor', 'channel', a positive group size, or a "
                "tuple of positive sizes"
            )
        if name in MICROSCALED and block != default_size:
            raise OptionError(f"{name} only has groups of {default_size}, not {block}")
        if axis is not None and block != "channel":
            raise OptionError("an axis goes with block='channel' only")
        vars(self).update(dtype=name, block=block, symmetric=bool(symmetric), axis=axis)

    @classmethod
    def for_mlx(
        cls, bits: int | None = None, group_size: int | None = None, mode: str = "affine"
    ) -> "Scheme":
        """Return the scheme of `mx.quantize` with these arguments.

        Args:
            bits, group_size: By default 4 and 64, or those that the mode fixes.
            mode: `affine`, `mxfp4`, `nvfp4` or `mxfp8`.

        Raises:
            OptionError: MLX does not support the scheme.
        """
        if mode not in MODES:
            raise OptionError(f"MLX has no mode {mode!r}; choose from {choices(MODES)}")
        if mode in MICROSCALED:
            if bits not in (None, MICROSCALED[mode][0]):
                raise OptionError(f"{mode} only has {MICROSCALED[mode][0]} bits, not {bits}")
            return cls(mode, group_size)
        if bits is not None and bits not in BITS:
            raise OptionError(f"MLX has no {bits}-bit weights; choose from {choices(BITS)}")
        if group_size is not None and group_size not in GROUP_SIZES:
            known = choices(GROUP_SIZES)
            raise OptionError(f"MLX has no group size {group_size}; choose from {known}")
        return cls(f"uint{bits or DEFAULT_BITS}", group_size)

    @property
    def bits(self) -> int:
        return _BITS_OF[self.dtype]

    @property
    def is_integer(self) -> bool:
        return self.dtype in _INTEGERS

    @property
    def is_cast(self) -> bool:
        return self.dtype in FLOATS

    @property
    def range(self) -> tuple[float, float]:
        """The smallest and largest values of an element, before scaling."""
        if self.is_integer:
            low = -(2 ** (self.bits - 1)) if self.dtype.startswith("int") else 0
            return low, low + 2**self.bits - 1
        top = mx.finfo(FLOATS[self.dtype]).max if self.is_cast else {4: 6.0, 8: 448.0}[self.bits]
        return -top, top

    @property
    def compression_ratio(self) -> float:
        """The compression ratio relative to float32, ignoring the scales."""
        return 32 / self.bits

    @property
    def mode(self) -> str:
        return self.dtype if self.dtype in MICROSCALED else "affine"

    @property
    def group_size(self) -> int:
        if not isinstance(self.block, int):
            raise OptionError(f"{self} has no group size")
        return self.block

    @property
    def is_stock(self) -> bool:
        """Whether `mx.quantize` supports this scheme, so that a stock checkpoint can store it."""
        affine = self.dtype.startswith("uint") and not self.symmetric and self.block in GROUP_SIZES
        return affine or self.dtype in MICROSCALED

    def mlx_arguments(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def block_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the block's size along each axis of a tensor of `shape`."""
        rank = len(shape)
        if self.block == "channel":
            if self.axis is None and rank != 2:
                raise OptionError(
                    f"block='channel' without an axis takes a matrix, not shape {shape}; give axis="
                )
            axis = self.axis or 0
            if not -rank <= axis < rank:
                raise OptionError(f"shape {shape} has no axis {axis}")
            return tuple(1 if i == axis % rank else size for i, size in enumerate(shape))
        if isinstance(self.block, str) or rank == 0:
            return shape
        sizes = (1,) * (rank - 1) + (self.block,) if isinstance(self.block, int) else self.block
        if len(sizes) != rank:
            raise OptionError(f"block {sizes} needs one size for each axis of shape {shape}")
        return tuple(map(min, sizes, shape))

    def __str__(self) -> str:
        if not self.is_integer:
            return self.dtype
        if self.is_stock:
            return f"{self.bits}-bit/{self.block}"
        return f"{self.dtype}/{self.block}" + ("/symmetric" if self.symmetric else "")
