"""`--fit`: the room that a Mac's memory leaves for the weights, and what would make more."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from mlxq.memory.footprint import PREFILL_STEP, MemoryFootprint
from mlxq.memory.macs import mac_text, parse_memory, smallest_mac
from mlxq.runtime import OptionError, size_text

_CONTEXT_STEP = 256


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

    def __str__(self) -> str:
        weights = f"{size_text(self.weights_bytes)} of weights"
        if self.draft_bytes:
            weights += f" ({size_text(self.draft_bytes)} of them the draft head's)"
        return (
            f"{weights} + {size_text(self.cache_bytes)} of KV cache + "
            f"{size_text(self.scratch_bytes)} for reading the prompt = "
            f"{size_text(self.peak_bytes)} at {self.context} tokens, where the GPU of a Mac of "
            f"{mac_text(self.memory_bytes)} may use {size_text(self.limit_bytes)}"
        )


@dataclass(frozen=True)
class FitTarget:
    """A Mac and a context that a model is to fit. Each method takes the bytes of its own weights.

    Attributes:
        memory: The value of `--fit`.
        footprint, draft_bytes: With the draft head's cache, and the head's weights.
    """

    memory: str | int
    context: int
    footprint: MemoryFootprint
    draft_bytes: int

    def fit(self, weights: int) -> Fit:
        memory, limit = parse_memory(self.memory)
        need = self.footprint.at(self.context)
        all_weights = weights + self.draft_bytes
        return Fit(
            memory_bytes=memory,
            limit_bytes=limit,
            context=self.context,
            weights_bytes=all_weights,
            cache_bytes=need.cache,
            scratch_bytes=need.scratch,
            peak_bytes=all_weights + need.total,
            cpu_extra_bytes=need.cpu_extra,
            draft_bytes=self.draft_bytes,
        )

    def _cheaper_ways_to_run(self, fit: Fit) -> Iterator[str]:
        """Yield the settings of mlx-lm's that leave room for these weights, the mildest first."""
        ways: list[tuple[int | None, int]] = [(None, PREFILL_STEP // 4)]
        if self.footprint.cache_quantizes:
            ways += [(8, 256), (8, 32), (4, 256), (4, 32)]
        for kv_bits, step in ways:
            room = fit.limit_bytes - self.footprint.at(fit.context, step, kv_bits).total
            if room <= fit.weights_bytes:
                continue
            what = "shorter steps through the prompt"
            flags = f"--prefill-step-size {step}"
            if kv_bits:
                what = "a quantized KV cache"
                flags = f"--kv-bits {kv_bits} {flags}"
            size = room - fit.draft_bytes
            yield f"{what} (convert with --max-size {size}, and run mlx-lm with {flags})"

    def _remedies(self, fit: Fit) -> Iterator[str]:
        room = fit.limit_bytes - fit.weights_bytes
        contexts = range(_CONTEXT_STEP, fit.context, _CONTEXT_STEP)
        fitting = bisect_right(contexts, room, key=lambda tokens: self.footprint.at(tokens).total)
        if fitting:
            yield f"a shorter context (--context {contexts[fitting - 1]})"
        if 0 < fit.peak_bytes - fit.limit_bytes <= fit.draft_bytes:
            yield "no draft head (--no-draft)"
        if way := next(self._cheaper_ways_to_run(fit), None):
            yield way
        if mac := smallest_mac(fit.peak_bytes):
            yield f"a Mac of {mac_text(mac)}"

    def advice(self, weights: int) -> str:
        """Say what would make these weights fit, in words that follow "it"."""
        remedies = ", or ".join(self._remedies(self.fit(weights)))
        return f"would fit with {remedies}" if remedies else "would fit no Mac at this context"

    def room_for_weights(self, smallest: int) -> int:
        """Return the bytes that are left for the weights.

        Raises:
            OptionError: Not even the `smallest` weights fit.
        """
        fit = self.fit(smallest)
        if fit.peak_bytes > fit.limit_bytes:
            raise OptionError(
                f"nothing fits: the smallest model needs {fit}. It {self.advice(smallest)}"
            )
        return fit.limit_bytes - fit.draft_bytes - fit.cache_bytes - fit.scratch_bytes
