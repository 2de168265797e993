"""How much memory Macs have, and how much of it their GPU may use."""

import re

import mlx.core as mx

from mlxq.runtime import OptionError
from mlxq.runtime.memory import total_memory

GIB = 1 << 30
MACS = tuple(size * GIB for size in (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512))
_SMALLEST_LARGE_MAC = 36 * GIB
_MEMORY = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")
_UNITS = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
# A smaller number must have been given without its unit.
_LEAST_MEMORY = 4096


def gpu_share(memory: int) -> int:
    """Return the bytes that macOS lets the GPU use by default."""
    return memory * 2 // 3 if memory < _SMALLEST_LARGE_MAC else memory * 3 // 4


def smallest_mac(needed: int) -> int | None:
    """Return the memory of the smallest Mac whose GPU may use this many bytes, if there is one."""
    return next((memory for memory in MACS if gpu_share(memory) >= needed), None)


def mac_text(memory: int) -> str:
    """Write a Mac's memory as Apple does, in powers of 1024."""
    return f"{memory / GIB:.3g} GB" if memory >= GIB else f"{1024 * memory / GIB:.4g} MB"


def macs_for(needed: int) -> str:
    """Describe the Macs whose GPU may use this many bytes."""
    memory = smallest_mac(needed)
    if memory is None:
        return "no single Mac"
    return "any Apple-silicon Mac" if memory == MACS[0] else f"a Mac of {mac_text(memory)} or more"


def parse_memory(asked: str | int) -> tuple[int, int]:
    """Return the bytes of a Mac's memory, given as `16GB` or `auto`, and the GPU's share."""
    text = str(asked).strip().lower()
    if text == "auto":
        memory = total_memory()
        return memory, mx.device_info().get("max_recommended_working_set_size", gpu_share(memory))
    match = _MEMORY.fullmatch(text)
    memory = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if memory < _LEAST_MEMORY:
        raise OptionError(
            f"--fit {asked!r} is not a Mac's memory with its unit, such as 16GB, or auto"
        )
    return memory, gpu_share(memory)
