"""Planning each size of a run from the source's headers. No weights are read."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.conversion.best import best_effort, same_size_budget
from mlxq.conversion.draft import Draft, find_draft, is_for_draft, plan_draft
from mlxq.conversion.fitting import budget_to_fit, check_memory_options
from mlxq.conversion.inputs import check_against_config
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.report import Reporter, Settings
from mlxq.conversion.sizes import Size
from mlxq.model.arch.advice import mixed_schemes
from mlxq.model.arch.drafter import draft_folder
from mlxq.model.arch.stock import is_glob_pattern
from mlxq.plan.budget import Budget
from mlxq.plan.plan import Plan
from mlxq.plan.planner import make_plan
from mlxq.plan.precision import stored_dtype
from mlxq.plan.request import Advice, Inventory, Repacking, Request
from mlxq.runtime import OptionError, Progress, Silence, some_of
from mlxq.runtime.commands import as_flags
from mlxq.source.binding import BoundModel, bind_model, runs_packed
from mlxq.source.opening import OpenedSource
from mlxq.source.update_rounding import UpdateRounding
from mlxq.storage.formats.companions import possible_licences
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.output.shards import Layout
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.lazy import Encoding
from mlxq.tensor.names import parameter_name

# An architecture's advice gets a note if it adds more than this to the bits per weight.
_NOTABLE_BITS = 0.25
_CHOSEN_BY_BEST = ("bits", "target_bpw", "method", "calibration_tokens", "distill")


@dataclass(frozen=True)
class Planned:
    """The plan for one checkpoint of a run.

    Attributes:
        budget: The size budget that will choose the remaining schemes, if there is one.
    """

    plan: Plan
    budget: Budget | None
    draft: Draft | None
    reporter: Reporter

    @property
    def size(self) -> Size:
        return self.reporter.size

    @property
    def measures_sensitivity(self) -> bool:
        return self.budget is not None and self.budget.settled is None

    @property
    def nbytes(self) -> int:
        """The size of the weights, or the most that a budget allows."""
        return self.budget.limit if self.budget else Layout(self.plan.stored()).nbytes


def _repacks(opened: OpenedSource, options: ConvertOptions) -> bool:
    """Return whether the source has quantized codes that the plan should keep where possible."""
    if opened.source.format == MLX:
        return opened.rounding == UpdateRounding.CODES
    is_foreign = opened.source.format is not None and not runs_packed(opened)
    return is_foreign and not (options.has_budget or options.stays_float)


def _size_name(opened: OpenedSource, size: Size) -> str:
    options = size.options
    if options.fit_chooses:
        return f"fit-{options.fit}".replace(" ", "")
    if options.has_budget:
        return str(options.max_size or f"{options.target_bpw:g}bpw").replace(" ", "")
    if options.dequantize:
        return "float"
    scheme = size.scheme
    if _repacks(opened, options) and not options.names_a_scheme:
        if not opened.source.mlx_scheme:
            return "mlx"
        scheme = opened.source.mlx_scheme
    return f"{options.bits or scheme.bits}bit" if scheme.is_integer else scheme.dtype


def size_suffix(opened: OpenedSource, size: Size) -> str:
    """Return the suffix of a checkpoint's default name, such as `4bit`."""
    return _size_name(opened, size) + ("-best" if size.options.best else "")


def narrows(opened: BoundModel, options: ConvertOptions) -> bool:
    """Return whether the source has no 16-bit type, so that one must be chosen."""
    is_settled = options.dtype or options.dequantize
    return not is_settled and stored_dtype(opened.model.tensors.values()) == mx.float32


def _request(opened: BoundModel, size: Size) -> Request:
    model = opened.model
    options, scheme = size.options, size.scheme
    dtype = FLOATS.get(dtype_name(options.dtype)) or stored_dtype(model.tensors.values())
    if narrows(opened, options):
        dtype = mx.float16  # The calibration stage may change this after testing it.
    presets = {}
    if recipe := options.quant_predicate:
        mixed = mixed_schemes(recipe, model.module, model.layers, scheme.group_size)
        presets = {path: Advice(x, "" if x == scheme else recipe) for path, x in mixed.items()}
    repacking = None
    if _repacks(opened, options):
        asked = scheme if options.recipe else options
        repacking = Repacking(
            names_a_scheme=options.names_a_scheme,
            bits=asked.bits,
            group_size=asked.group_size,
            requantize=options.requantize,
            names_a_mode=bool(options.mode or options.recipe),
        )
    default = None if options.stays_float else scheme
    return Request(default, size.rules, dtype, presets, repacking)


