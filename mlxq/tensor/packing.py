"""Packing codes into a little-endian bitstream, which is MLX's layout for a row."""

import math

import mlx.core as mx

_WORDS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def _codes_per_word(bits: int) -> int:
    """Return the fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def pack(codes: mx.array, bits: int) -> mx.array:
    """Pack uint8 codes. The result is [..., width * bits / 8] if rows fill whole bytes, or flat."""
    count = _codes_per_word(bits)
    if codes.ndim == 0 or codes.shape[-1] % count:
        padded = mx.pad(codes.reshape(-1), (0, -codes.size % count))
        return pack(padded, bits)[: math.ceil(codes.size * bits / 8)]
    rows = codes.shape[:-1]
    words = codes
    held = 1
    while held < count:  # Close the gap between the two halves of each wider word.
        words = words.view(_WORDS[2 * held])
        low = words & ((1 << 8 * held) - 1)
        words = low | ((words >> 8 * held) << bits * held)
        held *= 2
    if bits * count == 8:
        return words.astype(mx.uint8)
    return words.view(mx.uint8).reshape(*rows, -1, count)[..., : bits * count // 8].flatten(-2)


def unpack(packed: mx.array, bits: int, shape: tuple[int, ...]) -> mx.array:
    """Unpack uint8 codes of `shape`."""
    count = _codes_per_word(bits)
    used = bits * count // 8
    if not shape or shape[-1] % count:
        size = math.prod(shape)
        padded = mx.pad(packed, (0, -packed.size % used))
        return unpack(padded, bits, (size + -size % count,))[:size].reshape(shape)
    if used == 1:
        words = packed.astype(_WORDS[count])
    else:
        spread = packed.reshape(*shape[:-1], -1, used)
        spread = mx.pad(spread, [(0, 0)] * len(shape) + [(0, count - used)])
        words = spread.flatten(-2).view(_WORDS[count])
    held = count // 2
    while held:
        low = words & ((1 << bits * held) - 1)
        words = (low | ((words >> bits * held) << 8 * held)).view(_WORDS[held])
        held //= 2
    return words
