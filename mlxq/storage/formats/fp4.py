"""Weights in E2M1, packed two per byte with the low half first, as in MLX.

MXFP4 has a power-of-two scale for every 32 weights. NVFP4 has an E4M3 scale for every 16, and
another scale for the whole matrix.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxq.runtime import QuantizationError, SourceError
from mlxq.runtime.streams import evaluated
from mlxq.storage.formats.tensor_files import Entry
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.matrix_scales import as_factors, with_matrix_scales
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# The name suffixes of the codes, the weight, the group scales and the per-matrix scale.
_SPELLINGS = (
    ("_blocks", "", "_scales", None),  # gpt-oss
    (".weight_packed", ".weight", ".weight_scale", ".weight_global_scale"),  # compressed-tensors
    (".weight", ".weight", ".weight_scale", ".weight_scale_2"),  # ModelOpt
    ("_proj", "_proj", "_proj_weight_scale", "_proj_weight_scale_2"),  # ModelOpt's fused experts
    (".weight", ".weight", ".scale", None),  # DeepSeek
    (".weight", ".weight", ".weight_scale_inv", None),
)
_MODES = {"U8": "mxfp4", "F8_E8M0": "mxfp4", "F8_E4M3": "nvfp4"}
_NAN_BITS = {"mxfp4": 0xFF, "nvfp4": 0x7F}


def _layers(entries: Mapping[str, Entry]) -> Iterator[tuple[str, str, str, str | None]]:
    """Yield the names of each weight, its codes, its scales and its matrices' scales."""
    for name, entry in entries.items():
        if entry.dtype not in ("U8", "I8"):
            continue
        for ending, weight, scales, overall in _SPELLINGS:
            stem = name.removesuffix(ending)
            if stem != name and stem + scales in entries and entries[stem + scales].dtype in _MODES:
                yield stem + weight, name, stem + scales, overall and stem + overall


def has_fp4(entries: Mapping[str, Entry]) -> bool:
    return any(_layers(entries))


def _codes(name: str, packed: Entry, scales: Entry) -> LazyTensor:
    scheme = Scheme(_MODES[scales.dtype])
    rows = scales.shape[:-1]
    shape = (*rows, math.prod(scales.shape[-1:]) * scheme.group_size)
    if not rows or packed.shape[: len(rows)] != rows or 2 * packed.nbytes != math.prod(shape):
        raise SourceError(
            f"the scales of {name}, {scales.shape}, do not fit its FP4 {packed.shape}"
        )
    parts = replace(packed, shape=(*rows, shape[-1] // 2)), scales
    readers = [replace(entry, dtype="U8").lazy().open() for entry in parts]

    def read(start: int, stop: int) -> QuantizedTensor:
        codes, steps = (reader(start, stop) for reader in readers)
        nan = _NAN_BITS[scheme.mode]
        if (np.array(steps) & nan == nan).any():
            raise QuantizationError(f"the scales of {name} hold NaN; the source model is damaged")
        return QuantizedTensor(codes, steps, None, scheme, (stop - start, shape[-1]))

    return LazyTensor.of_codes(shape, mx.float32, scheme.mode.upper(), scheme, read)


def _folded(codes: LazyTensor, scales: Entry, factor: float) -> LazyTensor | None:
    """Fold `factor` into the scales, if every product is exact in E4M3."""
    assert codes.encoding and codes.encoding.scheme

    def products(stored: mx.array) -> mx.array:
        return mx.from_fp8(stored, mx.float32) * factor

    def read(start: int, stop: int) -> QuantizedTensor:
        rows = stored_codes(codes, start, stop)
        return replace(rows, scales=mx.to_fp8(products(rows.scales)))

    is_power_of_two = math.frexp(factor)[0] == 0.5
    if not is_power_of_two:
        return None
    stored = replace(scales, dtype="U8").lazy()
    for span in stored.spans():
        exact = products(stored.open()(*span))
        if not mx.array_equal(mx.from_fp8(mx.to_fp8(exact), mx.float32), exact):
            return None
    name = codes.encoding.name
    return LazyTensor.of_codes(codes.shape, codes.dtype, name, codes.encoding.scheme, read)


def _scaled(
    name: str, codes: LazyTensor, scales: Entry, scale_name: str, overall: LazyTensor
) -> LazyTensor:
    matrices = codes.rows // codes.shape[-2]
    # Fused experts may have one scale for each of their halves.
    by_halves = overall.shape == (matrices, 2) and codes.shape[-2] % 2 == 0
    if overall.size not in (1, matrices) and not by_halves:
        raise SourceError(f"the scale of {name}, {overall.shape}, does not fit {codes.shape}")
    factors = evaluated(as_factors(scale_name, overall.read()))
    values = np.unique(np.array(factors))
    folded = _folded(codes, scales, float(values[0])) if len(values) == 1 else None

    def finite_factors() -> mx.array:
        # Check only when the tensor is read, because tensors that are not downloaded read as zeros.
        if not np.isfinite(values).all():
            raise QuantizationError(f"{scale_name} is not finite; the source model is damaged")
        return factors

    return folded or with_matrix_scales(codes, overall.size, finite_factors)


def read_fp4(tensors: dict[str, LazyTensor], entries: Mapping[str, Entry]) -> dict[str, LazyTensor]:
    """Join each layer's codes and scales into one tensor under the weight's name."""
    tensors = dict(tensors)
    for name, packed, scales, overall in _layers(entries):
        del tensors[packed], tensors[scales]
        tensors[name] = _codes(name, entries[packed], entries[scales])
        if overall in tensors:
            factors = tensors.pop(overall)
            tensors[name] = _scaled(name, tensors[name], entries[scales], overall, factors)
        elif overall and entries[scales].dtype == "F8_E4M3":
            raise SourceError(f"{name} is NVFP4, and the source lacks its {overall}")
    return tensors
