"""mlxq inside an app, and under a launcher that gives it less than a terminal does."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

import mlxq
from mlxq.runtime.children import ChildFailed, run_child
from tests.support.models import config_of

SERVER = "from mlxq.runtime.children import serve_parent\n"
SLEEPER = """
import os, subprocess, time
def work(note):
    helper = subprocess.Popen(["sleep", "100"])
    os.symlink(f"{os.getpid()} {helper.pid}", note)
    time.sleep(100)
serve_parent(work)
"""


@pytest.mark.parametrize("executable", ["app", "empty", "none"])
def test_an_app_that_embeds_python_is_never_started(tmp_path, monkeypatch, executable):
    (app := tmp_path / "app").write_text(f"#!/bin/sh\ntouch {tmp_path / 'started'}\n")
    app.chmod(0o755)
    (tmp_path / "shout.py").write_text(SERVER + "serve_parent(bytes.upper)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "executable", {"app": str(app), "empty": "", "none": None}[executable])
    assert run_child("shout", b"hi") == b"HI"
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
    with pytest.raises(ChildFailed, match="no Python"):
        run_child("shout", b"hi")
    assert not (tmp_path / "started").exists()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_child_and_its_own_children_end_with_the_parent(tmp_path, ending):
    (tmp_path / "sleeper.py").write_text(SERVER + SLEEPER)
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from mlxq.runtime.children import run_child; run_child('sleeper', b'pids')"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as parent:
        assert eventually((tmp_path / "pids").is_symlink)
        parent.send_signal(ending)
    pids = list(map(int, os.readlink(tmp_path / "pids").split()))
    assert eventually(lambda: all(map(has_ended, pids)))


def test_the_command_works_with_all_its_streams_closed(llama, out):
    command = [sys.executable, "-m", "mlxq", "convert", llama, "-o", out, "--method", "rtn"]
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command]).returncode == 0
    assert mlxq.Report.load(out).verified


@pytest.mark.parametrize("name", ["Models [MLX]/out", "out [4 bits]"])
def test_brackets_in_a_path(llama, tmp_path, name):
    source = llama.rename(tmp_path / "[source]")
    report = mlxq.convert_model(source, tmp_path / name)
    assert report.verified["result"] and report.check and "tokenizer" in report.opened
    model, _ = mlxq.load(report.output, lazy=True)
    assert mlxq.save(model, tmp_path / "saved [1]").is_dir()


class Bars(mlxq.Progress):
    left = None

    def stage(self, name, total):
        self.left = total

    def advance(self, amount=1):
        self.left -= amount
        assert self.left > -1e-6


@pytest.mark.parametrize(
    "options",
    [{"method": "rtn"}, {}, {"bits": [4, 16]}, {"method": "gptq", "calibration_tokens": 128}],
    ids=str,
)
def test_all_work_is_reported_within_a_stage(llama, out, options):
    mlxq.convert_model(llama, out, progress=(bars := Bars()), **options)
    assert bars.left == pytest.approx(0)


def test_mlx_lms_flags_without_a_size_get_both_commands(llama, out, run, refused):
    error = refused("convert", "--hf-path", llama, "--mlx-path", out, "--dtype", "bfloat16")
    quantized = []
    for command in map(shlex.split, re.findall("`(.*?)`", error)):
        run(*command[command.index("convert") :], "--overwrite")
        quantized.append("quantization" in config_of(out))
    assert quantized == [True, False]
