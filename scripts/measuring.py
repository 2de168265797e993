"""Running a command, and what it took."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# For a process of its own, since a child's peak memory starts from its parent's.
_DOWNLOAD = """
import fnmatch, sys
from mlxq.storage.hub.addresses import locate
folder = locate(sys.argv[1])
patterns = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]
folder.fetch(name for pattern in patterns for name in fnmatch.filter(folder.names, pattern))
print(folder.root)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gib: float
    stdout: str


def run_python(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, env=os.environ | (env or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed:\n{stderr.read()[-3000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Cost(seconds, usage.ru_maxrss * unit / 2**30, stdout.read())


def local_copy(source: str) -> Path:
    """So that no download is timed."""
    if Path(source).is_dir():
        return Path(source).absolute()
    return Path(run_python("-c", _DOWNLOAD, source).stdout.strip())


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
