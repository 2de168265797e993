"""Writing small files atomically, even across a kill, a full disk or a power cut."""

import errno
import fcntl
import glob
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import psutil

from mlxq.plan.plan import Plan
from mlxq.plan.rules import scheme_text
from mlxq.runtime import OutputError
from mlxq.storage.formats.recipe import RECIPE_VERSION
from mlxq.storage.formats.text import check_version

# The temporary name that `replacing` uses, which includes the process id.
UNFINISHED_FILE = re.compile(r"\..+\.(\d{1,9})\.unfinished")


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_arrays(
    path: Path, arrays: Mapping[str, mx.array], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file. If MLX opened the path, a full disk would be a RuntimeError."""
    with path.open("wb") as file:
        mx.save_safetensors(file, dict(arrays), metadata)


def recipe_bytes(plan: Plan, method: str) -> bytes:
    layers = plan.layers | (plan.draft.layers if plan.draft else {})
    lines = [
        "# Replay with: mlxq convert SOURCE --recipe THIS_FILE",
        '# A scheme is "BITS:GROUP" or "none". Names may be patterns, and the last match wins.',
        f"version = {RECIPE_VERSION}",
        f'method = "{method}"',
        f'default = "{scheme_text(plan.default)}"',
        "",
        "[layers]",
        *(f'{json.dumps(path)} = "{scheme_text(x.scheme)}"' for path, x in layers.items()),
    ]
    return ("\n".join(lines) + "\n").encode()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # On macOS, fsync does not flush the drive's cache. Not every volume supports F_FULLFSYNC.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def put_in_place(staged: Path, target: Path) -> None:
    """Rename `staged` to `target`, so that `target` is always either the old or the new file."""
    flush(staged)
    os.replace(staged, target)


def _remove_abandoned(target: Path) -> None:
    """Remove the temporary files that killed processes left while replacing `target`."""
    for file in target.parent.glob(f".{glob.escape(target.name)}.*"):
        match = UNFINISHED_FILE.fullmatch(file.name)
        if match and not psutil.pid_exists(int(match[1])):
            file.unlink(missing_ok=True)


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Give a temporary file that replaces `target` once it is complete.

    Raises:
        OutputError: The file cannot be written. `target` is then unchanged.
    """
    unfinished = target.with_name(f".{target.name}.{os.getpid()}.unfinished")
    try:
        _remove_abandoned(target)
        with unfinished.open("wb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield file
        put_in_place(unfinished, target)
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            unfinished.unlink()


def write_whole(target: Path, content: bytes) -> None:
    with replacing(target) as file:
        file.write(content)


_FACTS = "mlxq"


def save_state(file: Path, version: int, arrays: Mapping[str, mx.array], **facts: Any) -> None:
    write_arrays(file, arrays, {_FACTS: json.dumps({"version": version, **facts})})


def load_state(file: Path, newest: int) -> tuple[dict[str, mx.array], dict[str, Any]]:
    """Return the arrays and the metadata. Arrays are read now, as the file will be replaced."""
    arrays, metadata = mx.load(str(file), return_metadata=True)
    mx.eval(arrays)
    if _FACTS in metadata:
        facts = json.loads(metadata[_FACTS])
    else:  # Version 1 of a distillation's text and result has one key per fact, and no version.
        facts = {"version": 1} | {key: json.loads(value) for key, value in metadata.items()}
    check_version(facts, newest, file)
    return arrays, facts
