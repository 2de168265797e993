"""What a model takes while it writes, and what a Mac has to give: `--fit` and the cards."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxq.runtime import OptionError
from mlxq.runtime.memory import total_memory

GIB = 1 << 30
MACS = tuple(n * GIB for n in (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512))
# The stock libraries read a prompt in steps of this many tokens.
PREFILL_STEP = 2048
_SMALLEST_LARGE_MAC = 36 * GIB
_MEMORY = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")


def gpu_share(memory: int) -> int:
    """What macOS lets the GPU use by default."""
    return memory * 2 // 3 if memory < _SMALLEST_LARGE_MAC else memory * 3 // 4


def smallest_mac(needed: int) -> int | None:
    return next((memory for memory in MACS if gpu_share(memory) >= needed), None)


def mac_text(memory: int) -> str:
    """As Apple names it, in powers of 1024."""
    return f"{memory / GIB:.3g} GB" if memory >= GIB else f"{1024 * memory / GIB:.4g} MB"


def parse_memory(asked: str | int) -> tuple[int, int]:
    """A Mac's memory, and the GPU's share of it."""
    text = str(asked).strip().lower()
    if text == "auto":
        memory = total_memory()
        return memory, mx.device_info().get("max_recommended_working_set_size", gpu_share(memory))
    match = _MEMORY.fullmatch(text)
    memory = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if memory < 4096:
        raise OptionError(f"--fit {asked!r} is not a Mac's memory with its unit, as 16GB, or auto")
    return memory, gpu_share(memory)


@dataclass(frozen=True)
class LayerCache:
    """It grows by `token_bytes` up to its `window`, in whole `step`s. A state does not grow."""

    fixed_bytes: int
    token_bytes: float
    window: int | None = None
    step: int = 1
    quantizes: bool = False

    def tokens(self, context: int, prefill_step: int) -> int:
        held = min(context, self.window + prefill_step) if self.window else context
        return held if self.token_bytes else 0

    def nbytes(self, context: int, prefill_step: int, bits: int | None) -> int:
        room = math.ceil(self.tokens(context, prefill_step) / self.step) * self.step
        share = (bits + 0.5) / 16 if bits else 1
        return self.fixed_bytes + math.ceil(room * self.token_bytes * share)


@dataclass(frozen=True)
class Need:
    """Bytes beside the weights. The CPU build takes `cpu_extra` more than Metal."""

    cache: int
    scratch: int
    cpu_extra: int

    @property
    def total(self) -> int:
        return self.cache + self.scratch


@dataclass(frozen=True)
class Appetite:
    """`scratch` takes the tokens of a step, those that they attend to, and whether on Metal."""

    caches: Sequence[LayerCache]
    scratch: Callable[[int, int, bool], int]

    @property
    def cache_quantizes(self) -> bool:
        growing = [cache for cache in self.caches if cache.token_bytes]
        return bool(growing) and all(cache.quantizes for cache in growing)

    def with_draft_head(self) -> "Appetite":
        """The head is one more layer, with a cache like the largest of the others."""
        largest = sorted(self.caches, key=lambda cache: (cache.token_bytes, not cache.window))[-1:]
        return replace(self, caches=[*self.caches, *largest])

    def at(self, context: int, prefill_step: int = PREFILL_STEP, bits: int | None = None) -> Need:
        """With the cache in so many `bits`, Metal holds attention's scores as a CPU does."""
        step = min(context, prefill_step)
        sizes = [cache.nbytes(context, step, bits) for cache in self.caches]
        keys = max([step, *(cache.tokens(context, step) for cache in self.caches)])
        own, on_cpu = self.scratch(step, keys, not bits), self.scratch(step, keys, False)
        # A layer's cache is copied when it grows.
        return Need(sum(sizes), own + max(sizes, default=0), on_cpu - own)


@dataclass(frozen=True)
class Fit:
    """The sum behind `--fit`, in bytes.

    Attributes:
        memory_bytes, limit_bytes: The Mac's memory, and the GPU's share of it.
        context: The tokens of the prompt and the answer together.
        weights_bytes, draft_bytes: All the weights, and those of a draft head among them.
        cache_bytes, scratch_bytes: The KV cache, and what reading the prompt takes besides.
        peak_bytes: Those and the weights: the prediction for Metal.
        cpu_extra_bytes: What MLX's CPU build takes on top of that.
    """

    memory_bytes: int
    limit_bytes: int
    context: int
    weights_bytes: int
    cache_bytes: int
    scratch_bytes: int
    peak_bytes: int
    cpu_extra_bytes: int
    draft_bytes: int = 0

    def __getitem__(self, name: str) -> Any:
        """As the report's other figures are read."""
        return vars(self)[name]
