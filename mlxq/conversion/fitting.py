"""A plan's memory use: the target of `--fit`, and the figures for the card."""

from dataclasses import replace
from functools import partial

from mlxq.conversion.commands import convert_command
from mlxq.conversion.draft import draft_bytes
from mlxq.conversion.options import MEMORY_OPTIONS
from mlxq.conversion.sizes import Size
from mlxq.model.memory.fit import FitTarget
from mlxq.model.memory.footprint import PREFILL_STEP, MemoryFootprint
from mlxq.plan.budget import Budget
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.source.binding import BoundModel
from mlxq.storage.output.shards import Layout
from mlxq.tensor.scheme import Scheme

_DEFAULT_CONTEXT = 8192
_LONGEST_ON_A_CARD = 131_072
# In bits per weight: the smallest scheme, where quality falls quickly, and 4 bits in groups of 64.
_LEAST = 2.25
_POOR = 3.75
_GOOD = 4.5
# Above this, the loss is too small to notice, while each bit still makes generation slower.
_ENOUGH = Scheme.for_mlx(6)
# Other programs use the GPU too, and the prediction is not exact.
_SPARE_SHARE = 0.05


def _footprint(opened: BoundModel, plan: Plan, kv_bits: int | None) -> MemoryFootprint:
    footprint = opened.footprint(plan.dtype, kv_bits) if plan.dtype else None
    if footprint is None:
        raise OptionError(
            "--fit and --context are for models that write text with a KV cache; use --max-size"
        )
    return footprint


def _context(opened: BoundModel, size: Size) -> int:
    return size.options.context or min(_DEFAULT_CONTEXT, opened.context_length)


def fit_target(opened: BoundModel, plan: Plan, size: Size, memory: str | int) -> FitTarget:
    """Return the memory target that `--fit` and its related flags set, including any draft head."""

    def footprint(kv_bits: int | None) -> MemoryFootprint:
        of_model = _footprint(opened, plan, kv_bits)
        return of_model.with_draft_head() if plan.draft else of_model

    return FitTarget(
        memory=memory,
        context=_context(opened, size),
        kv_bits=size.options.kv_bits,
        prefill_step=size.options.prefill_step_size or PREFILL_STEP,
        footprint=footprint,
        draft_bytes=draft_bytes(plan),
        spare=_SPARE_SHARE if size.options.fit_chooses else 0,
        command=partial(convert_command, opened, size),
    )


def _bits_text(nbytes: int, plan: Plan) -> str:
    return f"{8 * nbytes / plan.parameters:.2f} bits per weight"


def _is_poor(nbytes: int, plan: Plan) -> bool:
    return 8 * nbytes / plan.parameters < _POOR


def _for_a_good_model(target: FitTarget, plan: Plan) -> str:
    return f"At {_GOOD} bits per weight it {target.advice(round(_GOOD * plan.parameters / 8))}"


def budget_to_fit(
    opened: BoundModel, budget: Budget, size: Size, memory: str | int, progress: Progress
) -> Budget:
    """Limit a budget to what fits, and to what is worth having.

    Raises:
        OptionError: Not even the smallest model fits.
    """
    plan = budget.plan
    target = fit_target(opened, plan, size, memory)
    room, least = target.room, budget.least
    if room < least:
        needs = f"{target.fit(least)}, and {target.spare:.0%} of that has to stay free"
        message = f"nothing fits: the smallest model needs {needs}. "
        if not _is_poor(least, plan):
            raise OptionError(f"{message}It {target.advice(least)}")
        raise OptionError(
            f"{message}{_for_a_good_model(target, plan)}. A poor model of "
            f"{_bits_text(least, plan)}, which a smaller model may beat, {target.advice(least)}"
        )
    if room < budget.most and _is_poor(room, plan):
        progress.warn(
            f"Only {_bits_text(room, plan)} fit, so the quality will be poor, and a smaller model "
            f"may do better. {_for_a_good_model(target, plan)}."
        )
    budget = replace(budget, max_size=room, may_fall_short=True)
    schemes = budget.closest_to(_ENOUGH)
    enough = budget.size(budget.with_schemes(schemes))
    # A quantized source that fits keeps its codes, which loses nothing.
    if budget.encodings or room <= enough:
        return budget
    bits = next((x for x in (16, 8) if (x + 0.5) * plan.parameters / 8 < room), None)
    more = f"--bits {bits}" if bits else f"--target-bpw {80 * room // plan.parameters / 10}"
    progress.note(
        f"More would fit, but above {_bits_text(enough, plan)} a model only gets slower, for a "
        f"gain that is hard to notice. To get more anyway, add {more}."
    )
    return replace(budget, max_size=enough, settled=None if size.options.best else schemes)


def check_memory_options(
    opened: BoundModel, plan: Plan, size: Size, nbytes: int, progress: Progress
) -> None:
    """Comment on `--fit` and its related flags, and refuse a given size that does not fit."""
    options = size.options
    if not options.among(("fit", *MEMORY_OPTIONS)):
        return
    _footprint(opened, plan, options.kv_bits)
    longest = opened.architecture.context_length
    if _context(opened, size) > longest:
        progress.warn(
            f"--context {options.context} is more than the model's own context of {longest} tokens."
        )
    if opened.task.library == "mlx-vlm":
        progress.note("The memory estimate is for text. An image or audio takes more.")
    if options.fit is None or options.fit_chooses:
        return
    target = fit_target(opened, plan, size, options.fit)
    if nbytes > target.room:
        room = replace(target, spare=_SPARE_SHARE).room
        smaller = ""
        if 8 * room / plan.parameters >= _LEAST:
            quality = "a poor model" if _is_poor(room, plan) else "a model"
            smaller = f". Without a size, --fit makes {quality} of {_bits_text(room, plan)}"
        raise OptionError(
            f"{_bits_text(nbytes, plan)} do not fit: the model needs {target.fit(nbytes)}. It "
            f"{target.advice(nbytes)}{smaller}"
        )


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
    if size.options.context or size.options.fit:
        contexts.add(_context(opened, size))
    step = size.options.prefill_step_size or PREFILL_STEP
    weights = Layout(plan.stored()).nbytes
    return [
        {"context": n, "bytes": weights + footprint.at(n, step).total} for n in sorted(contexts)
    ]


def bytes_per_token(opened: BoundModel, plan: Plan) -> int | None:
    """Return the bytes of weights that are read for each generated token, if it generates text."""
    if not opened.task.distills:
        return None
    try:
        with blaming(SourceError, "the model does not run"):
            shares = opened.shares_read
    except SourceError:
        return None
    return round(
        sum(x * plan.layers[path].nbytes(plan.dtype_of(path)) for path, x in shares.items())
    )
