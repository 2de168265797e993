"""Resolving the options once, into a record of decisions for each size of a run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxq.calibration.cache import NO_CACHE, StatisticsCache
from mlxq.calibration.sets import CalibrationRequest
from mlxq.conversion.options import (
    FLOAT_BITS,
    ConvertOptions,
    Trait,
    options_with,
    size_options,
    with_size,
)
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.methods.method import Method
from mlxq.methods.table import BEST, find_method
from mlxq.model.arch.kv_cache import check_kv_bits
from mlxq.model.arch.unused import Omissions
from mlxq.model.engine.model import LazyModel
from mlxq.model.memory.macs import parse_memory
from mlxq.plan.budget import parse_size
from mlxq.plan.rules import Rule, parse_rules
from mlxq.quality.report import PLACEHOLDER
from mlxq.runtime import OptionError, Progress, choices
from mlxq.runtime.arguments import check_range
from mlxq.runtime.commands import flag
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.storage.formats.recipe import read_recipe
from mlxq.storage.hub.addresses import repo_name
from mlxq.storage.hub.upload_plan import UploadOptions
from mlxq.tasks.text import DISTILL_TOKENS
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.scheme import Scheme

MIXED_RECIPES = ("mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6")
# The limit for text that the model samples itself.
_MOST_SAMPLED_TOKENS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Size:
    """One checkpoint of a run, and every decision that follows from its options.

    Attributes:
        options: What the user gave.
        has_siblings: The run makes other sizes too.
        scheme: The scheme of a layer that no rule covers.
        layer_rules: The rules of `--layer`.
        rules: The recipe's rules followed by `layer_rules`. The last match wins.
        calibrates: The method uses statistics of the layers' inputs.
        runs_model: The size cannot be made without running the model, even by `rtn`.
        distill_tokens: How many tokens to distill on, or None if the size is not distilled.
        checks: The size ends with a smoke check.
        evaluates: The size is fully evaluated for the card of its upload.
        output: The folder to write. A model that is quantized into memory has none.
    """

    options: ConvertOptions
    has_siblings: bool
    scheme: Scheme
    layer_rules: Sequence[Rule]
    rules: Sequence[Rule]
    method: Method
    calibrates: bool
    runs_model: bool
    distill_tokens: int | None
    seed: int
    checks: bool
    evaluates: bool
    omissions: Omissions
    upload: UploadOptions
    task_request: TaskRequest | None
    output: Path = Path(os.devnull)

    def with_options(self, **changes: Any) -> "Size":
        """Resolve the size again with some options changed."""
        changed = resolve(replace(self.options, **changes), self.has_siblings)
        return replace(changed, output=self.output)

    @property
    def calibration_path(self) -> Path | None:
        """The calibration data, if it is a file or a folder."""
        data = self.options.calibration
        return Path(data).expanduser() if isinstance(data, str | os.PathLike) else None

    @property
    def input_paths(self) -> list[Path]:
        """The inputs that the output must not replace. A recipe is already read, so it may be."""
        given = self.options
        paths = self.calibration_path, given.adapter, given.statistics, given.text, given.data
        return [Path(path).expanduser() for path in paths if path]

    def calibration_request(
        self,
        fresh_model: Callable[[], LazyModel],
        progress: Progress,
        ranks: Ranks = ALONE,
        cache: StatisticsCache = NO_CACHE,
        streams: bool = False,
    ) -> CalibrationRequest:
        data = self.options.calibration
        return CalibrationRequest(
            fresh_model=fresh_model,
            progress=progress,
            data=self.calibration_path or (data if isinstance(data, Sequence) else None),
            tokens=self.options.calibration_tokens,
            distill_tokens=self.distill_tokens,
            seed=self.seed,
            needs_full="batches" in self.method.needs,
            least_tokens=self.method.tokens,
            may_grow=self.options.best or not self.options.calibration_tokens,
            ranks=ranks,
            calibrates=self.calibrates,
            cache=cache,
            streams=streams,
        )

    def recorded(self) -> dict[str, Any]:
        """Return the given options that affect the weights. A path is cut to its last name."""
        options = self.options
        recorded = {x: getattr(options, x) for x in options.among(options_with(Trait.RECORDED))}
        for name in options.among(("recipe", "calibration", "adapter")):
            value = getattr(options, name)
            is_path = isinstance(value, str | os.PathLike)
            recorded[name] = Path(value).absolute().name if is_path else PLACEHOLDER
        if self.layer_rules:
            recorded["layers"] = [str(rule) for rule in self.layer_rules]
        return recorded


def _check_values(options: ConvertOptions) -> None:
    if options.quant_predicate not in (None, *MIXED_RECIPES):
        given = options.quant_predicate
        known = choices(MIXED_RECIPES)
        raise OptionError(f"unknown --quant-predicate {given!r}; choose from {known}")
    if options.dtype is not None and dtype_name(options.dtype) not in FLOATS:
        raise OptionError(f"unknown --dtype {options.dtype!r}; choose from {choices(FLOATS)}")
    if options.bits == FLOAT_BITS and dtype_name(options.dtype) == "float32":
        raise OptionError("--bits 16 cannot be combined with --dtype float32")
    if options.calibration is None:
        check_range("--calibration-tokens", options.calibration_tokens, 16, _MOST_SAMPLED_TOKENS)
        check_range("--distill-tokens", options.distill_tokens, 512, _MOST_SAMPLED_TOKENS)
    check_kv_bits(options.kv_bits)
    if options.max_size is not None:
        parse_size(options.max_size)
    if options.fit is not None:
        parse_memory(options.fit)


def _check_method(size: Size) -> None:
    options = size.options
    affine_only = options.among(("quant_predicate", "target_bpw", "max_size", "distill"))
    if not size.scheme.is_integer and affine_only:
        raise OptionError(f"{flag(affine_only[0])} needs --mode affine, not {size.scheme}")
    if options.quant_predicate and options.bits not in (None, size.scheme.bits):
        raise OptionError(f"{options.quant_predicate} sets the bits itself; drop --bits")
    unused = options.among(("calibration", "statistics"))
    if unused and not (size.calibrates or size.runs_model):
        raise OptionError(f"rounding to nearest uses no {flag(unused[0])}; drop one of the two")
    samples_text = "batches" in size.method.needs
    if options.calibration_tokens and options.calibration is None and not samples_text:
        raise OptionError("--calibration-tokens needs --calibration, or a method that samples")


def _default_scheme(options: ConvertOptions) -> Scheme:
    bits = None if options.stays_float else options.bits
    if options.quant_predicate:
        bits = int(options.quant_predicate.split("_")[1])
    return Scheme.for_mlx(bits, options.group_size, options.mode or "affine")


def resolve(options: ConvertOptions, has_siblings: bool = False) -> Size:
    """Validate the options of one size, and make its decisions. Only a recipe is read.

    Raises:
        OptionError: An option is invalid, or contradicts another.
    """
    _check_values(options)
    repos = options.among(("upload_repo", "base_model"))
    ids: dict[str, Any] = {name: repo_name(getattr(options, name)) for name in repos}
    options = replace(options, **ids)
    recipe = None if options.recipe is None else read_recipe(Path(options.recipe).expanduser())
    implied = BEST.name if options.best else recipe.method if recipe else None
    method = find_method(options.method or implied)
    scheme = recipe.default if recipe else _default_scheme(options)
    layer_rules = parse_rules(options.layers, scheme)
    uploads = options.upload_repo is not None
    checks_by_default = bool(method.needs) or has_siblings or uploads
    patterns = [options.drop] if isinstance(options.drop, str) else options.drop or ()
    size = Size(
        options=options,
        has_siblings=has_siblings,
        scheme=scheme,
        layer_rules=layer_rules,
        rules=[*(recipe.rules if recipe else ()), *layer_rules],
        method=method,
        calibrates=bool(method.needs) and not options.stays_float,
        runs_model="batches" in method.needs or options.has_budget or options.distill,
        distill_tokens=(options.distill_tokens or DISTILL_TOKENS) if options.distill else None,
        seed=options.seed or 0,
        checks=checks_by_default if options.check is None else bool(options.check),
        evaluates=uploads and options.check is not False,
        omissions=Omissions(options.text_only, tuple(pattern.strip() for pattern in patterns)),
        upload=UploadOptions(options.private, options.public, options.force, options.create_pr),
        task_request=TaskRequest.of(options.tasks, options.task_limit),
    )
    _check_method(size)
    return size


def _label(options: ConvertOptions) -> str:
    """Return the suffix of the repo of one size of a family."""
    name = f"{options.bits}bit" if options.bits else options.mode
    if options.target_bpw:
        name = f"{options.target_bpw:g}bpw"
    return f"{name}-best" if options.best else f"{name}"


def resolve_sizes(bits: int | Sequence[int | str] | None, options: dict[str, Any]) -> list[Size]:
    """Resolve each size of `bits`. Among several, each ignores the options that it cannot take."""
    if not isinstance(bits, Sequence):
        return [resolve(ConvertOptions(bits=bits, **options))]
    entries = [size_options(entry) for entry in bits]
    if not entries or any(entries.count(entry) > 1 for entry in entries):
        raise OptionError(f"--bits must list each size once, and not {bits!r}")
    has_siblings = len(entries) > 1
    sizes = []
    for entry, own in zip(bits, entries, strict=True):
        ignored: Sequence[str] = ()
        if has_siblings and own.get("bits") == FLOAT_BITS:
            ignored = options_with(Trait.QUANTIZING)
        elif has_siblings and "mode" in own:
            ignored = ("group_size", "distill", "distill_tokens")
        taken = {name: value for name, value in options.items() if name not in ignored}
        size = resolve(ConvertOptions(**with_size(taken, entry)), has_siblings)
        if repo := size.options.upload_repo:
            size = size.with_options(upload_repo=f"{repo}-{_label(size.options)}")
        sizes.append(size)
    return sizes


def leading(sizes: Sequence[Size]) -> Size:
    """Return the size whose method and calibration the run shares: one that needs the most."""
    return min(sizes, key=lambda size: (size.options.stays_float, not size.options.has_budget))
