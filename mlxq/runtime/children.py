"""Running a module of mlxq's in a child process, for work that must not touch this one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn


class ChildFailed(Exception):
    """The message is the last line that the child wrote to stderr."""


def run_child(module: str, request: bytes) -> bytes:
    """Run a module with the request on its stdin, and return what it gives to `end_child`."""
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


def end_child(result: bytes) -> NoReturn:
    """Hand the result to the parent, and end at once."""
    Path(sys.argv[1]).write_bytes(result)
    os._exit(0)  # A library's thread that still runs can abort the interpreter's own exit.
