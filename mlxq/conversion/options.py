"""Every option of a conversion, declared once with its type, default, help and conflicts.

The command's flags and the documentation of `convert_model` are generated from these fields.
`sizes.py` resolves them into decisions. This module must not import MLX, because the command
parses its arguments before it loads MLX.
"""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import TYPE_CHECKING, Any

from mlxq.runtime import OptionError
from mlxq.runtime.arguments import MOST_TOKENS, PathLike, check_range
from mlxq.runtime.commands import flag

if TYPE_CHECKING:
    import mlx.core as mx

# A file, a folder, or a list of strings, chats or JSON Lines records.
Calibration = PathLike | Sequence[Sequence[Any] | Mapping[str, Any]]
LayerRules = Sequence[str] | Mapping[str, int | str | None]

FLOAT_BITS = 16
_MODES = ("mxfp4", "nvfp4", "mxfp8")
# The options that say how a model will be run, for the prediction of its memory.
MEMORY_OPTIONS = ("context", "kv_bits", "prefill_step_size")


class Trait(Flag):
    """How an option is treated outside its own stage."""

    NONE = 0
    # The written tensors depend on it, so the commands that mlxq suggests repeat it.
    REPEATED = auto()
    # The report lists its value among the settings.
    RECORDED = auto()
    # It has no meaning when nothing is quantized.
    QUANTIZING = auto()
    # It sets the scheme of every layer.
    UNIFORM = auto()
    # It leaves each layer's scheme to a measurement.
    BUDGET = auto()
    # It chooses the size in some other way.
    SIZING = auto()


@dataclass(frozen=True)
class Option:
    """The declaration of one option.

    Attributes:
        group: Its section in `--help`.
        metavar: The name of its value in `--help`. A switch has none.
        aliases: Other spellings of its flag.
        conflicts: The options that it cannot be combined with.
        needs: The option that it cannot be used without.
        limits: The smallest and the largest value.
    """

    group: str
    help: str
    metavar: str | None = None
    traits: Trait = Trait.NONE
    aliases: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    needs: str | None = None
    limits: tuple[int, int] | None = None


def _option(*declaration: Any, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(*declaration, **more)})


