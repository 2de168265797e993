"""Writing small files, and making what was written survive a power cut."""

import errno
import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path

from mlxq.formats.recipe import RECIPE_VERSION
from mlxq.plan.plan import Plan
from mlxq.plan.rules import scheme_text


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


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
        # On macOS, fsync stops at the drive's cache. Not every volume offers more.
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
    """`target` is either as it was, or all of `staged`."""
    flush(staged)
    os.replace(staged, target)
