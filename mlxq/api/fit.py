"""The memory that a plan will run in: the budget of `--fit`, and the figures for the card."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress

from mlxq.api.draft import draft_bytes
from mlxq.api.job import Job
from mlxq.output.shards import Layout
from mlxq.plan.memory import PREFILL_STEP, Appetite, Fit, mac_text, parse_memory, smallest_mac
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, SourceError, size_text

_USUAL_CONTEXT, _LONGEST_ON_A_CARD = 8192, 131_072
_CONTEXT_STEP = 256
# Bits per weight: under the first, quality falls fast. The second is 4 bits in groups of 64.
_POOR, _GOOD = 3.75, 4.5


def _appetite(job: Job, plan: Plan) -> Appetite:
    assert plan.dtype
    if appetite := job.opened.appetite(plan.dtype):
        return appetite
    raise OptionError("--fit is for models that write text with a KV cache; use --max-size")


def _appetite_with_draft(job: Job, plan: Plan) -> Appetite:
    appetite = _appetite(job, plan)
    return appetite.with_draft_head() if plan.draft else appetite


def fit_of(job: Job, plan: Plan, weights: int | None = None) -> Fit:
    """With the plan's weights, or with so many bytes in their place. A draft head comes on top."""
    assert job.options.fit
    weights = Layout(plan.stored()).nbytes if weights is None else weights
    draft = draft_bytes(plan)
    context = job.options.context or min(_USUAL_CONTEXT, job.opened.architecture.context_length)
    need = _appetite_with_draft(job, plan).at(context)
    parts = weights + draft, need.cache, need.scratch
    return Fit(*parse_memory(job.options.fit), context, *parts, sum(parts), need.cpu_extra, draft)


def sum_text(fit: Fit) -> str:
    weights = f"{size_text(fit.weights_bytes)} of weights"
    if fit.draft_bytes:
        weights += f" ({size_text(fit.draft_bytes)} of them the draft head's)"
    return (
        f"{weights} + {size_text(fit.cache_bytes)} of KV cache + "
        f"{size_text(fit.scratch_bytes)} for reading the prompt = {size_text(fit.peak_bytes)} at "
        f"{fit.context} tokens, where the GPU of a Mac of {mac_text(fit.memory_bytes)} may use "
        f"{size_text(fit.limit_bytes)}"
    )


def _remedies(appetite: Appetite, fit: Fit) -> Iterator[str]:
    """What would make room for these weights."""
    room = fit.limit_bytes - fit.weights_bytes
    contexts = range(_CONTEXT_STEP, fit.context, _CONTEXT_STEP)
    if fitting := bisect_right(contexts, room, key=lambda context: appetite.at(context).total):
        yield f"a shorter context (--context {contexts[fitting - 1]})"
    if 0 < fit.peak_bytes - fit.limit_bytes <= fit.draft_bytes:
        yield "no draft head (--no-draft)"
    ways: list[tuple[int | None, int]] = [(None, PREFILL_STEP // 4)]
    ways += [(bits, step) for bits in (8, 4) for step in (256, 32) if appetite.cache_quantizes]
    for bits, step in ways:
        size = fit.limit_bytes - fit.draft_bytes - appetite.at(fit.context, step, bits).total
        if size > fit.weights_bytes - fit.draft_bytes:
            what = "a quantized KV cache" if bits else "shorter steps through the prompt"
            flags = f"--kv-bits {bits} " * bool(bits) + f"--prefill-step-size {step}"
            yield f"{what} (convert with --max-size {size}, and run mlx-lm with {flags})"
            break
    if mac := smallest_mac(fit.peak_bytes):
        yield f"a Mac of {mac_text(mac)}"


def _advice(job: Job, plan: Plan, fit: Fit) -> str:
    remedies = ", or ".join(_remedies(_appetite_with_draft(job, plan), fit))
    return f"would fit with {remedies}" if remedies else "would fit no Mac at this context"


def room_for_weights(job: Job, plan: Plan, least: int) -> int:
    """`least` is the size of the smallest plan."""
    fit = fit_of(job, plan, least)
    if fit.peak_bytes > fit.limit_bytes:
        raise OptionError(
            f"nothing fits: the smallest model needs {sum_text(fit)}. It {_advice(job, plan, fit)}"
        )
    return fit.limit_bytes - fit.draft_bytes - fit.cache_bytes - fit.scratch_bytes


def tell_of_fit(job: Job, plan: Plan, room: int, most: int) -> None:
    """`room` is the bytes that the weights may take, and `most` the size of the largest plan."""
    fit, progress = fit_of(job, plan, min(room, most)), job.progress
    if fit.context > (longest := job.opened.architecture.context_length):
        progress.warn(f"--context {fit.context} is more than the model's own, of {longest} tokens.")
    if room < most and (bits := 8 * room / plan.parameters) < _POOR:
        better = fit_of(job, plan, round(_GOOD * plan.parameters / 8))
        progress.warn(
            f"Only {bits:.2f} bits per weight fit, so the quality will be poor, and a smaller "
            f"model may do better. At {_GOOD} bits per weight it {_advice(job, plan, better)}."
        )
    if room > 2 * plan.parameters and not job.opened.source.format:
        progress.note("The model would fit unquantized too: --bits 16.")
    if job.opened.task.library == "mlx-vlm":
        progress.note("The memory is that for text. A picture or a sound takes more.")


def memory_by_context(job: Job, plan: Plan) -> list[dict[str, int]] | None:
    """None for a model that has no context, or whose code cannot be run on shapes alone."""
    longest = min(_LONGEST_ON_A_CARD, job.opened.architecture.context_length)
    weights, contexts = Layout(plan.stored()).nbytes, {max(1, longest // n) for n in (16, 4, 1)}
    contexts |= {job.options.context} if job.options.context else set()
    with suppress(SourceError, OptionError):
        appetite = _appetite(job, plan)
        return [{"context": n, "bytes": weights + appetite.at(n).total} for n in sorted(contexts)]
    return None
