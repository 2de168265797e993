"""What a conversion was asked to do, checked before anything is downloaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.hub.uploading import repo_name
from mlxq.plan.rules import Rule, parse_rules
from mlxq.runtime.errors import OptionError
from mlxq.runtime.wording import choices
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.scheme import Scheme

METHODS = ("imatrix", "rtn")
MIXED_RECIPES = ("mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6")

PathLike = str | os.PathLike[str]

# An option, and those that make no sense beside it.
_CONFLICTS = {
    "dequantize": (
        *("bits", "group_size", "mode", "method", "layers", "quant_predicate", "calibration"),
        "requantize",
    ),
}
_NEEDS = {"private": "upload_repo"}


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
    calibration: PathLike | None = None
    calibration_tokens: int | None = None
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

    def __post_init__(self) -> None:
        for name, valid in (("method", METHODS), ("quant_predicate", MIXED_RECIPES)):
            if getattr(self, name) not in (None, *valid):
                given = getattr(self, name)
                raise OptionError(f"unknown {_flag(name)} {given!r}; choose from {choices(valid)}")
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
        self._check_method()
        _ = self.rules

    def _given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value not in ((), [], {})

    def _check_method(self) -> None:
        if not self.scheme.is_integer and (self.solver != "rtn" or self.quant_predicate):
            other = "--quant-predicate" if self.quant_predicate else f"--method {self.method}"
            raise OptionError(f"{other} needs --mode affine; {self.mode} is rounded to nearest")
        if self.quant_predicate and self.bits not in (None, self.scheme.bits):
            raise OptionError(f"{self.quant_predicate} sets the bits itself; drop --bits")
        if self.calibration is not None and not self.calibrates:
            raise OptionError("rounding to nearest uses no --calibration; drop one of the two")
        if self.calibration_tokens is not None:
            if self.calibration_tokens < 16:
                raise OptionError("--calibration-tokens must be at least 16")
            if self.calibration is None:
                raise OptionError("--calibration-tokens needs --calibration")

    @cached_property
    def scheme(self) -> Scheme:
        """What a layer gets when nothing else speaks for it."""
        bits = int(self.quant_predicate.split("_")[1]) if self.quant_predicate else self.bits
        return Scheme.for_mlx(bits, self.group_size, self.mode or "affine")

    @cached_property
    def rules(self) -> list[Rule]:
        return parse_rules(self.layers, self.scheme)

    @property
    def solver(self) -> str:
        return self.method or ("imatrix" if self.scheme.is_integer else "rtn")

    @property
    def calibrates(self) -> bool:
        return self.solver != "rtn" and not self.dequantize

    def recorded(self) -> dict[str, Any]:
        """Those that shape the weights and were given. Of a path, only the last name."""
        names = ("quant_predicate", "calibration_tokens", "requantize", "dequantize")
        given = {name: getattr(self, name) for name in names if self._given(name)}
        paths = {name: getattr(self, name) for name in ("calibration",)}
        given |= {name: Path(path).absolute().name for name, path in paths.items() if path}
        return given | ({"layers": list(map(str, self.rules))} if self.rules else {})
