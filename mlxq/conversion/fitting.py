"""A plan's memory use: the target of `--fit`, and the figures for the card."""

from functools import partial

from mlxq.conversion.commands import convert_command
from mlxq.conversion.draft import draft_bytes
from mlxq.conversion.sizes import Size
from mlxq.model.memory.fit import FitTarget
from mlxq.model.memory.footprint import PREFILL_STEP, MemoryFootprint
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.source.binding import BoundModel
from mlxq.storage.output.shards import Layout

_DEFAULT_CONTEXT = 8192
_LONGEST_ON_A_CARD = 131_072
# In bits per weight. Quality falls quickly below the first. The second is 4 bits in groups of 64.
_POOR = 3.75
_GOOD = 4.5


def _footprint(opened: BoundModel, plan: Plan, kv_bits: int | None) -> MemoryFootprint:
    footprint = opened.footprint(plan.dtype, kv_bits) if plan.dtype else None
    if footprint is None:
        raise OptionError("--fit is for models that write text with a KV cache; use --max-size")
    return footprint


def fit_target(opened: BoundModel, plan: Plan, size: Size, memory: str | int) -> FitTarget:
    """Return the memory target that `--fit` and its related flags set, including any draft head."""

    def footprint(kv_bits: int | None) -> MemoryFootprint:
        of_model = _footprint(opened, plan, kv_bits)
        return of_model.with_draft_head() if plan.draft else of_model

    return FitTarget(
        memory=memory,
        context=size.options.context or min(_DEFAULT_CONTEXT, opened.context_length),
        kv_bits=size.options.kv_bits,
        prefill_step=size.options.prefill_step_size or PREFILL_STEP,
        footprint=footprint,
        draft_bytes=draft_bytes(plan),
        command=partial(convert_command, opened, size),
    )


def comment_on_fit(
    target: FitTarget, opened: BoundModel, parameters: int, room: int, most: int, progress: Progress
) -> None:
    """Warn if the result will be poor, and note any alternatives.

    Args:
        room, most: The bytes available for the weights, and the bytes of the largest plan.
    """
    longest = opened.architecture.context_length
    if target.context > longest:
        progress.warn(
            f"--context {target.context} is more than the model's own context of {longest} tokens."
        )
    bits = 8 * room / parameters
    if room < most and bits < _POOR:
        advice = target.advice(round(_GOOD * parameters / 8))
        progress.warn(
            f"Only {bits:.2f} bits per weight fit, so the quality will be poor, and a smaller "
            f"model may do better. At {_GOOD} bits per weight it {advice}."
        )
    if bits > 16 and not opened.source.format:
        progress.note("The model would fit unquantized too: --bits 16.")
    if opened.task.library == "mlx-vlm":
        progress.note("The memory estimate is for text. An image or audio takes more.")


def memory_by_context(opened: BoundModel, plan: Plan, size: Size) -> list[dict[str, int]] | None:
    """Return the model's memory at three context lengths, and at the requested one.

    The result is None for a model that has no context, or that cannot be run on shapes alone.
    """
    try:
        footprint = _footprint(opened, plan, size.options.kv_bits)
    except (SourceError, OptionError):
        return None
    longest = min(_LONGEST_ON_A_CARD, opened.context_length)
    contexts = {max(1, longest // divisor) for divisor in (16, 4, 1)}
    if size.options.context:
        contexts.add(size.options.context)
    step = size.options.prefill_step_size or PREFILL_STEP
    weights = Layout(plan.stored()).nbytes
    return [
        {"context": n, "bytes": weights + footprint.at(n, step).total} for n in sorted(contexts)
    ]
