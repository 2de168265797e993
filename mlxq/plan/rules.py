"""Rules that give some layers another scheme: `PATTERN=BITS[:GROUP]`, or `PATTERN=none`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from mlxq.runtime import OptionError
from mlxq.tensor.scheme import GROUP_SIZES, MICROSCALED, Scheme


def parse_scheme(text: str, default: Scheme | None) -> Scheme | None:
    """Parse `BITS[:GROUP]`, a mode such as `mxfp8`, or `none`.

    The group size is `default`'s if omitted.
    """
    text = text.strip().lower()
    if text in ("none", "skip"):
        return None
    if text in MICROSCALED:
        return Scheme(text)
    match = re.fullmatch(r"([0-9]{1,4})(?:\s*:\s*([0-9]{1,6}))?", text)
    if not match:
        raise OptionError(f"{text!r} is not BITS, BITS:GROUP, a mode such as mxfp8, or none")
    default_group = default.group_size if default and default.block in GROUP_SIZES else None
    return Scheme.for_mlx(int(match[1]), int(match[2]) if match[2] else default_group)


def scheme_text(scheme: Scheme | None) -> str:
    """Format a scheme so that `parse_scheme` can read it."""
    if scheme is None:
        return "none"
    return f"{scheme.bits}:{scheme.group_size}" if scheme.is_integer else scheme.dtype


@dataclass(frozen=True)
class Rule:
    """A scheme for the layers whose path segments match a shell pattern, such as `layers.*.mlp`."""

    pattern: str
    scheme: Scheme | None
    reason: str = ""

    @classmethod
    def parse(cls, text: str, default: Scheme | None) -> "Rule":
        pattern, _, value = text.rpartition("=")
        if not pattern.strip():
            raise OptionError(f"--layer {text!r} is not PATTERN=BITS[:GROUP] or PATTERN=none")
        try:
            return cls(pattern.strip(), parse_scheme(value, default), f"--layer {text}")
        except OptionError as error:
            raise OptionError(f"--layer {text}: {error}") from None

    def __str__(self) -> str:
        return f"{self.pattern}={scheme_text(self.scheme)}"

    def matches(self, path: str) -> bool:
        return path == self.pattern or fnmatchcase(f".{path}.", f"*.{self.pattern}.*")

    def names(self, path: str) -> bool:
        """Whether the pattern names the layer itself, instead of only a module that contains it."""
        last = self.pattern.rpartition(".")[2].strip("*")
        return self.matches(path) and last == path.rpartition(".")[2]

    def matching(self, paths: Iterable[str]) -> list[str]:
        """Return the paths that match, or raise an OptionError that names the nearest."""
        paths = list(paths)
        if self.pattern in paths and not any(p.startswith(f"{self.pattern}.") for p in paths):
            return [self.pattern]
        if matched := [path for path in paths if self.matches(path)]:
            return matched
        length = self.pattern.count(".") + 1

        def likeness(path: str) -> float:
            tail = ".".join(path.split(".")[-length:])
            return SequenceMatcher(None, self.pattern[:200], tail).ratio()

        near = ", ".join(sorted(paths, key=likeness, reverse=True)[:3])
        raise OptionError(
            f"the pattern {self.pattern!r} matches no layer that can be quantized; "
            f"the nearest are {near}"
        )


def parse_rules(
    layers: Sequence[str] | Mapping[str, int | str | None], default: Scheme | None
) -> list[Rule]:
    if isinstance(layers, Mapping):
        layers = [f"{pattern}={value}" for pattern, value in layers.items()]
    return [Rule.parse(text, default) for text in ([layers] if isinstance(layers, str) else layers)]
