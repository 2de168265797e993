"""Recipes: plans as TOML files that users can read and edit."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.plan.rules import Rule, parse_scheme
from mlxq.runtime import OptionError, SourceError, choices, size_text
from mlxq.storage.formats.text import MAX_NESTING, check_version, read_text
from mlxq.tensor.scheme import Scheme

RECIPE = "mlxq_recipe.toml"
RECIPE_VERSION = 1
_KEYS = ("version", "method", "default", "layers")
_MAX_BYTES = 4_000_000
_MAX_LINE = 2_000


@dataclass(frozen=True)
class Recipe:
    default: Scheme
    method: str | None
    rules: list[Rule]


def _entries(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten the table, because TOML reads an unquoted dotted path as nested tables."""
    if prefix.count(".") > MAX_NESTING:
        raise RecursionError
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _recipe(document: dict[str, Any]) -> Recipe:
    if unknown := [key for key in document if key not in _KEYS]:
        raise OptionError(f"unknown key {unknown[0]!r}; a recipe has {choices(_KEYS)}")
    default = parse_scheme(str(document.get("default", 4)), None)
    layers = document.get("layers", {})
    method = document.get("method")
    if default is None or not isinstance(layers, dict) or not isinstance(method, str | None):
        raise OptionError("`default` must be a scheme, `method` a name, and [layers] a table")
    rules = []
    for pattern, value in _entries(layers):
        try:
            scheme = parse_scheme(str(value), default)
        except OptionError as error:
            raise OptionError(f"{pattern}: {error}") from None
        rules.append(Rule(pattern, scheme, "" if scheme == default else "the recipe"))
    return Recipe(default, method, rules)


def read_recipe(path: Path) -> Recipe:
    """Read a recipe from its file, or from a checkpoint that holds one."""
    path = path / RECIPE if path.is_dir() else path
    text = read_text(path, _MAX_BYTES)
    if max(map(len, text.split("\n"))) > _MAX_LINE:
        raise SourceError(f"{path} has a line over the limit of {size_text(_MAX_LINE)}")
    try:
        document = tomllib.loads(text)
        check_version(document, RECIPE_VERSION, path)
        return _recipe(document)
    except RecursionError:
        raise SourceError(f"{path} is nested deeper than the limit of {MAX_NESTING}") from None
    except (tomllib.TOMLDecodeError, OptionError) as error:
        raise SourceError(f"{path} is not a valid recipe: {error}") from None
