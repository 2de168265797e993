"""Running a module of mlxq's in a child process, for work that must not touch this one."""

import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from mlxq.runtime.wording import one_line


class ChildFailed(Exception):
    """The message is the last line that the child wrote to stderr."""


def run_child(module: str, request: bytes) -> bytes:
    """Run a module with the request on its stdin, and return what it gives to `serve_parent`."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, result],
            input=request,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        if child.returncode == 0:
            return result.read_bytes()
    cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise ChildFailed(cause or f"status {child.returncode}")


def _cause(error: Exception) -> str:
    """Say what went wrong in one line. An error without a message is known by its function."""
    kind = type(error).__name__
    if message := one_line(error):
        return f"{kind}: {message}"
    return f"{kind} in {traceback.extract_tb(error.__traceback__)[-1].name}"


def serve_parent(work: Callable[[bytes], bytes]) -> NoReturn:
    """Hand the parent the result of its request, or the cause of the failure, and end at once."""
    status = 0
    try:
        Path(sys.argv[1]).write_bytes(work(sys.stdin.buffer.read()))
    except Exception as error:
        print(f"\n{_cause(error)}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # A library's thread that still runs can abort the interpreter's own exit.
