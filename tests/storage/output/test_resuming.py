"""Finished work outlives whatever goes wrong in this run or a later one."""

import errno
import json
import os
import pty
import shutil
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxq
from mlxq import MlxqError, OutputError, convert_model
from mlxq.methods.gptq import sequential as gptq
from tests.support.commands import error_line, python
from tests.support.interrupting import Interrupting
from tests.support.models import assert_same_tensors, change_tensors, tensors_of


def interrupt(source, out, **options):
    with pytest.raises(KeyboardInterrupt):
        convert_model(source, out, progress=Interrupting(200_000), **options)
    assert not out.exists()


def assert_resumes(source, out, **options):
    convert_model(source, out.with_name("whole"), progress=(whole := Interrupting()), **options)
    report = convert_model(source, out, progress=(rest := Interrupting()), **options)
    assert any("Resuming" in note for note in report.notes) and rest.solved < 0.6 * whole.solved
    assert_same_tensors(out, out.with_name("whole"))
    assert not out.with_name(".out.mlxq").exists()
    return rest


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rtn"},
        {},
        {"method": "gptq", "calibration_tokens": 512},
        {"method": "learned", "calibration_tokens": 256},
    ],
    ids=str,
)
def test_an_interrupted_run_resumes_and_gives_the_same_tensors(llama, out, options):
    interrupt(llama, out, **options)
    assert assert_resumes(llama, out, **options).solved > 0


@pytest.mark.parametrize("what", ["settings", "source"])
def test_after_a_change_it_starts_afresh_and_says_why(llama, tmp_path, out, what):
    interrupt(llama, out, method="rtn" if what == "settings" else "imatrix")
    if what == "source":
        change_tensors(llama, {name: 2 * x for name, x in tensors_of(llama).items()})
    assert f"Starting afresh: the {what} changed" in str(convert_model(llama, out).notes)
    assert_same_tensors(out, convert_model(llama, tmp_path / "whole").output)
    assert not (tmp_path / ".out.mlxq").exists()


FAILURES = [
    MemoryError(),
    RuntimeError("[malloc] Unable"),
    OSError(errno.ENOSPC, "full"),
    ZeroDivisionError(),
]


@pytest.mark.parametrize("error", FAILURES, ids=repr)
def test_a_failure_keeps_the_runs_own_work(llama, out, error):
    with pytest.raises((type(error), OutputError)):
        convert_model(llama, out, method="rtn", progress=Interrupting(200_000, error))
    assert_resumes(llama, out, method="rtn")


@pytest.mark.parametrize(
    "later",
    [
        {"max_size": "5kB"},
        {"layers": ["*=none"]},
        {"bits": 8, "progress": Interrupting(0)},
        {"bits": 8, "progress": Interrupting(250_000)},
        {"progress": Interrupting(0, MemoryError(), "Calibrating")},
        {"method": "rtn", "progress": Interrupting(0, MemoryError())},
    ],
    ids=range(6),
)
def test_work_survives_a_later_run_that_does_not_end(llama, out, later):
    interrupt(llama, out, method="rtn")
    with pytest.raises((MlxqError, KeyboardInterrupt, MemoryError)):
        convert_model(llama, out, **later)
    assert_resumes(llama, out, method="rtn")


def test_each_of_two_interrupted_jobs_can_be_resumed(llama, out):
    interrupt(llama, out, method="rtn")
    interrupt(llama, out, method="rtn", bits=8)
    assert_resumes(llama, out, method="rtn", bits=8)


def test_distillation_is_not_done_twice(llama, out):
    options = {"bits": 2, "distill": True, "distill_tokens": 1024, "check": False}
    with pytest.raises(KeyboardInterrupt):
        convert_model(llama, out, progress=Interrupting(0, during="Measuring errors"), **options)
    assert "Distilling" not in assert_resumes(llama, out, **options).stages


