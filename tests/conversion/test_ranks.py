"""Two ranks on loopback."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlxq import convert_model
from mlxq.runtime.ranks import Ranks
from tests.support.commands import python
from tests.support.models import assert_same_tensors, steady_kl, with_similar_special_tokens

# Each rank works in a folder of its own, as it would on a machine of its own.
RANK = """
import os
from mlxq.cli.main import program
from mlxq.cli.terminal import TerminalProgress
os.makedirs(rank := os.environ["MLX_RANK"], exist_ok=True)
os.chdir(rank)
if rank == os.environ.get("DYING_RANK"):
    TerminalProgress.stage = lambda _, name, total: name == "Quantizing" and os.kill(os.getpid(), 9)
if ":" in (stop := os.environ["DYING_RANK"]):
    def advance(self, amount=1):
        self.steps += self.name == stop.split(":")[0]
        if self.steps == int(stop.split(":")[1]):
            raise KeyboardInterrupt
    TerminalProgress.stage = lambda self, name, total: setattr(self, "name", name)
    TerminalProgress.advance, TerminalProgress.steps = advance, 0
program("convert", "-o", "out")
"""


def free_ports():
    """Below those that the system hands to clients."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        first = 20_000 + probe.getsockname()[1] % 5_000 * 2
    return first, first + 1


def launch(folder, *arguments, dying="none"):
    (folder / "rank.py").write_text(RANK)
    launcher = [Path(sys.executable).with_name("mlx.launch"), "-n", 2, "--backend", "ring"]
    launcher += ["--starting-port", free_ports()[0], "--env", f"DYING_RANK={dying}"]
    command = [*map(str, [*launcher, "--python", sys.executable, "rank.py", *arguments])]
    done = subprocess.run(
        command, cwd=folder, input="", capture_output=True, text=True, timeout=300
    )
    return done.stdout + done.stderr


def start(folder, *arguments, dying="none"):
    """As `launch`, without the launcher, which keeps a core busy while it waits."""
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports()]))

    def run(rank):
        env = {"MLX_RANK": rank, "MLX_HOSTFILE": str(hosts), "DYING_RANK": dying}
        done = python("-c", RANK, *arguments, env=env, cwd=folder, check=False)
        return done.stdout + done.stderr

    with ThreadPoolExecutor(2) as threads:
        return "".join(threads.map(run, "01"))


@pytest.mark.parametrize(
    "options", [{"method": "rtn"}, {"method": "imatrix"}, {"target_bpw": 5.0}], ids=str
)
def test_two_ranks_give_the_tensors_of_one(tiny, tmp_path, out, options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    begin = launch if options == {"method": "rtn"} else start
    printed = begin(tmp_path, tiny("qwen3_moe"), *flags)
    assert "rank 0 solved 9 layers, rank 1 solved 9 layers" in printed
    assert_same_tensors(tmp_path / "0/out", convert_model(tiny("qwen3_moe"), out, **options).output)
    assert not list((tmp_path / "1").iterdir())


def test_two_ranks_correct_special_tokens_as_one_does(tmp_path, out):
    source = with_similar_special_tokens(tmp_path / "source")
    assert "special tokens" in start(tmp_path, source)
    assert_same_tensors(tmp_path / "0/out", convert_model(source, out).output)


@pytest.mark.slow
def test_two_ranks_share_and_resume_gptq_and_distillation(tiny, tmp_path, out):
    flags = ["--method=gptq", "--calibration-tokens=2048", "--distill", "--distill-tokens=4096"]
    printed = start(tmp_path, tiny("llama"), *flags)
    assert "rank 1 solved its rows of 15 layers" in printed and "Distilled" in printed
    convert_model(tiny("llama"), out, method="gptq", calibration_tokens=2048)
    assert steady_kl(tiny("llama"), tmp_path / "0/out") < 1.2 * steady_kl(tiny("llama"), out)
    (again := tmp_path / "again").mkdir()
    assert "interrupted" in start(again, tiny("llama"), *flags, dying="Quantizing:14")
    assert "tensors are done" in start(again, tiny("llama"), *flags, dying="Distilling:2")
    assert "distillation after step 2" in start(again, tiny("llama"), *flags)
    assert_same_tensors(again / "0/out", tmp_path / "0/out")


@pytest.mark.parametrize("dying", ["0", "1"])
def test_when_a_rank_dies_the_other_stops_and_nothing_is_published(tiny, tmp_path, dying):
    assert "error:" in launch(tmp_path, tiny("llama"), "--method=rtn", dying=dying)
    assert not (tmp_path / "0/out").exists()


def test_a_program_under_the_launcher_converts_alone_unless_it_asks(llama, out, monkeypatch):
    """Each rank of an app may convert a model of its own, or only one of them may convert."""
    monkeypatch.setenv("MLX_RANK", "1")
    monkeypatch.setattr(Ranks, "launched", lambda: pytest.fail("it joined the other ranks"))
    assert convert_model(llama, out, method="rtn").output == out
    with pytest.raises(pytest.fail.Exception, match="joined"):
        convert_model(llama, out, method="rtn", distributed=True)
