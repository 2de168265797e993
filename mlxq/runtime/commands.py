"""Formatting mlxq commands that a user can paste into a shell."""

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

from mlxq.runtime.children import python_executable


def flag(name: str) -> str:
    """Return the command-line flag for a keyword argument."""
    return "--layer" if name == "layers" else "--" + name.replace("_", "-")


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Convert options to command-line arguments. None is omitted, and False becomes `--no-`."""
    arguments = []
    for name, value in options.items():
        if isinstance(value, bool):
            arguments.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            for each in value if isinstance(value, list | tuple) else [value]:
                text = os.fspath(each) if isinstance(each, os.PathLike) else str(each)
                arguments += (
                    [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
                )
    return arguments


def command_line(*arguments: str) -> str:
    """Return a command that works on this machine, even if `mlxq` is not on the path."""
    python = python_executable()
    is_embedded = python != sys.executable
    program = ["mlxq"] if shutil.which("mlxq") or is_embedded else [sys.executable, "-m", "mlxq"]
    return shlex.join([*program, *arguments])


def installed_command(name: str) -> str:
    """Return how to start a program that was installed with mlxq's dependencies."""
    return name if shutil.which(name) else os.path.join(sysconfig.get_path("scripts"), name)
