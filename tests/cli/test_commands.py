import json
import re
import resource
import shlex
import subprocess
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlxq import convert_model
from mlxq.calibration import windows as texts
from mlxq.quality.plots import Point, plot_loss_against_size
from mlxq.texts import built_in
from tests.support.commands import error_line, python
from tests.support.models import assert_same_tensors, stock_kl


def test_the_main_job_and_the_command_that_it_suggests(llama, tmp_path):
    def few_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    command = [
        sys.executable,
        "-W",
        "error::RuntimeWarning",
        "-m",
        "mlxq.convert",
        "--bits",
        "4",
        "--group-size",
        "64",
        "--layer",
        "q_proj=none",
        "llama",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, preexec_fn=few_open_files, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Quantizing" in done.stderr and "Quantizing" not in done.stdout
    for words in ("bits per weight", "13 quantized, 2 kept", "KL", "~/.lmstudio/models/"):
        assert words in done.stdout
    suggested = shlex.split(done.stdout.partition("Try it:")[2].splitlines()[0])
    assert "llama-4bit" in suggested
    assert subprocess.check_output([*suggested, "--max-tokens", "5"], cwd=tmp_path).strip()


def test_mlx_lms_flags(llama, tmp_path, out, run):
    run(
        "convert",
        "--hf-path",
        llama,
        "--mlx-path",
        out,
        "-q",
        "--q-bits",
        6,
        "--q-group-size",
        32,
        "--q-mode",
        "affine",
    )
    assert_same_tensors(out, convert_model(llama, tmp_path / "same", 6, 32).output)


@pytest.mark.parametrize(
    "arguments",
    [[], ["./nowhere"], ["x", "--bits", "four"], ["x", "--bits", "7"], ["x", "--what"]],
    ids=str,
)
def test_a_failure_is_one_line(arguments):
    done = python("-m", "mlxq.convert", *arguments, check=False)
    assert done.stderr == error_line(done) + "\n" and not done.stdout


NUMBERS = {
    "convert": [
        *("--bits {}", "--group-size {}", "--layer mlp={}", "--layer mlp=4:{}", "--seed {}"),
        *("--target-bpw {}", "--max-size {}", "--fit {}GB", "--fit 16GB --context {}"),
        *("--method gptq --calibration-tokens {}", "--distill --distill-tokens {}"),
    ],
    "evaluate": ["{model} --windows {}", "{model} --length {}"],
    "generate": ["Hi --max-tokens {}", "Hi --temperature {}"],
}


@pytest.mark.parametrize("number", [str(2**64), "9" * 400, "9" * 5000, "1e400", "nan"], ids=len)
def test_a_huge_number_in_any_flag_is_refused(tiny, run, number):
    model = tiny("llama")
    for command, templates in NUMBERS.items():
        for template in templates:
            flags = template.format(number, model=model).split()
            [line] = run(command, model, *flags, status=1).splitlines()
            assert line.startswith("error:"), template


def test_evaluate_agrees_with_stock_mlx_lm_on_any_checkpoint(llama, tmp_path, out, run):
    (text := tmp_path / "text.txt").write_text(texts.evaluation_text()[:3000])
    convert_model(llama, out)
    mlx_lm.convert(str(llama), str(stock := tmp_path / "stock"), quantize=True, q_mode="mxfp4")
    flags = ["--text", text, "--windows", 3, "--length", 50]
    printed = run("evaluate", llama, out, stock, llama, "--json", *flags)
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    tokens = mlx_lm.load(str(llama))[1].encode(text.read_text())
    windows = [
        mx.array([tokens[s : s + 50]]) for s in np.linspace(0, len(tokens) - 50, 3).astype(int)
    ]
    for row, folder in zip(rows, (out, stock), strict=False):
        each = [stock_kl(llama, folder, window) for window in windows]
        assert row["kl"] == pytest.approx(np.mean(each), rel=2e-3)
        assert row["kl_stderr"] == pytest.approx(np.std(each, ddof=1) / 3**0.5, rel=0.02)
        assert row["kl_p99"] > row["kl"] and 4 < row["bpw"] < 4.8
    assert (rows[2]["kl"], rows[2]["top1"], rows[2]["ppl"]) == (0, 1, rows[2]["source_ppl"])
    assert "perplexity" in run("evaluate", llama, out, stock, "--plot", tmp_path / "kl.png", *flags)
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")
    assert "fewer than 99 windows" in run("evaluate", llama, out, *flags, "--windows", 99, status=1)


def test_a_plot_of_nearly_equal_sizes_is_labelled_with_those_sizes(tmp_path):
    points = [Point("ours", 4.50123, 0.1), Point("stock", 4.50119, 0.15)]
    plot_loss_against_size(points, "KL", "model", tmp_path / "kl.svg")
    axis = re.search(r"axis_1(.*)axis_2", (tmp_path / "kl.svg").read_text(), re.DOTALL)[1]
    ticks = [float(tick) for tick in re.findall(r"<!-- ([\d.]+) -->", axis)]
    assert 3.9 < min(ticks) < 4.3 and 4.7 < max(ticks) < 5.1


def test_the_scored_text_shares_no_phrase_with_the_calibration_text():
    def phrases(text):
        words = text.lower().split()
        return {tuple(words[i : i + 5]) for i in range(len(words) - 4)}

    openings = json.loads(built_in("openings.json"))
    conversations = json.loads(built_in("conversations.json"))
    calibration = [
        *json.loads(built_in("calibration.json")),
        *json.loads(built_in("head.json")),
        *(text for _, text in tree_flatten([openings, conversations]) if isinstance(text, str)),
    ]
    replies = json.loads(built_in("replies.json"))
    scored = [texts.evaluation_text(), *(text for chat in replies["chats"] for text in chat)]
    scored += [request for request, *_ in replies["calls"]]
    assert not phrases(" ".join(scored)) & phrases(" ".join(calibration))


def test_inspect_reads_headers_only(llama, tmp_path, out, run):
    report = convert_model(llama, out, layers=["mlp=6:32"], method="rtn")
    with (out / "model.safetensors").open("r+b") as file:
        file.seek(-100_000, 2)
        file.write(b"\xff" * 100_000)
    rows = {row["name"]: row for row in map(json.loads, run("inspect", out, "--json").splitlines())}
    assert [(rows[x.path]["scheme"], rows[x.path]["bytes"]) for x in report.layers] == [
        (x.scheme, x.bytes) for x in report.layers
    ]
    assert f"{report.bits_per_weight:.3f} bits per weight" in run(
        "inspect", out, "--plot", tmp_path / "e.svg"
    )
    assert "<svg" in (tmp_path / "e.svg").read_text() and "bfloat16" in run("inspect", llama)
