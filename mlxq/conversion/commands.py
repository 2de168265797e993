"""Building the shell commands that the summary and the model card suggest."""

import math
import os
from typing import Any
from urllib.parse import quote

from mlxq.conversion.options import MEMORY_OPTIONS, Trait, options_with
from mlxq.conversion.sizes import Size
from mlxq.methods.table import DEFAULT
from mlxq.plan.plan import Plan
from mlxq.quality.report import Report
from mlxq.runtime.commands import as_flags, command_line
from mlxq.source.opening import OpenedSource
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.recipe import RECIPE
from mlxq.tensor.dtypes import dtype_name

# These are changes that leave options out of a command.
_NO_SCHEME = dict.fromkeys(options_with(Trait.UNIFORM))
_NO_FIT = dict.fromkeys(["fit", *MEMORY_OPTIONS])
_NO_BUDGET = dict.fromkeys([*options_with(Trait.BUDGET), "recipe"])
# Placeholders on a card for the publisher's own files.
_YOUR_SOURCE = "YOUR_SOURCE"
_YOUR_ADAPTER = "YOUR_ADAPTER"
_YOUR_CALIBRATION = "YOUR_CALIBRATION_DATA"
# A head that causes more than this share of the loss deserves more bits than the other layers.
_LARGE_HEAD_SHARE = 1 / 3
_MOST_BITS = 8


def _shaping(size: Size) -> dict[str, Any]:
    names = size.options.among(options_with(Trait.REPEATED))
    given = {name: getattr(size.options, name) for name in names}
    given["layers"] = [str(rule) for rule in size.layer_rules]
    given["draft"] = size.options.draft
    if size.options.dtype is not None:
        given["dtype"] = dtype_name(size.options.dtype)
    if not isinstance(size.options.calibration, str | os.PathLike | None):
        given["calibration"] = _YOUR_CALIBRATION
    return given


def _source_argument(folder: Folder, revision: str | None) -> str:
    """Return the source argument for a command that has this `--revision`."""
    if not folder.chosen:
        return str(folder)
    if not folder.repo_id:
        return str(folder.root / folder.chosen)
    revision = quote(revision or folder.commit or "main", safe="")
    return f"{folder.repo_id}/blob/{revision}/{quote(folder.chosen)}"


def convert_command(opened: OpenedSource, size: Size, **changes: Any) -> str:
    """Return the command of a conversion, with some options changed."""
    source = _source_argument(opened.folder, size.options.revision)
    return command_line("convert", source, *as_flags(_shaping(size) | changes))


def wider_command(opened: OpenedSource, size: Size, bits: int) -> str:
    """Return the command of a conversion at a uniform width, or to floats if that is 16."""
    changes: dict[str, Any] = _NO_SCHEME | _NO_FIT | _NO_BUDGET | {"layers": None}
    if bits == 16:
        changes |= dict.fromkeys(options_with(Trait.QUANTIZING))
    elif not size.calibrates:  # Only a budget or a distillation would have used the data.
        changes |= dict.fromkeys(("calibration", "calibration_tokens", "distill", "distill_tokens"))
    changes |= {"bits": bits, "output": size.output, "overwrite": size.options.overwrite or None}
    return convert_command(opened, size, **changes)


def budget_command(report: Report, opened: OpenedSource, size: Size) -> str | None:
    """Return a budget command of the same size, if the head would benefit from more bits."""
    if report.head_share is None or report.head_share <= _LARGE_HEAD_SHARE:
        return None
    is_users_choice = size.options.has_budget or bool(size.rules) or size.options.recipe is not None
    if is_users_choice or report.settings["bits"] >= _MOST_BITS:
        return None
    bpw = math.floor(100 * report.bits_per_weight) / 100
    return convert_command(opened, size, **_NO_SCHEME, target_bpw=f"{bpw:g}")


def best_command(plan: Plan, opened: OpenedSource, size: Size) -> str | None:
    """Return the same conversion with `--best`, if it used the default method."""
    if size.method is not DEFAULT or size.options.best or size.options.method:
        return None
    is_worthwhile = plan.solved and opened.task.runs_alone and size.scheme.bits < _MOST_BITS
    return convert_command(opened, size, best=True) if is_worthwhile else None


def public_arguments(opened: OpenedSource, size: Size) -> list[str]:
    """Return the arguments of `mlxq convert` that repeat this conversion, naming no local file."""
    given = _shaping(size) | {"revision": opened.folder.commit if opened.folder.repo_id else None}
    if size.options.calibration is not None:
        given["calibration"] = _YOUR_CALIBRATION
    if opened.adapter:
        adapter = opened.adapter.folder
        given["adapter"] = adapter.address if adapter.repo_id else _YOUR_ADAPTER
    # These budgets also depend on the machine, or on the length of the card.
    is_for_this_machine = str(size.options.fit).strip().lower() == "auto"
    if is_for_this_machine:
        given["fit"] = None
    if (
        size.options.recipe
        or size.options.max_size
        or (is_for_this_machine and size.options.fit_chooses)
    ):
        given |= _NO_SCHEME | _NO_FIT | {"max_size": None, "recipe": RECIPE}
        # Only the budget used the calibration data.
        if not (size.calibrates or size.options.distill):
            given |= {"calibration": None, "calibration_tokens": None}
    source = _source_argument(opened.folder, None) if opened.folder.repo_id else _YOUR_SOURCE
    return [source, *as_flags(given)]