def _note_costly_advice(
    plan: Plan, inventory: Inventory, request: Request, progress: Progress
) -> None:
    costly = [path for path, advice in inventory.advice.items() if advice.costly]
    if not costly or request.repacking or not (request.scheme and request.scheme.is_integer):
        return
    plain = make_plan(inventory.without_costly_advice(), request)
    size, least = (8 * Layout(each.stored()).nbytes / each.parameters for each in (plan, plain))
    if size > least + _NOTABLE_BITS:
        bits = request.scheme.bits
        kept = some_of([path for path in costly if plan.layers[path] != plain.layers[path]])
        progress.note(
            f"The architecture protects {kept}, as in mlx_lm.convert, so {bits} bits cost "
            f"{size:.2f} bits per weight. Instead of --bits, --target-bpw {size:.2f} gives the "
            f"same size with the bits where they are needed most, and --target-bpw {least:.2f} is "
            "smaller."
        )


def _with_merged_layers_named(plan: Plan, opened: BoundModel, progress: Progress) -> Plan:
    """Label the layers whose adapter update was merged on their own grids."""
    merged = {
        path: replace(layer, reason="the adapter, merged on the source's grids")
        for path, layer in plan.layers.items()
        if layer.keeps_codes and parameter_name(path) in opened.binding.trained
    }
    if merged:
        progress.note(
            f"Merging the adapter into {len(merged)} quantized layers by stochastic rounding, "
            "which keeps a small update. The other layers keep their codes."
        )
    return replace(plan, layers=plan.layers | merged)


def _comment_on_plan(plan: Plan, reporter: Reporter, progress: Progress) -> None:
    options = reporter.size.options
    if options.best:
        chosen = {name: getattr(options, name) for name in options.among(_CHOSEN_BY_BEST)}
        progress.note(f"For {reporter.size.output.name}, --best is {shlex.join(as_flags(chosen))}.")
    if plan.draft:
        folder = draft_folder(reporter.size.output)
        progress.note(f"Keeping the draft head in {folder}, for mlx-vlm's --draft-model.")
    if ignored := reporter.opened.ignored_setting:
        progress.warn(f"This model is {ignored.limit_text(reporter.opened.task.library)}.")
    source = reporter.opened.source
    if source.owns_folder and (unknown := possible_licences(source.folder)):
        progress.note(
            f"Not copying {some_of(unknown)}. If that is the model's licence, rename it to LICENSE "
            "or name it in the card's license_link."
        )
    if is_glob_pattern(reporter.size.output):
        progress.note(
            "The stock loaders read brackets, * and ? in a path as a pattern, so give them a "
            "relative path or a link without any. mlxq's own commands take the path as it is."
        )
    if reporter.dropped:
        progress.note(f"Dropping tensors that the model does not use: {some_of(reporter.dropped)}.")
    if options.bits and options.stays_float and source.format:
        progress.warn("The source is quantized, and 16 bits cannot recover what it has lost.")
    if not plan.solved and (options.method or options.calibration):
        progress.warn(
            "The source's codes are kept, so the method and the calibration have no effect."
        )
    if any(layer.scale_name for layer in plan.layers.values()):
        progress.note(
            "Keeping NVFP4's scale for each matrix, which needs a GPU and a current release of "
            f"{reporter.opened.task.library}. For apps with older releases, pass --mode affine "
            "--requantize."
        )
    if options.dry_run and narrows(reporter.opened, options):
        progress.note(
            "The source is float32: it becomes float16, or bfloat16 if float16 is not safe."
        )


def _encodings(opened: BoundModel, paths: list[str]) -> dict[str, Encoding]:
    """Return the source's encodings of these layers.

    With an adapter, more bits do help, so none apply.
    """
    if opened.adapter:
        return {}
    encodings = {path: opened.inventory.layers[path].encoding for path in paths}
    return {path: x for path, x in encodings.items() if x and not x.is_float}