_REPEATED = Trait.REPEATED
_RECORDED = Trait.REPEATED | Trait.RECORDED
_QUANTIZING = Trait.REPEATED | Trait.QUANTIZING
_BUDGET_CONFLICTS = ("recipe", "bits", "quant_predicate")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The options of one size, as the user gave them. None leaves the choice to mlxq.

    The recorded options must stay in this order, because a resumed run compares their digest.
    """

    bits: int | None = _option(
        "size",
        "2, 3, 4 (default), 5, 6, 8, or 16 for floats; a list such as 4,5.5bpw,mxfp4,8 makes a "
        "family",
        "N",
        _REPEATED | Trait.UNIFORM,
        aliases=("--q-bits",),
    )
    group_size: int | None = _option(
        "size",
        "weights that share a scale: 32, 64 (default) or 128",
        "N",
        _QUANTIZING | Trait.UNIFORM,
        aliases=("--q-group-size",),
    )
    mode: str | None = _option(
        "size",
        "affine (default), mxfp4, nvfp4 or mxfp8",
        "M",
        _QUANTIZING | Trait.UNIFORM,
        aliases=("--q-mode",),
    )
    quant_predicate: str | None = _option(
        "size",
        "one of mlx-lm's mixed recipes, such as mixed_4_6",
        "NAME",
        _RECORDED | Trait.QUANTIZING | Trait.UNIFORM,
    )
    target_bpw: float | None = _option(
        "size",
        "choose each layer's scheme to reach this many bits per weight",
        "X",
        _RECORDED | Trait.BUDGET,
        conflicts=("max_size", *_BUDGET_CONFLICTS),
        limits=(1, 32),
    )
    max_size: str | int | float | None = _option(
        "size",
        "choose each layer's scheme so that the folder fits in this size, such as 5GB",
        "SIZE",
        _RECORDED | Trait.BUDGET,
        # The space that task scores take on the card has no upper bound.
        conflicts=(*_BUDGET_CONFLICTS, "tasks"),
    )
    recipe: PathLike | None = _option(
        "size",
        "apply a saved or edited plan",
        "FILE",
        _REPEATED | Trait.SIZING,
        conflicts=("bits", "group_size", "mode", "quant_predicate"),
    )
    layers: LayerRules = _option(
        "size",
        "use another precision for matching layers, such as lm_head=8; the last match wins",
        "PATTERN=BITS[:GROUP]|none",
        _QUANTIZING | Trait.SIZING,
        default=(),
    )
    dtype: "str | mx.Dtype | None" = _option(
        "size", "float16, bfloat16 or float32, for scales and unquantized tensors", "T", _REPEATED
    )
    best: bool = _option(
        "method",
        "lose as little as possible at this size; can take hours",
        traits=_RECORDED | Trait.QUANTIZING,
        default=False,
    )
    method: str | None = _option(
        "method",
        "rtn (stock rounding), imatrix (default), gptq or learned",
        "M",
        _QUANTIZING,
    )
    calibration: Calibration | None = _option(
        "method", "calibrate on your own texts, chats, images or audio", "PATH", _QUANTIZING
    )
    calibration_tokens: int | None = _option(
        "method",
        "the number of tokens to calibrate on",
        "N",
        _RECORDED | Trait.QUANTIZING,
        limits=(16, MOST_TOKENS),
    )
    distill: bool = _option(
        "method",
        "after quantizing, tune scales, biases and norms to match the source",
        traits=_RECORDED | Trait.QUANTIZING,
        default=False,
    )
    distill_tokens: int | None = _option(
        "method",
        "the number of tokens to tune on",
        "N",
        _RECORDED | Trait.QUANTIZING,
        needs="distill",
        limits=(512, MOST_TOKENS),
    )
    statistics: PathLike | None = _option(
        "method", "save calibration statistics here, and reuse them later", "FILE", Trait.QUANTIZING
    )
    seed: int | None = _option(
        "method",
        "the seed for sampled text and for distillation (default: 0)",
        "N",
        _RECORDED,
        limits=(0, 2**64 - 1),
    )
    adapter: PathLike | None = _option(
        "source", "merge this LoRA or DoRA adapter before quantizing", "DIR", _REPEATED
    )
    requantize: bool = _option(
        "source", "accept a source that is already quantized", traits=_RECORDED, default=False
    )
    dequantize: bool = _option(
        "source",
        "write a quantized source as floats",
        traits=_RECORDED | Trait.SIZING,
        aliases=("-d",),
        conflicts=(
            *("bits", "group_size", "mode", "method", "layers", "quant_predicate", "calibration"),
            *("requantize", "target_bpw", "max_size", "fit", "recipe", "distill", "statistics"),
            "best",
        ),
        default=False,
    )
    fit: str | int | None = _option(
        "size",
        "fit a Mac's memory, such as 16GB or auto; with --bits, check that it fits",
        "MEMORY",
        _RECORDED | Trait.BUDGET,
    )
    context: int | None = _option(
        "size",
        "the context length to plan the memory for, such as 32k",
        "TOKENS",
        _RECORDED,
        limits=(16, MOST_TOKENS),
    )
    kv_bits: int | None = _option("size", "plan for an N-bit KV cache", "N", _RECORDED)
    prefill_step_size: int | None = _option(
        "size",
        "plan for reading the prompt in steps of this many tokens (default: 2048)",
        "TOKENS",
        _RECORDED,
        limits=(1, MOST_TOKENS),
    )
    text_only: bool = _option(
        "source", "leave out the vision and audio towers", traits=_RECORDED, default=False
    )
    drop: str | Sequence[str] = _option(
        "source",
        "leave out matching tensors that the architecture does not use",
        "PATTERN",
        _RECORDED,
        default=(),
    )
    revision: str | None = _option("source", "the Hub branch, tag or commit", "R", _REPEATED)
    trust_remote_code: bool = _option(
        "source", "allow the model's own Python files to run", traits=_REPEATED, default=False
    )
    stream: bool | None = _option(
        "source",
        "keep only part of a Hub source on disk (default: when all of it does not fit)",
        conflicts=("tasks",),
    )
    draft: bool | None = _option(
        "source", "keep the draft head for speculative decoding (default: when mlx-vlm can run it)"
    )
    overwrite: bool = _option("output", "replace an existing checkpoint", default=False)
    dry_run: bool = _option(
        "output", "show the size and the costs, and download no weights", default=False
    )
    check: bool | None = _option("output", "end with a short KL check (default: except for rtn)")
    exact_errors: bool = _option(
        "output", "measure layer errors on all rows instead of a sample", default=False
    )
    base_model: str | None = _option(
        "output", "the Hub id to name on the card, for a local source", "ID"
    )
    upload_repo: str | None = _option("upload", "upload the result to this Hub repo", "ID")
    private: bool = _option(
        "upload",
        "make the repo private, even if the source is public",
        needs="upload_repo",
        conflicts=("public",),
        default=False,
    )
    public: bool = _option(
        "upload",
        "make the repo public (default: only if the source is)",
        needs="upload_repo",
        default=False,
    )
    create_pr: bool = _option(
        "upload", "upload as a pull request", needs="upload_repo", default=False
    )
    force: bool = _option(
        "upload",
        "upload even if the quality check failed or could not run",
        needs="upload_repo",
        default=False,
    )
    probes: bool | None = _option("upload", "run the probes for the card (default: yes)")
    text: PathLike | None = _option(
        "upload",
        "the text to score on (default: built-in text)",
        "FILE",
        needs="upload_repo",
        conflicts=("data",),
    )
    data: PathLike | None = _option(
        "upload", "the images, audio or queries to score on", "PATH", needs="upload_repo"
    )
    tasks: str | Sequence[str] | None = _option(
        "upload",
        "also score on these lm-evaluation-harness tasks, given by name or YAML file",
        "NAME,...",
        needs="upload_repo",
    )
    task_limit: int | None = _option(
        "upload", "the largest number of items to score in each task", "N", needs="tasks"
    )

    def __post_init__(self) -> None:
        given = {name: OPTIONS[name] for name in self.among(list(OPTIONS))}
        for name, option in given.items():
            if others := self.among(option.conflicts):
                raise OptionError(f"{flag(name)} cannot be combined with {flag(others[0])}")
        for name, option in given.items():
            if option.needs and option.needs not in given:
                raise OptionError(f"{flag(name)} needs {flag(option.needs)}")
            if option.limits:
                check_range(flag(name), getattr(self, name), *option.limits)
        if self.bits == FLOAT_BITS and (unused := self.among(options_with(Trait.QUANTIZING))):
            raise OptionError(f"--bits 16 quantizes nothing, so it takes no {flag(unused[0])}")
        if self.check is False and (unused := self.among(("text", "data", "tasks"))):
            raise OptionError(f"{flag(unused[0])} cannot be combined with --no-check")

    def is_given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value not in ((), [], {})

    def among(self, names: Sequence[str]) -> list[str]:
        """Return those of these options that are given."""
        return [name for name in names if self.is_given(name)]

    @property
    def stays_float(self) -> bool:
        return self.dequantize or self.bits == FLOAT_BITS

    @property
    def fit_chooses(self) -> bool:
        """Whether `fit` chooses the size. Next to another size, it only checks that one."""
        others = self.among(("target_bpw", "max_size", *_BUDGET_CONFLICTS))
        return self.fit is not None and not others and self.mode in (None, "affine")

    @property
    def has_budget(self) -> bool:
        return self.fit_chooses or bool(self.among(("target_bpw", "max_size")))

    @property
    def names_a_scheme(self) -> bool:
        return self.has_budget or bool(self.among(("bits", "group_size", "mode", "recipe")))

    @property
    def names_a_size(self) -> bool:
        return self.names_a_scheme or self.quant_predicate is not None


OPTIONS: dict[str, Option] = {x.name: x.metadata["option"] for x in fields(ConvertOptions)}


def options_with(traits: Trait) -> list[str]:
    """Return the names of the options that have any of these traits."""
    return [name for name, option in OPTIONS.items() if option.traits & traits]


def size_options(size: int | str) -> dict[str, Any]:
    """Return the options for one entry of `--bits`: a width, a size such as 5.5bpw, or a mode."""
    if not isinstance(size, str):
        return {"bits": operator.index(size)}
    name = size.strip().lower()
    if re.fullmatch(r"\d{1,3}", name):
        return {"bits": int(name)}
    if match := re.fullmatch(r"(\d{1,2}(?:\.\d{1,9})?)\s*bpw", name):
        return {"target_bpw": float(match[1])}
    if name in _MODES:
        return {"mode": name}
    if re.fullmatch(r"\d{1,2}\.\d{1,9}", name):
        raise OptionError(
            f"a width is a whole number; for a size between two, write --bits {name}bpw or "
            f"--target-bpw {name}"
        )
    raise OptionError(
        f"{size!r} is not a size; --bits takes a number, 5.5bpw, {', '.join(_MODES)}, or a list of "
        "those such as 4,5.5bpw,8"
    )


def with_size(options: Mapping[str, Any], size: int | str) -> dict[str, Any]:
    """Add an entry of `--bits` to the other options."""
    own = size_options(size)
    for name, value in own.items():
        if options.get(name) not in (None, value):
            raise OptionError(f"--bits {size} cannot be combined with {flag(name)} {options[name]}")
    return {**options, **own}
