"""FP8 weights with their scales applied, whether per tensor, per channel or per block."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxq.formats.packed import weight_settings
from mlxq.runtime import SourceError
from mlxq.runtime.streams import evaluated
from mlxq.tensor.dtypes import dtype_name, is_float
from mlxq.tensor.lazy import LazyTensor, RowReader

# Whatever its name says, each of these multiplies the weight.
_SCALE_ENDINGS = ("_scale_inv", "_scale")


def _block_size(settings: dict[str, Any]) -> list[int]:
    stated = [settings.get("weight_block_size")]
    stated += [each.get("block_structure") for each in weight_settings(settings)]
    return next((size for size in stated if isinstance(size, list)), [128, 128])


def _scaled(
    name: str, weight: LazyTensor, scales: LazyTensor, block: list[int], dtype: mx.Dtype
) -> LazyTensor:
    height, matrices = weight.shape[-2], weight.rows // weight.shape[-2]
    is_blocked = len(scales.shape) == len(weight.shape)
    counts = scales.shape[-2:] if is_blocked else (scales.size // matrices, 1)
    steps = []
    for size, count, step in zip(weight.shape[-2:], counts, block, strict=True):
        if -(-size // step) != count and (not count or size % count):
            raise SourceError(f"the scales of {name}, {scales.shape}, do not fit {weight.shape}")
        steps.append(step if -(-size // step) == count else size // count)

    def open_() -> RowReader:
        read = weight.open()
        table = evaluated(scales.read().astype(mx.float32).reshape(matrices, *counts))

        def scaled(start: int, stop: int) -> mx.array:
            rows = mx.arange(start, stop)
            factors = mx.repeat(table[rows // height, rows % height // steps[0]], steps[1], 1)
            return (read(start, stop) * factors[:, : weight.width]).astype(dtype)

        return scaled

    return replace(weight, dtype=dtype, open=open_)


def _as_factors(name: str, scales: LazyTensor, settings: dict[str, Any]) -> LazyTensor:
    if is_float(scales.dtype):
        return scales
    if scales.dtype != mx.uint8 or settings.get("scale_fmt") != "ue8m0":
        raise SourceError(
            f"the scales {name} are {dtype_name(scales.dtype)}, and mlxq reads only floats, or "
            "bytes where the config has scale_fmt ue8m0"
        )
    powers = scales.map(lambda rows, _: (rows.astype(mx.uint32) << 23).view(mx.float32))
    return replace(powers, dtype=mx.float32)


def read_fp8(
    tensors: dict[str, LazyTensor], names: Collection[str], settings: dict[str, Any]
) -> dict[str, LazyTensor]:
    """`names` are the tensors that are stored as FP8."""
    tensors, block = dict(tensors), _block_size(settings)
    halves = any(t.dtype == mx.float16 for name, t in tensors.items() if name.endswith(".weight"))
    for name in names:
        spellings = [name + end for end in _SCALE_ENDINGS] + [name.removesuffix("weight") + "scale"]
        found = next((key for key in spellings if key in tensors), None)
        if found and len(tensors[name].shape) > 1:
            dtype = mx.float16 if halves else mx.bfloat16
            scales = _as_factors(found, tensors.pop(found), settings)
            tensors[name] = _scaled(name, tensors[name], scales, block, dtype)
        elif settings:
            raise SourceError(f"{name} is FP8, and the source has no scale for it")
    return tensors
