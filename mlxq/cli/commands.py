"""The commands that a conversion's summary suggests."""

import math
import shlex
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from mlxq.quality.report import Report

# A head that causes more of the loss than this is worth more bits than the other layers.
_LARGE_HEAD_SHARE = 1 / 3
_MOST_BITS = 8
# With any of these, the layers' schemes are not uniform, or are the user's own choice.
_CHOSEN_SCHEMES = ("target_bpw", "max_size", "fit", "recipe", "layers")
# Options that mean the same under a budget.
_CARRIED_OVER = (
    "method",
    "calibration",
    "calibration_tokens",
    "distill",
    "distill_tokens",
    "statistics",
    "seed",
    "dtype",
    "adapter",
    "revision",
    "trust_remote_code",
    "requantize",
    "text_only",
    "drop",
    "draft",
    "base_model",
)


def _command(*arguments: str) -> str:
    program = ["mlxq"] if shutil.which("mlxq") else [sys.executable, "-m", "mlxq"]
    return shlex.join([*program, *arguments])


def command_to_try(report: Report, source: str, trusted: bool) -> str:
    output = str(report.output)
    operands = {"generate": [output, "--prompt", "Hello"], "evaluate": [source, output]}
    arguments = operands.get(report.command, [output])
    if trusted and report.command in operands:
        arguments.append("--trust-remote-code")
    return _command(report.command, *arguments)


def _as_flags(name: str, value: Any) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is False:
        return ["--no-draft"] if name == "draft" else []
    if value is True:
        return [flag]
    values = value if isinstance(value, list) else [value]
    return [f"{flag}={each}" for each in values if each is not None]


def budget_command(report: Report, source: str, options: Mapping[str, Any]) -> str | None:
    """Return the conversion of the same size by a budget, if the head has too few bits without."""
    if report.head_share is None or report.head_share <= _LARGE_HEAD_SHARE:
        return None
    if any(options[name] for name in _CHOSEN_SCHEMES) or report.settings["bits"] >= _MOST_BITS:
        return None
    size = math.floor(100 * report.bits_per_weight) / 100
    flags = [flag for name in _CARRIED_OVER for flag in _as_flags(name, options[name])]
    return _command("convert", source, "--target-bpw", f"{size:g}", *flags)
