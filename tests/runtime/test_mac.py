"""What a Mac needs, as far as it shows on any machine."""

import errno
import fcntl
import os
import re
import shutil
import subprocess
import time
import tomllib

import mlx.core as mx
import psutil
import pytest

import mlxq
from mlxq.storage.output.files import flush
from tests.support.commands import ROOT
from tests.support.models import assert_same_tensors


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


def test_a_mac_is_kept_awake_for_as_long_as_the_work_takes(llama, tmp_path, out, monkeypatch):
    class Watching(mlxq.Progress):
        def stage(self, name, total):
            while not (told.exists() and told.read_text()):
                time.sleep(0.01)
            running.append(psutil.pid_exists(int(told.read_text().split()[0])))

    told, program, running = tmp_path / "told", tmp_path / "caffeinate", []
    program.write_text(f"#!/bin/sh\necho $$ $* > '{told}'\nexec sleep 60\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    mlxq.convert_model(llama, out, method="rtn", progress=Watching())
    helper, *arguments = told.read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())]
    assert running and all(running) and not psutil.pid_exists(int(helper))


@pytest.mark.parametrize(
    "stage", ["Calibrating", "Measuring sensitivity", "Quantizing", "Comparing predictions"]
)
def test_an_interrupted_gpu_ends_the_run_with_its_work_kept(llama, tmp_path, out, stage):
    class Interrupting(mlxq.Progress):
        def stage(self, name, total):
            self.is_due = name == stage

        def advance(self, amount=1):
            if self.is_due:
                raise RuntimeError("[METAL] Command buffer execution failed: GPU Timeout Error.")

    with pytest.raises(mlxq.DeviceError, match=r"interrupted the GPU.*Timeout.*again"):
        mlxq.convert_model(llama, out, target_bpw=5, progress=Interrupting())
    assert not out.exists()
    notes = mlxq.convert_model(llama, out, target_bpw=5).notes
    assert stage != "Comparing predictions" or any("Resuming" in note for note in notes)
    whole = mlxq.convert_model(llama, tmp_path / "whole", target_bpw=5, check=False)
    assert_same_tensors(out, whole.output)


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


FAKE_PYTHON = """#!/bin/sh
case "$*" in
    -c*) exit {too_old} ;;
    "-m venv .venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
    "-m pip"*) exit ${{PIP_FAILS:-0}} ;;
esac
"""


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
    script = clone / "scripts/setup"  # A Mac has real Pythons in these places.
    script.write_text(re.sub(" /(opt|Library)/", r" /nowhere/\1/", script.read_text()))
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


def test_the_convert_script_installs_what_every_kind_of_model_needs():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    [extra] = re.findall(r'scripts/setup" (\w+)', (ROOT / "scripts/convert").read_text())
    assert {"vlm", "audio"} <= set(re.findall(r"\w+", extras[extra][0]))
