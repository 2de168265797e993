"""The commands that a conversion gives: to do better, to fit a Mac, and to make it again."""

import math
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlxq.conversion.options import OF_QUANTIZING, ConvertOptions
from mlxq.quality.report import Report
from mlxq.runtime.commands import as_flags, command_line
from mlxq.source.open_model import OpenModel
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.recipe import RECIPE
from mlxq.tensor.dtypes import dtype_name

# The options that the written tensors depend on.
_SHAPING = (
    *("bits", "group_size", "mode", "quant_predicate", "target_bpw", "max_size", "recipe"),
    *("fit", "context", "kv_bits", "prefill_step_size", "layers", "dtype", "method"),
    *("calibration", "calibration_tokens", "distill", "distill_tokens", "seed", "adapter"),
    *("requantize", "dequantize", "text_only", "drop", "revision", "trust_remote_code"),
)
_UNIFORM = dict.fromkeys(("bits", "group_size", "mode", "quant_predicate"))
_OF_FIT = dict.fromkeys(("fit", "context", "kv_bits", "prefill_step_size"))
_OF_BUDGETS = ("target_bpw", "max_size", "recipe")
# What stands on a card for the publisher's own files.
_YOUR_SOURCE = "YOUR_SOURCE"
_YOUR_ADAPTER = "YOUR_ADAPTER"
_YOUR_CALIBRATION = "YOUR_CALIBRATION_DATA"
# A head that causes more of the loss than this is worth more bits than the other layers.
_LARGE_HEAD_SHARE = 1 / 3
_MOST_BITS = 8


def _shaping(options: ConvertOptions) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _SHAPING if options.is_given(name)}
    given["layers"] = [str(rule) for rule in options.layer_rules]
    given["draft"] = options.draft
    if options.dtype is not None:
        given["dtype"] = dtype_name(options.dtype)
    if not isinstance(options.calibration, str | os.PathLike | None):
        given["calibration"] = _YOUR_CALIBRATION
    return given


def _source_argument(folder: Folder, revision: str | None) -> str:
    """Return what names the source in a command that has this `--revision`."""
    if not folder.chosen:
        return str(folder)
    if not folder.repo_id:
        return str(folder.root / folder.chosen)
    revision = quote(revision or folder.commit or "main", safe="")
    return f"{folder.repo_id}/blob/{revision}/{quote(folder.chosen)}"


def convert_command(opened: OpenModel, options: ConvertOptions, **changes: Any) -> str:
    """Return the command of a conversion, with some options changed."""
    source = _source_argument(opened.folder, options.revision)
    return command_line("convert", source, *as_flags(_shaping(options) | changes))


def wider_command(opened: OpenModel, options: ConvertOptions, bits: int, output: Path) -> str:
    """Return the command of a conversion at a uniform width, or to floats if that is 16."""
    changes: dict[str, Any] = _UNIFORM | _OF_FIT | dict.fromkeys(_OF_BUDGETS) | {"layers": None}
    if bits == 16:
        changes |= dict.fromkeys(OF_QUANTIZING)
    elif not options.calibrates:  # Only a budget or a distillation would have used the data.
        changes |= dict.fromkeys(("calibration", "calibration_tokens", "distill", "distill_tokens"))
    changes |= {"bits": bits, "output": output, "overwrite": options.overwrite or None}
    return convert_command(opened, options, **changes)


def budget_command(report: Report, opened: OpenModel, options: ConvertOptions) -> str | None:
    """Return the conversion of the same size by a budget, if the head has too few bits without."""
    if report.head_share is None or report.head_share <= _LARGE_HEAD_SHARE:
        return None
    is_users_choice = options.has_budget or bool(options.rules) or options.recipe is not None
    if is_users_choice or report.settings["bits"] >= _MOST_BITS:
        return None
    size = math.floor(100 * report.bits_per_weight) / 100
    return convert_command(opened, options, **_UNIFORM, target_bpw=f"{size:g}")


def public_arguments(opened: OpenModel, options: ConvertOptions) -> list[str]:
    """Return the arguments of `mlxq convert` that repeat this conversion, naming no local file."""
    given = _shaping(options) | {
        "revision": opened.folder.commit if opened.folder.repo_id else None
    }
    if options.calibration is not None:
        given["calibration"] = _YOUR_CALIBRATION
    if opened.adapter:
        adapter = opened.adapter.folder
        given["adapter"] = adapter.address if adapter.repo_id else _YOUR_ADAPTER
    # These budgets also depend on the machine, or on the length of the card.
    if options.recipe or options.max_size or str(options.fit).strip().lower() == "auto":
        given |= _UNIFORM | _OF_FIT | {"max_size": None, "recipe": RECIPE}
        if not (options.calibrates or options.distill):  # Only the budget was calibrated.
            given |= {"calibration": None, "calibration_tokens": None}
    source = _source_argument(opened.folder, None) if opened.folder.repo_id else _YOUR_SOURCE
    return [source, *as_flags(given)]
