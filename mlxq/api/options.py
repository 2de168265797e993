"""What a conversion was asked to do, checked before anything is downloaded."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.arch.unused import Omissions
from mlxq.engine.model import LazyModel
from mlxq.formats.recipe import Recipe, read_recipe
from mlxq.hub.download import repo_name
from mlxq.methods.method import Method
from mlxq.methods.table import find_method
from mlxq.plan.budget import parse_size
from mlxq.plan.memory import parse_memory
from mlxq.plan.rules import Rule, parse_rules
from mlxq.plan.upload import UploadOptions
from mlxq.runtime import OptionError, Progress, choices
from mlxq.runtime.limits import MOST_TOKENS, check_range
from mlxq.runtime.ranks import Ranks
from mlxq.tasks.task import Sampling
from mlxq.tasks.text.base import TUNING_TOKENS
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.scheme import Scheme

MIXED_RECIPES = ("mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6")

PathLike = str | os.PathLike[str]

# An option, and those that make no sense beside it.
_CONFLICTS = {
    "dequantize": (
        *("bits", "group_size", "mode", "method", "layers", "quant_predicate", "calibration"),
        *("requantize", "target_bpw", "max_size", "fit", "recipe", "distill", "statistics"),
    ),
    "private": ("public",),
    "text": ("data",),
    "fit": ("target_bpw", "max_size", "recipe", "bits", "quant_predicate"),
    "target_bpw": ("max_size", "recipe", "bits", "quant_predicate"),
    "max_size": ("recipe", "bits", "quant_predicate"),
    "recipe": ("bits", "group_size", "mode", "quant_predicate"),
}
_NEEDS = {"distill_tokens": "distill", "context": "fit"}
_NEEDS |= dict.fromkeys(("private", "public", "force", "create_pr", "text", "data"), "upload_repo")
_FLOAT_BITS = 16
# Of the text that a model writes for itself.
_MOST_SAMPLED_TOKENS = 1 << 24
# Those that mean nothing where no layer is quantized.
_OF_QUANTIZING = (
    *("group_size", "mode", "method", "layers", "quant_predicate", "calibration"),
    *("calibration_tokens", "distill", "distill_tokens", "statistics"),
)


def _flag(name: str) -> str:
    return "--layer" if name == "layers" else "--" + name.replace("_", "-")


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
    layers: Sequence[str] | Mapping[str, int | str | None] = ()
    quant_predicate: str | None = None
    target_bpw: float | None = None
    max_size: str | int | None = None
    recipe: PathLike | None = None
    calibration: PathLike | None = None
    calibration_tokens: int | None = None
    distill: bool = False
    distill_tokens: int | None = None
    seed: int | None = None
    adapter: PathLike | None = None
    dtype: str | None = None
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

    def __post_init__(self) -> None:
        if self.quant_predicate not in (None, *MIXED_RECIPES):
            given, known = self.quant_predicate, choices(MIXED_RECIPES)
            raise OptionError(f"unknown --quant-predicate {given!r}; choose from {known}")
        if self.dtype is not None and dtype_name(self.dtype) not in FLOATS:
            raise OptionError(f"unknown --dtype {self.dtype!r}; choose from {choices(FLOATS)}")
        for name, others in _CONFLICTS.items():
            for other in filter(self._given, others if self._given(name) else ()):
                raise OptionError(f"{_flag(name)} cannot be combined with {_flag(other)}")
        for name, needed in _NEEDS.items():
            if self._given(name) and not self._given(needed):
                raise OptionError(f"{_flag(name)} needs {_flag(needed)}")
        for name in ("upload_repo", "base_model"):
            if self._given(name):
                object.__setattr__(self, name, repo_name(getattr(self, name)))
        for name in filter(self._given, _OF_QUANTIZING if self.bits == _FLOAT_BITS else ()):
            raise OptionError(f"--bits 16 quantizes nothing, so it takes no {_flag(name)}")
        if self.bits == _FLOAT_BITS and dtype_name(self.dtype) == "float32":
            raise OptionError("--bits 16 cannot be combined with --dtype float32")
        for name in filter(self._given, ("text", "data") if self.check is False else ()):
            raise OptionError(f"{_flag(name)} cannot be combined with --no-check")
        self._check_numbers()
        self._check_method()
        _ = self.rules

    def _given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value not in ((), [], {})

    def _check_numbers(self) -> None:
        most = _MOST_SAMPLED_TOKENS if self.calibration is None else MOST_TOKENS
        check_range("--calibration-tokens", self.calibration_tokens, 16, most)
        check_range("--distill-tokens", self.distill_tokens, 512, most)
        check_range("--context", self.context, 16, MOST_TOKENS)
        check_range("--seed", self.seed, 0, 2**64 - 1)
        check_range("--target-bpw", self.target_bpw, 1, 32)
        if self.max_size is not None:
            parse_size(self.max_size)
        if self.fit is not None:
            parse_memory(self.fit)

    def _check_method(self) -> None:
        method = self._method
        flags = "quant_predicate", "target_bpw", "max_size", "fit", "distill"
        for flag in map(_flag, filter(self._given, () if self.scheme.is_integer else flags)):
            raise OptionError(f"{flag} needs --mode affine, not {self.scheme}")
        if self.quant_predicate and self.bits not in (None, self.scheme.bits):
            raise OptionError(f"{self.quant_predicate} sets the bits itself; drop --bits")
        unused = () if self.calibrates or self.must_run_the_model else ("calibration", "statistics")
        for flag in map(_flag, filter(self._given, unused)):
            raise OptionError(f"rounding to nearest uses no {flag}; drop one of the two")
        if self.calibration_tokens and self.calibration is None and "batches" not in method.needs:
            raise OptionError("--calibration-tokens needs --calibration, or a method that samples")

    @cached_property
    def _recipe(self) -> Recipe | None:
        return None if self.recipe is None else read_recipe(Path(self.recipe).expanduser())

    @cached_property
    def scheme(self) -> Scheme:
        """What a layer gets when nothing else speaks for it."""
        if self._recipe:
            return self._recipe.default
        bits = int(self.quant_predicate.split("_")[1]) if self.quant_predicate else self.bits
        bits = None if self.stays_float else bits
        return Scheme.for_mlx(bits, self.group_size, self.mode or "affine")

    @cached_property
    def rules(self) -> list[Rule]:
        return [*(self._recipe.rules if self._recipe else ()), *self.own_rules]

    @cached_property
    def own_rules(self) -> list[Rule]:
        return parse_rules(self.layers, self.scheme)

    @property
    def _omissions(self) -> Omissions:
        patterns = [self.drop] if isinstance(self.drop, str) else self.drop or ()
        return Omissions(self.text_only, tuple(pattern.strip() for pattern in patterns))

    @property
    def _method(self) -> Method:
        name = self.method or (self._recipe.method if self._recipe else None)
        return find_method(name)

    @property
    def solver(self) -> str:
        return self._method.name

    @property
    def calibrates(self) -> bool:
        return bool(self._method.needs) and not self.stays_float

    def has_smoke_check(self, sizes: int = 1) -> bool:
        """Whether a conversion to this many sizes ends with one."""
        if self.check is not None:
            return bool(self.check)
        return bool(self._method.needs) or sizes > 1 or self.upload_repo is not None

    @property
    def stays_float(self) -> bool:
        return self.dequantize or self.bits == _FLOAT_BITS

    @property
    def has_budget(self) -> bool:
        return any(map(self._given, ("target_bpw", "max_size", "fit")))

    @property
    def names_a_scheme(self) -> bool:
        return self.has_budget or any(map(self._given, ("bits", "group_size", "mode", "recipe")))

    @property
    def names_a_size(self) -> bool:
        return self.names_a_scheme or self.quant_predicate is not None

    @property
    def must_run_the_model(self) -> bool:
        return "batches" in self._method.needs or self.has_budget or self.distill

    @property
    def input_paths(self) -> list[Path]:
        """Not the recipe: it has been read, and may lie in the output that is to be replaced."""
        paths = self.calibration, self.adapter, self.statistics, self.text, self.data
        return [Path(path).expanduser() for path in paths if path]

    @property
    def _upload(self) -> UploadOptions:
        return UploadOptions(self.private, self.public, self.force, self.create_pr)

    @property
    def _tuning_tokens(self) -> int | None:
        return (self.distill_tokens or TUNING_TOKENS) if self.distill else None

    def _sampling(
        self, fresh_model: Callable[[], LazyModel], progress: Progress, ranks: Ranks
    ) -> Sampling:
        path = None if self.calibration is None else Path(self.calibration).expanduser()
        tokens = self.calibration_tokens, self._tuning_tokens
        many = "batches" in self._method.needs
        return Sampling(
            fresh_model, progress, path, *tokens, self.seed or 0, many, ranks, self.calibrates
        )

    def recorded(self) -> dict[str, Any]:
        """Those that shape the weights and were given. Of a path, only the last name."""
        names = (
            *("quant_predicate", "target_bpw", "max_size", "calibration_tokens", "distill"),
            *("distill_tokens", "seed", "requantize", "dequantize", "fit", "context"),
            *("text_only", "drop"),
        )
        given = {name: getattr(self, name) for name in names if self._given(name)}
        paths = {name: getattr(self, name) for name in ("recipe", "calibration", "adapter")}
        given |= {name: Path(path).absolute().name for name, path in paths.items() if path}
        return given | ({"layers": list(map(str, self.own_rules))} if self.own_rules else {})


def options_for_each(sizes: Sequence[int], options: dict[str, Any]) -> list[ConvertOptions]:
    """For a list of `bits`. The flags of quantizing are for the sizes other than 16."""
    if isinstance(sizes, str) or not sizes or len(set(sizes)) < len(sizes):
        raise OptionError(f"--bits must list each size once, as a number, and not {sizes!r}")
    floats = {k: v for k, v in options.items() if k not in _OF_QUANTIZING or len(sizes) == 1}
    each = [ConvertOptions(bits=n, **floats if n == _FLOAT_BITS else options) for n in sizes]
    return [replace(x, upload_repo=x.upload_repo and f"{x.upload_repo}-{x.bits}bit") for x in each]
