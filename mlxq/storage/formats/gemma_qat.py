"""Google's format for Gemma's QAT releases: 2, 4 or 8 bits by layer, symmetric about zero."""

import re
from typing import Any

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.storage.formats.packed import IntegerLayer, Tensors
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.packing import unpack

GEMMA_QAT = "Gemma QAT"
# Maps the name of a layer's codes to the name of its scales.
_SCALES = {"weight": "weight_scale", "embedding_quantized": "embedding_scale"}


def _bits(path: str, codes: LazyTensor, settings: dict[str, Any]) -> int:
    """Return the width of the first pattern that matches the layer's name, or the default width."""
    if codes.dtype == mx.int8:
        return 8
    matches = []
    for pattern, entry in (settings.get("module_quant_configs") or {}).items():
        if match := re.search(pattern, path):
            matches.append((match.start(), entry))
    entry = min(matches, key=lambda pair: pair[0])[1] if matches else {}
    return entry.get("num_bits", settings.get("num_bits", 4))


def _layer(codes: LazyTensor, scales: LazyTensor, bits: int) -> IntegerLayer:
    if bits not in (2, 4, 8) or (bits == 8) != (codes.dtype == mx.int8):
        raise ValueError(f"its codes are not of {bits} bits")
    height, packed_width = codes.shape
    width = packed_width * 8 // bits
    if scales.rows != height or width % scales.width:
        raise ValueError("its scales do not fit its codes")

    def read_codes(start: int, stop: int) -> mx.array:
        rows = codes.open()(start, stop)
        return rows.view(mx.uint8) ^ 128 if bits == 8 else unpack(rows, bits, (stop - start, width))

    return IntegerLayer(
        shape=(height, width),
        dtype=scales.dtype,
        bits=bits,
        group_size=width // scales.width,
        codes=read_codes,
        scales=scales.open(),
        zeros=lambda *_: mx.array(2 ** (bits - 1)),
    )


def read_gemma_qat(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """Join each layer's codes and scales into one tensor under the weight's name."""
    result = dict(tensors)
    for name, codes in tensors.items():
        path, _, part = name.rpartition(".")
        if part not in _SCALES or codes.dtype not in (mx.uint8, mx.int8):
            continue
        try:
            scales = result.pop(f"{path}.{_SCALES[part]}")
            layer = _layer(result.pop(name), scales, _bits(path, codes, settings))
        except (ValueError, KeyError, AttributeError, re.error) as error:
            raise SourceError(f"{path} is not a valid {GEMMA_QAT} layer: {error!r}") from None
        result[f"{path}.weight"] = layer.lazy(GEMMA_QAT)
    return result
