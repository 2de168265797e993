"""What a Mac needs, as far as it shows on any machine."""

import errno
import fcntl
import os
import platform
import shutil
import subprocess
import sys

import mlx.core as mx
import pytest

import mlxq
from mlxq.output.files import flush
from tests.support.commands import ROOT, python


@pytest.mark.parametrize("own", [1 << 40, 1 << 10])
def test_the_buffer_cache_is_bounded_during_the_work_and_restored(llama, out, own):
    class Watching(mlxq.Progress):
        def advance(self, amount=1):
            mx.set_cache_limit(limit := mx.set_cache_limit(0))
            seen.add(limit)
            raise KeyboardInterrupt

    seen, earlier = set(), mx.set_cache_limit(own)
    with pytest.raises(KeyboardInterrupt):
        mlxq.convert_model(llama, out, progress=Watching())
    assert mx.set_cache_limit(earlier) == own and 0 < max(seen) <= min(own, 2 << 30)


@pytest.mark.parametrize("supported", [True, False])
def test_a_flush_asks_for_the_full_sync_where_there_is_one(tmp_path, monkeypatch, supported):
    def control(_, command):
        calls.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "not on this volume")

    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    flush(tmp_path)
    assert calls == [51] + ["fsync"] * (not supported)


# Threads inherit the flags that flush subnormal inputs and results to zero, as Metal does.
FLUSHING = """
import ctypes, sys
libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
libm.fegetenv(state)
state[7] |= 0x8040
libm.fesetenv(state)
import mlx.core as mx, pytest
assert (mx.array(2.0**-126) / 2).item() == 0
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86's flags")
def test_nothing_depends_on_subnormal_floats():
    done = python(
        "-c", FLUSHING, "tests/tensor", "tests/observers", "tests/solvers", cwd=ROOT, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:]


FAKE_PYTHON = """#!/bin/sh
case "$*" in
    -c*) exit {too_old} ;;
    "-m venv .venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
    "-m pip"*) exit ${{PIP_FAILS:-0}} ;;
esac
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="the script finds Homebrew's Python")
def test_setup_looks_past_an_old_python_and_leaves_nothing_broken(tmp_path):
    def install(path, too_old):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FAKE_PYTHON.format(too_old=too_old))
        path.chmod(0o755)

    def setup(**variables):
        return subprocess.run(
            [clone / "scripts/setup"],
            env={"PATH": str(tools), **variables},
            capture_output=True,
            text=True,
        )

    clone, tools = tmp_path / "my clone", tmp_path / "bin"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    shutil.copy(ROOT / "pyproject.toml", clone)
    install(tools / "python3", too_old=1)
    for tool in ("bash", "dirname", "cmp", "cp", "rm", "mkdir"):
        (tools / tool).symlink_to(shutil.which(tool))
    assert "brew install python" in setup().stderr and not (clone / ".venv").exists()
    install(tools / "python3.12", too_old=0)
    assert setup(PIP_FAILS="1").returncode and not (clone / ".venv").exists()
    for name in ("python", "pip"):
        install(clone / ".venv/bin" / name, too_old=1)
    assert setup().returncode == 0
    assert (clone / ".venv/bin/python").read_text() == (tools / "python3.12").read_text()
