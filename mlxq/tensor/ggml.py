"""GGML's block formats, each as a function from blocks of bytes to codes, scales and biases."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxq.tensor.packing import pack
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme

# uint8 [blocks, bytes] -> uint8 codes [blocks, values], float32 scales and biases [blocks, groups]
Parts = tuple[mx.array, mx.array, mx.array]


def _half(blocks: mx.array, at: int) -> mx.array:
    return mx.contiguous(blocks[:, at : at + 2]).view(mx.float16).astype(mx.float32)


def _fields(data: mx.array, bits: int, run: int) -> mx.array:
    """Split bytes into fields of `bits`. Within each run of bytes, the lowest fields come first."""
    shifts = mx.arange(0, 8, bits).astype(mx.uint8)[:, None]
    return ((data.reshape(len(data), -1, 1, run) >> shifts) & (2**bits - 1)).flatten(1)


def _five_bits(data: mx.array) -> mx.array:
    return _fields(data[:, 4:], 4, 16) | (_fields(data[:, :4], 1, 1) << 4)


def _centred(codes: mx.array, scales: mx.array, zero: int) -> Parts:
    return codes, scales, -zero * scales


def _k_grid(blocks: mx.array) -> tuple[mx.array, mx.array]:
    """Read eight 6-bit scales and minimums from 12 bytes. The last four are split across bytes."""
    first = blocks[:, 4:12].reshape(-1, 2, 4)
    rest = _fields(blocks[:, 12:16], 4, 4)
    sixes = mx.concatenate([first & 63, rest.reshape(-1, 2, 4) | (first >> 6 << 4)], -1)
    return _half(blocks, 0) * sixes[:, 0], -_half(blocks, 2) * sixes[:, 1]


def _q5_k(blocks: mx.array) -> Parts:
    codes = _fields(blocks[:, 48:], 4, 32) | (_fields(blocks[:, 16:48], 1, 32) << 4)
    return codes, *_k_grid(blocks)


def _q6_k(blocks: mx.array) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) << 4)
    return _centred(codes, _half(blocks, 208) * blocks[:, 192:208].astype(mx.int8), 32)


def repack_mxfp4(rows: mx.array) -> QuantizedTensor:
    """Repack rows of GGML's MXFP4 blocks, each an exponent and 32 codes, in MLX's order."""
    blocks = rows.reshape(-1, 17)
    codes = _fields(blocks[:, 1:], 4, 16).reshape(len(rows), -1)
    scales = blocks[:, 0]
    scales = scales.reshape(len(rows), -1)
    return QuantizedTensor(pack(codes, 4), scales, None, Scheme("mxfp4"), codes.shape)


@dataclass(frozen=True)
class Codec:
    """One of GGML's block formats. `parts` decodes its blocks."""

    bits: int
    group_size: int
    block_values: int
    block_bytes: int
    parts: Callable[[mx.array], Parts]

    def _rows(self, rows: mx.array) -> list[mx.array]:
        return [x.reshape(len(rows), -1) for x in self.parts(rows.reshape(-1, self.block_bytes))]

    def dequantize(self, rows: mx.array) -> mx.array:
        """Decode uint8 [rows, bytes] into float32 [rows, values]."""
        codes, scales, biases = self._rows(rows)
        groups = codes.reshape(*scales.shape, -1)
        return (groups * scales[..., None] + biases[..., None]).flatten(1)

    def repack(self, rows: mx.array) -> QuantizedTensor:
        """Return the same codes in MLX's order."""
        codes, scales, biases = self._rows(rows)
        scheme = Scheme(f"uint{self.bits}", self.group_size)
        return QuantizedTensor.from_codes(codes, scales, biases, scheme)


CODECS = {
    "q4_0": Codec(4, 32, 32, 18, lambda b: _centred(_fields(b[:, 2:], 4, 16), _half(b, 0), 8)),
    "q4_1": Codec(4, 32, 32, 20, lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "q5_0": Codec(5, 32, 32, 22, lambda b: _centred(_five_bits(b[:, 2:]), _half(b, 0), 16)),
    "q5_1": Codec(5, 32, 32, 24, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "q8_0": Codec(8, 32, 32, 34, lambda b: _centred(b[:, 2:] ^ 128, _half(b, 0), 128)),
    "q4_k": Codec(4, 32, 256, 144, lambda b: (_fields(b[:, 16:], 4, 32), *_k_grid(b))),
    "q5_k": Codec(5, 32, 256, 176, _q5_k),
    "q6_k": Codec(6, 16, 256, 210, _q6_k),
}
