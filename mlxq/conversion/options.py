"""What a conversion was asked to do, checked before anything is downloaded."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.calibration.cache import NO_CACHE, StatisticsCache
from mlxq.calibration.sets import CalibrationRequest
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.methods.method import Method
from mlxq.methods.table import find_method
from mlxq.model.arch.kv_cache import check_kv_bits
from mlxq.model.arch.unused import Omissions
from mlxq.model.engine.model import LazyModel
from mlxq.model.memory.macs import parse_memory
from mlxq.plan.budget import parse_size
from mlxq.plan.rules import Rule, parse_rules
from mlxq.quality.report import PLACEHOLDER
from mlxq.runtime import OptionError, Progress, choices
from mlxq.runtime.arguments import MOST_TOKENS, PathLike, check_range
from mlxq.runtime.commands import flag
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.storage.formats.recipe import Recipe, read_recipe
from mlxq.storage.hub.download import repo_name
from mlxq.storage.hub.upload_plan import UploadOptions
from mlxq.tasks.text import DISTILL_TOKENS
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.scheme import Scheme

MIXED_RECIPES = ("mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6")

# A file or a folder, or a list of strings, of chats, or of records as JSON Lines would have them.
Calibration = PathLike | Sequence[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]]
LayerRules = Sequence[str] | Mapping[str, int | str | None]

# An option, and those that make no sense beside it.
_CONFLICTS = {
    "dequantize": (
        *("bits", "group_size", "mode", "method", "layers", "quant_predicate", "calibration"),
        *("requantize", "target_bpw", "max_size", "fit", "recipe", "distill", "statistics"),
    ),
    "private": ("public",),
    "text": ("data",),
    "stream": ("tasks",),
    "fit": ("target_bpw", "max_size", "recipe", "bits", "quant_predicate"),
    "target_bpw": ("max_size", "recipe", "bits", "quant_predicate"),
    # Nothing bounds the room that the tasks' scores take in the card.
    "max_size": ("recipe", "bits", "quant_predicate", "tasks"),
    "recipe": ("bits", "group_size", "mode", "quant_predicate"),
}
_NEEDS = {"distill_tokens": "distill", "task_limit": "tasks"}
_NEEDS |= dict.fromkeys(("context", "kv_bits", "prefill_step_size"), "fit")
_NEEDS |= dict.fromkeys(
    ("private", "public", "force", "create_pr", "text", "data", "tasks"), "upload_repo"
)
_FLOAT_BITS = 16
# Of the text that a model writes for itself.
_MOST_SAMPLED_TOKENS = 1 << 24
# Those that mean nothing where no layer is quantized.
OF_QUANTIZING = (
    *("group_size", "mode", "method", "layers", "quant_predicate", "calibration"),
    *("calibration_tokens", "distill", "distill_tokens", "statistics"),
)
# Those that shape the weights, in the order in which a report lists them.
_RECORDED = (
    *("quant_predicate", "target_bpw", "max_size", "calibration_tokens", "distill"),
    *("distill_tokens", "seed", "requantize", "dequantize", "fit", "context", "kv_bits"),
    *("prefill_step_size", "text_only", "drop"),
)


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The keyword arguments of `convert_model`. Each is the flag of that name in docs/convert.md.

    None leaves the choice to mlxq: 4 bits in groups of 64 by `imatrix`, for a float source.
    `layers` is `--layer`: a list such as `["lm_head=8"]`, or a dict such as `{"lm_head": 8}`.
    """

    bits: int | None = None
    group_size: int | None = None
    mode: str | None = None
    method: str | None = None
    layers: LayerRules = ()
    quant_predicate: str | None = None
    target_bpw: float | None = None
    max_size: str | int | None = None
    recipe: PathLike | None = None
    calibration: Calibration | None = None
    calibration_tokens: int | None = None
    distill: bool = False
    distill_tokens: int | None = None
    seed: int | None = None
    adapter: PathLike | None = None
    dtype: str | mx.Dtype | None = None
    requantize: bool = False
    dequantize: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    overwrite: bool = False
    dry_run: bool = False
    check: bool | None = None
    exact_errors: bool = False
    base_model: str | None = None
    upload_repo: str | None = None
    private: bool = False
    draft: bool | None = None
    fit: str | int | None = None
    context: int | None = None
    statistics: PathLike | None = None
    text_only: bool = False
    drop: str | Sequence[str] = ()
    public: bool = False
    force: bool = False
    create_pr: bool = False
    text: PathLike | None = None
    data: PathLike | None = None
    stream: bool | None = None
    kv_bits: int | None = None
    prefill_step_size: int | None = None
    tasks: str | Sequence[str] | None = None
    task_limit: int | None = None

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_combinations()
        self._check_numbers()
        self._check_method()
        for name in self._among(("upload_repo", "base_model")):
            object.__setattr__(self, name, repo_name(getattr(self, name)))
        _ = self.rules, self.task_request  # Reading them refuses a bad one.

    def is_given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value not in ((), [], {})

    def _among(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.is_given(name)]

    def _check_choices(self) -> None:
        if self.quant_predicate not in (None, *MIXED_RECIPES):
            given = self.quant_predicate
            known = choices(MIXED_RECIPES)
            raise OptionError(f"unknown --quant-predicate {given!r}; choose from {known}")
        if self.dtype is not None and dtype_name(self.dtype) not in FLOATS:
            raise OptionError(f"unknown --dtype {self.dtype!r}; choose from {choices(FLOATS)}")

    def _check_combinations(self) -> None:
        for name in self._among(list(_CONFLICTS)):
            if others := self._among(_CONFLICTS[name]):
                raise OptionError(f"{flag(name)} cannot be combined with {flag(others[0])}")
        for name in self._among(list(_NEEDS)):
            if not self.is_given(_NEEDS[name]):
                raise OptionError(f"{flag(name)} needs {flag(_NEEDS[name])}")
        if self.bits == _FLOAT_BITS:
            if unused := self._among(OF_QUANTIZING):
                raise OptionError(f"--bits 16 quantizes nothing, so it takes no {flag(unused[0])}")
            if dtype_name(self.dtype) == "float32":
                raise OptionError("--bits 16 cannot be combined with --dtype float32")
        if self.check is False and (unused := self._among(("text", "data", "tasks"))):
            raise OptionError(f"{flag(unused[0])} cannot be combined with --no-check")

    def _check_numbers(self) -> None:
        most = _MOST_SAMPLED_TOKENS if self.calibration is None else MOST_TOKENS
        check_range("--calibration-tokens", self.calibration_tokens, 16, most)
        check_range("--distill-tokens", self.distill_tokens, 512, most)
        check_range("--context", self.context, 16, MOST_TOKENS)
        check_range("--prefill-step-size", self.prefill_step_size, 1, MOST_TOKENS)
        check_kv_bits(self.kv_bits)
        check_range("--seed", self.seed, 0, 2**64 - 1)
        check_range("--target-bpw", self.target_bpw, 1, 32)
        if self.max_size is not None:
            parse_size(self.max_size)
        if self.fit is not None:
            parse_memory(self.fit)

    def _check_method(self) -> None:
        samples_text = "batches" in self.chosen_method.needs
        affine_only = self._among(("quant_predicate", "target_bpw", "max_size", "fit", "distill"))
        if not self.scheme.is_integer and affine_only:
            raise OptionError(f"{flag(affine_only[0])} needs --mode affine, not {self.scheme}")
        if self.quant_predicate and self.bits not in (None, self.scheme.bits):
            raise OptionError(f"{self.quant_predicate} sets the bits itself; drop --bits")
        unused = self._among(("calibration", "statistics"))
        if unused and not (self.calibrates or self.must_run_the_model):
            raise OptionError(f"rounding to nearest uses no {flag(unused[0])}; drop one of the two")
        if self.calibration_tokens and self.calibration is None and not samples_text:
            raise OptionError("--calibration-tokens needs --calibration, or a method that samples")

    @cached_property
    def _recipe(self) -> Recipe | None:
        return None if self.recipe is None else read_recipe(Path(self.recipe).expanduser())

    @cached_property
    def scheme(self) -> Scheme:
        """What a layer gets when nothing else speaks for it."""
        if self._recipe:
            return self._recipe.default
        bits = None if self.stays_float else self.bits
        if self.quant_predicate:
            bits = int(self.quant_predicate.split("_")[1])
        return Scheme.for_mlx(bits, self.group_size, self.mode or "affine")

    @cached_property
    def layer_rules(self) -> list[Rule]:
        """The rules of `layers`."""
        return parse_rules(self.layers, self.scheme)

    @cached_property
    def rules(self) -> list[Rule]:
        """The rules of the recipe, and then those of `layers`, which win."""
        of_recipe = self._recipe.rules if self._recipe else []
        return [*of_recipe, *self.layer_rules]

    @property
    def omissions(self) -> Omissions:
        patterns = [self.drop] if isinstance(self.drop, str) else self.drop or ()
        return Omissions(self.text_only, tuple(pattern.strip() for pattern in patterns))

    @property
    def chosen_method(self) -> Method:
        """That of `method`, or else of the recipe, or else the default."""
        return find_method(self.method or (self._recipe.method if self._recipe else None))

    @property
    def calibrates(self) -> bool:
        return bool(self.chosen_method.needs) and not self.stays_float

    def has_smoke_check(self, sizes: int = 1) -> bool:
        """Tell whether a conversion to this many sizes ends with one."""
        if self.check is not None:
            return bool(self.check)
        return bool(self.chosen_method.needs) or sizes > 1 or self.upload_repo is not None

    @property
    def stays_float(self) -> bool:
        return self.dequantize or self.bits == _FLOAT_BITS

    @property
    def has_budget(self) -> bool:
        return bool(self._among(("target_bpw", "max_size", "fit")))

    @property
    def names_a_scheme(self) -> bool:
        return self.has_budget or bool(self._among(("bits", "group_size", "mode", "recipe")))

    @property
    def names_a_size(self) -> bool:
        return self.names_a_scheme or self.quant_predicate is not None

    @property
    def must_run_the_model(self) -> bool:
        return "batches" in self.chosen_method.needs or self.has_budget or self.distill

    @property
    def calibration_path(self) -> Path | None:
        """The calibration data, if it is a file or a folder."""
        if isinstance(self.calibration, str | os.PathLike):
            return Path(self.calibration).expanduser()
        return None

    @property
    def input_paths(self) -> list[Path]:
        """What an output must not replace. A recipe has been read, and so may lie in the output."""
        paths = self.calibration_path, self.adapter, self.statistics, self.text, self.data
        return [Path(path).expanduser() for path in paths if path]

    @property
    def upload(self) -> UploadOptions:
        return UploadOptions(self.private, self.public, self.force, self.create_pr)

    @property
    def task_request(self) -> TaskRequest | None:
        return TaskRequest.of(self.tasks, self.task_limit)

    @property
    def tokens_to_distill(self) -> int | None:
        return (self.distill_tokens or DISTILL_TOKENS) if self.distill else None

    def calibration_request(
        self,
        fresh_model: Callable[[], LazyModel],
        progress: Progress,
        ranks: Ranks = ALONE,
        cache: StatisticsCache = NO_CACHE,
        streams: bool = False,
    ) -> CalibrationRequest:
        records = self.calibration if isinstance(self.calibration, Sequence) else None
        return CalibrationRequest(
            fresh_model=fresh_model,
            progress=progress,
            data=self.calibration_path or records,
            tokens=self.calibration_tokens,
            distill_tokens=self.tokens_to_distill,
            seed=self.seed or 0,
            needs_full="batches" in self.chosen_method.needs,
            least_tokens=self.chosen_method.tokens,
            ranks=ranks,
            calibrates=self.calibrates,
            cache=cache,
            streams=streams,
        )

    def recorded(self) -> dict[str, Any]:
        """Return the given options that shape the weights. A path keeps its last name."""
        recorded = {name: getattr(self, name) for name in self._among(_RECORDED)}
        for name in self._among(("recipe", "calibration", "adapter")):
            value = getattr(self, name)
            is_path = isinstance(value, str | os.PathLike)
            recorded[name] = Path(value).absolute().name if is_path else PLACEHOLDER
        if self.layer_rules:
            recorded["layers"] = [str(rule) for rule in self.layer_rules]
        return recorded


def options_for_each(sizes: Sequence[int], options: dict[str, Any]) -> list[ConvertOptions]:
    """Return the options of each of several `bits`. Those of quantizing are not for 16."""
    if not sizes or len(set(sizes)) < len(sizes):
        raise OptionError(f"--bits must list each size once, as a number, and not {sizes!r}")
    each = []
    for bits in sizes:
        taken = options
        if bits == _FLOAT_BITS and len(sizes) > 1:
            taken = {name: value for name, value in options.items() if name not in OF_QUANTIZING}
        size = ConvertOptions(bits=bits, **taken)
        if size.upload_repo:
            size = replace(size, upload_repo=f"{size.upload_repo}-{bits}bit")
        each.append(size)
    return each
