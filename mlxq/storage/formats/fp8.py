"""FP8 weights with their scales applied, whether per tensor, per channel or per block."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.runtime.streams import evaluated
from mlxq.storage.formats.packed import weight_settings
from mlxq.storage.formats.tensor_files import Entry
from mlxq.tensor.dtypes import dtype_name, is_float
from mlxq.tensor.lazy import Encoding, LazyTensor, RowReader
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# Both of these multiply the weight, despite the name `_scale_inv`.
_SCALE_ENDINGS = ("_scale_inv", "_scale")


def _block_size(settings: dict[str, Any]) -> list[int]:
    stated = [settings.get("weight_block_size")]
    stated += [each.get("block_structure") for each in weight_settings(settings)]
    return next((size for size in stated if isinstance(size, list)), [128, 128])


def _factors(
    name: str, weight: LazyTensor, scales: LazyTensor, block: list[int]
) -> tuple[Callable[[], RowReader], int]:
    """Return a function that opens a reader of the rows' factors, and the columns per factor."""
    height = weight.shape[-2]
    matrices = weight.rows // weight.shape[-2]
    is_blocked = len(scales.shape) == len(weight.shape)
    counts = scales.shape[-2:] if is_blocked else (scales.size // matrices, 1)
    steps = []
    for size, count, step in zip(weight.shape[-2:], counts, block, strict=True):
        if -(-size // step) != count and (not count or size % count):
            raise SourceError(f"the scales of {name}, {scales.shape}, do not fit {weight.shape}")
        steps.append(step if -(-size // step) == count else size // count)

    def open_() -> RowReader:
        table = evaluated(scales.read().astype(mx.float32).reshape(matrices, *counts))

        def read(start: int, stop: int) -> mx.array:
            rows = mx.arange(start, stop)
            return table[rows // height, rows % height // steps[0]]

        return read

    return open_, steps[1]


def _scaled(weight: LazyTensor, factors: Callable[[], RowReader], columns: int) -> LazyTensor:
    def open_() -> RowReader:
        read = weight.open()
        read_factors = factors()

        def scaled(start: int, stop: int) -> mx.array:
            spread = mx.repeat(read_factors(start, stop), columns, 1)[:, : weight.width]
            return (read(start, stop) * spread).astype(weight.dtype)

        return scaled

    return replace(weight, open=open_)


def _as_mxfp8(entry: Entry, factors: Callable[[], RowReader], columns: int) -> Encoding:
    """Read E4M3 with power-of-two scales as MLX's mxfp8, by repeating each scale."""
    scheme = Scheme("mxfp8")
    codes = replace(entry, dtype="U8").lazy()

    def read(start: int, stop: int) -> QuantizedTensor:
        exponents = (factors()(start, stop).view(mx.uint32) >> 23).astype(mx.uint8)
        scales = mx.repeat(exponents, columns // 32, 1)[:, : codes.width // 32]
        shape = (stop - start, codes.width)
        return QuantizedTensor(codes.open()(start, stop), scales, None, scheme, shape)

    return Encoding("FP8", 8, 32, scheme, read, is_float=True)


def _as_factors(name: str, scales: LazyTensor, settings: dict[str, Any]) -> LazyTensor:
    if is_float(scales.dtype):
        return scales
    if scales.dtype != mx.uint8 or not re.search("ue8m0|mxfp8", str(settings), re.IGNORECASE):
        raise SourceError(
            f"the scales {name} are {dtype_name(scales.dtype)}, and mlxq reads only floats, or "
            "bytes where the config has scale_fmt ue8m0 or names MXFP8"
        )
    powers = scales.map(lambda rows, _: (rows.astype(mx.uint32) << 23).view(mx.float32))
    return replace(powers, dtype=mx.float32)


def read_fp8(
    tensors: dict[str, LazyTensor],
    entries: Mapping[str, Entry],
    settings: dict[str, Any],
    keep_codes: bool,
) -> dict[str, LazyTensor]:
    """Apply the scales of FP8 weights. Use `keep_codes` if the source also has other codes."""
    tensors = dict(tensors)
    block = _block_size(settings)
    halves = any(t.dtype == mx.float16 for name, t in tensors.items() if name.endswith(".weight"))
    for name in [name for name in tensors if name in entries and entries[name].is_fp8]:
        spellings = [name + end for end in _SCALE_ENDINGS] + [name.removesuffix("weight") + "scale"]
        scale_name = next((key for key in spellings if key in tensors), None)
        if scale_name and len(tensors[name].shape) > 1:
            weight = replace(tensors[name], dtype=mx.float16 if halves else mx.bfloat16)
            scales = _as_factors(scale_name, tensors.pop(scale_name), settings)
            factors, columns = _factors(name, weight, scales, block)
            fits = entries[name].dtype == "F8_E4M3" and columns % 32 == weight.width % 32 == 0
            if keep_codes and fits and entries[scale_name].dtype in ("F8_E8M0", "U8"):
                weight = replace(weight, encoding=_as_mxfp8(entries[name], factors, columns))
            tensors[name] = _scaled(weight, factors, columns)
        elif settings:
            raise SourceError(f"{name} is FP8, and the source has no scale for it")
    return tensors
