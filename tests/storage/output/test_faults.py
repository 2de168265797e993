"""Kills, full disks, rival runs and outputs that must not be replaced."""

import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from mlxq import OutputError, SourceError, convert_model
from mlxq.runtime.streams import has_gpu
from mlxq.storage.output.files import write_whole
from mlxq.storage.output.staging import staging
from tests.support.commands import ROOT, error_line, python
from tests.support.interrupting import AtStage
from tests.support.models import assert_same_tensors, config_of

# Converts again and again in forked children, and kills each at a later system call than the last.
# A GPU cannot be used after a fork, so with one each child imports MLX for itself.
KILLER = """
import json, os, shutil, signal, sys
from pathlib import Path
import mlxq
device = sys.argv.pop()
source, earlier, root = map(Path, sys.argv[1:])
# Import once, and not in every child, as much as is safe before a fork.
if sys.platform != "darwin":
    if device == "cpu":
        import mlx_lm.utils, mlxq.api.convert
    from transformers import AutoTokenizer
    AutoTokenizer.from_pretrained(source)

def die_at(moment):
    def counted(call):
        def wrapper(*args, **kwargs):
            nonlocal moment
            if (moment := moment - (0.1 if call.__name__ == "pwrite" else 1)) <= 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)
        return wrapper
    for name in ("pwrite", "rename", "replace", "mkdir", "rmdir", "fsync"):
        setattr(os, name, counted(getattr(os, name)))

for moment in range(1, 200):
    shutil.copytree(earlier, output := root / str(moment) / "out")
    if not (child := os.fork()):
        import mlx_lm.utils, mlxq.api.convert
        die_at(moment)
        mlxq.convert_model(source, output, method="rtn", overwrite=True)
        os._exit(0)
    if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        sys.exit(os.WEXITSTATUS(status))
"""


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_the_next_run_recovers(llama, tmp_path):
    earlier = convert_model(llama, tmp_path / "earlier", 8, method="rtn").output
    wanted = convert_model(llama, tmp_path / "wanted", method="rtn").output
    python("-c", KILLER, llama, earlier, tmp_path / "runs", "gpu" if has_gpu() else "cpu")
    found = []
    for output in [run / "out" for run in (tmp_path / "runs").iterdir()]:
        # Even a run that is refused puts back an output that a kill caught between two renames.
        with pytest.raises(OutputError, match="already exists"):
            convert_model(llama, output, method="rtn")
        found.append(config_of(output)["quantization"]["bits"])
        assert_same_tensors(output, {8: earlier, 4: wanted}[found[-1]])
        assert len(list(output.iterdir())) == len(list(wanted.iterdir()))
        convert_model(llama, output, method="rtn", overwrite=True)
        assert_same_tensors(output, wanted)
        assert list(output.parent.iterdir()) == [output]
    assert found.count(8) > 15 and found.count(4) > 1


def test_too_little_disk_is_found_beforehand(llama, tmp_path, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(OutputError, match=r"needs .* of disk space, and 50\.00 kB is free"):
        convert_model(llama, out)
    assert list(tmp_path.iterdir()) == [llama]


def test_a_failed_write(llama, tmp_path, out):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [sys.executable, "-m", "mlxq.convert", llama, "-o", out, "--method", "rtn"]
    done = subprocess.run(
        command, preexec_fn=limit_file_size, capture_output=True, text=True, cwd=ROOT
    )
    assert "cannot write" in error_line(done) and list(tmp_path.iterdir()) == [llama]


def test_outputs_that_would_destroy_something(llama, tmp_path, out):
    (tmp_path / "link").symlink_to(llama)
    for output in (llama, tmp_path, tmp_path / "link"):
        with pytest.raises(OutputError, match="is or holds the source"):
            convert_model(llama, output, overwrite=True)
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    with pytest.raises(OutputError, match="already exists"):
        convert_model(llama, out)
    with pytest.raises(OutputError, match=r"only what a conversion wrote.*thesis\.txt"):
        convert_model(llama, out, overwrite=True)
    assert (out / "thesis.txt").read_text() == "mine"


def test_the_second_of_two_runs_is_refused(llama, out):
    with staging(out, [], False) as first:
        assert "another run is writing" in error_line(
            python("-m", "mlxq.convert", llama, "-o", out, check=False)
        )
        assert first.scratch.exists()


@contextmanager
def filling_disk():
    """Gives a function after whose call no file can pass 1 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("Distilling", {"method": "rtn", "distill": True, "distill_tokens": 512}),
        ("Measuring sensitivity", {"target_bpw": 4.5}),
        ("Measuring errors", {}),
    ],
)
def test_a_disk_that_fills_is_not_blamed_on_the_model(tiny, out, stage, options):
    source = tiny("llama")
    with pytest.raises(OutputError, match="too large"), filling_disk() as fill:
        convert_model(source, out, progress=AtStage(stage, fill), **options)
    assert not out.exists()


def test_a_file_that_cannot_be_replaced_stays_whole_and_alone(tmp_path):
    (file := tmp_path / "notes").write_text("old")
    (tmp_path / ".notes.999999999.unfinished").write_text("of a process that was killed")
    with pytest.raises(OutputError, match="notes: File too large"), filling_disk() as fill:
        fill()
        write_whole(file, b"new" * 1000)
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]


def test_too_little_text_to_distill_on_is_refused_before_any_work(tiny, tmp_path, out):
    (text := tmp_path / "text.txt").write_text("One line about foxes.")
    progress = AtStage("Calibrating", lambda: pytest.fail("the work began"))
    with pytest.raises(SourceError, match="too little for --distill"):
        convert_model(tiny("llama"), out, calibration=text, distill=True, progress=progress)
