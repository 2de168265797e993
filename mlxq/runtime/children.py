"""Running an mlxq module in a child process, to isolate its side effects from this process."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from mlxq.runtime.wording import one_line

_INTERPRETER_NAME = re.compile(r"python(\d(\.\d+)?t?)?", re.IGNORECASE)


class ChildFailed(Exception):
    """The message is the last line that the child wrote to stderr, or why none could start."""


def python_executable() -> str | None:
    """Return the interpreter that runs this process, if it can be started as a program.

    In an app that embeds Python, `sys.executable` is empty or is the app itself. The installation
    that the app embeds may still have an interpreter.
    """
    if getattr(sys, "frozen", False):
        return None
    installed = Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    for path in (Path(sys.executable or ""), installed):
        if _INTERPRETER_NAME.fullmatch(path.name) and os.access(path, os.X_OK):
            return str(path)
    return None


def run_child(module: str, request: bytes) -> bytes:
    """Run a module that calls `serve_parent`, and return its answer to the request."""
    python = python_executable()
    if python is None:
        raise ChildFailed("it needs a child process, and this program has no Python to start")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(request)
        # The child ends when its stdin closes: on leaving this block, or if this process is killed.
        with subprocess.Popen(
            [python, "-P", "-m", module, exchange],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        ) as child:
            status = child.wait()
        if status == 0:
            return exchange.read_bytes()
        log.seek(0)
        cause = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise ChildFailed(cause or f"status {status}")


def _cause(error: Exception) -> str:
    """Describe an error in one line. If it has no message, name the function that raised it."""
    kind = type(error).__name__
    if message := one_line(error):
        return f"{kind}: {message}"
    return f"{kind} in {traceback.extract_tb(error.__traceback__)[-1].name}"


def _end_with_parent() -> None:
    """Wait for the parent to close stdin, and then kill this process and any that it started."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def serve_parent(work: Callable[[bytes], bytes]) -> NoReturn:
    """Send the parent the result of its request or the cause of the failure, then exit."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    exchange = Path(sys.argv[1])
    status = 0
    try:
        exchange.write_bytes(work(exchange.read_bytes()))
    except Exception as error:
        print(f"\n{_cause(error)}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # A library thread that is still running can crash a normal interpreter exit.