def _budget(
    plan: Plan,
    inventory: Inventory,
    reporter: Reporter,
    progress: Progress,
) -> Budget:
    """Return the budget for the layers that neither a rule nor the architecture has fixed."""
    opened = reporter.opened
    options = reporter.size.options
    rules = [rule for rule in reporter.size.rules if not is_for_draft(rule)]
    settled = {path for rule in rules for path in rule.matching(plan.layers)}
    settled |= {*inventory.advice, *plan.copies.values()}
    free = [path for path in plan.solved if path not in settled]
    if not free:
        raise OptionError(
            "--layer sets every layer, which leaves nothing for a size budget to choose"
        )

    def size(candidate: Plan) -> int:
        others = reporter.most_other_bytes(candidate) if options.max_size else 0
        return Layout(candidate.stored()).nbytes + others

    limits = options.max_size, options.target_bpw, options.group_size
    budget = Budget(plan, free, size, *limits, _encodings(opened, free))
    if options.fit_chooses and options.fit is not None:
        budget = budget_to_fit(opened, budget, reporter.size, options.fit, progress)
    budget.check()
    return budget


def _plan_size(opened: BoundModel, size: Size, progress: Progress) -> Planned:
    options = size.options
    draft = find_draft(opened, size)
    request = _request(opened, size)
    # With a budget, measurements replace the architecture's costly advice.
    inventory = opened.inventory.without_costly_advice() if options.has_budget else opened.inventory
    of_model = replace(request, rules=[rule for rule in request.rules if not is_for_draft(rule)])
    plan = _with_merged_layers_named(make_plan(inventory, of_model), opened, progress)
    _note_costly_advice(plan, inventory, of_model, progress)
    if draft:
        has_16_bits = stored_dtype(opened.model.tensors.values()) != mx.float32
        plan = replace(plan, draft=plan_draft(draft, request, has_16_bits))

    adapter_repo = opened.adapter.folder.repo_id if opened.adapter else None
    reporter = Reporter(
        opened=opened,
        size=size,
        settings=Settings(size.method.name, size.recorded(), adapter_repo),
        dropped=[name for name in opened.binding.dropped if not (draft and name in draft.used)],
    )
    _comment_on_plan(plan, reporter, progress)
    budget = _budget(plan, inventory, reporter, progress) if options.has_budget else None
    planned = Planned(plan, budget, draft, reporter)
    check_memory_options(opened, plan, size, planned.nbytes, progress)
    return planned


def _expanded(bound: BoundModel, size: Size) -> Size:
    """Return the size with the options that `--best` stands for."""
    if not size.options.best:
        return size
    planned = _plan_size(bound, size, Silence())
    if budget := same_size_budget(bound, size, planned.plan):
        with suppress(OptionError):  # The rules or a few large layers may leave nothing to choose.
            planned = _plan_size(bound, size.with_options(**budget), Silence())
    size = planned.size
    return size.with_options(**best_effort(bound, size, planned.plan, planned.nbytes))


def plan_sizes(bound: BoundModel, sizes: Sequence[Size], progress: Progress) -> list[Planned]:
    """Plan each size, and refuse everything that the headers rule out."""
    return [_plan_size(bound, size, progress) for size in sizes]


def preview(
    opened: OpenedSource, sizes: Sequence[Size], progress: Progress
) -> tuple[BoundModel, list[Planned]]:
    """Bind and plan without downloading any weights. The plans' sizes have `--best` expanded.

    A source that still has to be downloaded will be planned again, and gives its notes then.
    """
    for size in sizes:
        check_against_config(opened, size)
    if not (opened.source.is_downloaded or sizes[0].options.dry_run):
        progress = Silence()
    bound = bind_model(opened, progress)
    return bound, plan_sizes(bound, [_expanded(bound, size) for size in sizes], progress)


def download(
    bound: BoundModel, planned: list[Planned], progress: Progress
) -> tuple[BoundModel, list[Planned]]:
    """Download the source of a preview, and plan again if its weights were missing."""
    had_weights = bound.source.is_downloaded
    bound.source.download()
    if had_weights:
        return bound, planned
    bound = bind_model(bound, progress)
    return bound, plan_sizes(bound, [x.size for x in planned], progress)