@pytest.mark.parametrize(("during", "step"), [("Distilling", 1), ("Measuring errors", 0)])
def test_distillation_resumes_from_files_of_version_1(llama, tmp_path, out, during, step):
    options = {"bits": 2, "distill": True, "distill_tokens": 1024, "check": False}
    with pytest.raises(KeyboardInterrupt):
        convert_model(llama, out, progress=Interrupting(step, during=during), **options)
    files = [*tmp_path.rglob("tuning-text.safetensors"), *tmp_path.rglob("tuned.safetensors")]
    assert len(files) == (1 if during == "Distilling" else 2)
    for file in files:
        arrays, metadata = mx.load(str(file), return_metadata=True)
        mx.eval(arrays)
        result = json.loads(metadata["mlxq"]).get("result")
        mx.save_safetensors(str(file), arrays, result and {"result": json.dumps(result)})
    stages = assert_resumes(llama, out, **options).stages
    assert "Sampling text" not in stages and ("Distilling" in stages) == (during == "Distilling")


def test_distillation_goes_on_from_its_last_step(llama, out):
    options = {"bits": 2, "distill": True, "distill_tokens": 1024, "check": False}
    with pytest.raises(KeyboardInterrupt):
        convert_model(llama, out, progress=Interrupting(1, during="Distilling"), **options)
    progress = assert_resumes(llama, out, **options)
    assert "Resuming the distillation after step" in str(progress.notes)
    assert "Sampling text" not in progress.stages


def test_sidecars_of_macos_change_nothing(llama, tmp_path, out):
    def add_sidecars(folder):
        for path in list(folder.rglob("[!.]*")):
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7" + bytes(4092))

    interrupt(llama, out, method="rtn")
    add_sidecars(tmp_path)
    assert_resumes(llama, out, method="rtn")
    (tmp_path / "own").mkdir()
    nn.Linear(64, 4).save_weights(str(tmp_path / "own/weights.safetensors"))
    add_sidecars(tmp_path)
    mlxq.nn.load_weights(nn.Linear(64, 4), tmp_path / "own")
    convert_model(llama, out, method="rtn", overwrite=True)


STOPPING = """
import os, signal, sys
from mlxq.cli import main, terminal
def advance(self, amount=1, seen=[]):
    seen.append(amount)
    if sum(seen) > 200_000 and sum(seen[:-1]) <= 200_000:
        {act}
terminal.TerminalProgress.advance = advance
sys.exit(main.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("act", "message"),
    [
        ("raise MemoryError", "out of memory"),
        ("os.kill(os.getpid(), signal.SIGHUP)", "interrupted"),
    ],
)
def test_the_command_ends_cleanly_and_can_be_resumed(llama, out, act, message):
    script = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)" + STOPPING.format(
        act=act
    )
    done = python("-c", script, "convert", llama, "-o", out, "--method=rtn", check=False)
    assert message in error_line(done)
    assert_resumes(llama, out, method="rtn")


def test_a_run_whose_terminal_is_gone_goes_on_to_the_end(llama, out):
    master, terminal = pty.openpty()
    command = [sys.executable, "-m", "mlxq.convert", llama, "-o", out]
    with subprocess.Popen(command, stderr=terminal, stdout=subprocess.DEVNULL) as process:
        os.close(terminal)
        os.close(master)
    assert process.returncode == 0 and (out / "model.safetensors").exists()


def test_gptqs_hessian_files_count_in_the_disk_check(llama, tmp_path, out, monkeypatch):
    options = {"method": "gptq", "calibration_tokens": 1280, "check": False}  # Two batches.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=600_000))
    convert_model(llama, tmp_path / "in-memory", **options)
    monkeypatch.setattr(gptq, "usable_memory", lambda: 1)
    hessians = 4 * (128**2 + 2 * (3 * 128**2 + 256**2))  # q, k and v share one, as do gate and up.
    with pytest.raises(OutputError, match=rf"\({hessians / 1e3:.2f} kB of it for temporary files"):
        convert_model(llama, out, progress=(progress := Interrupting()), **options)
    assert progress.stages == [""]
