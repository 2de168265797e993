"""What a newcomer sees in a terminal of 80 by 24: the help, the costs and the summary."""

import json
import shlex
import sys

import pytest

import mlxq
from mlxq import MlxqWarning, convert_model, evaluate_models
from mlxq.cli.arguments import parse
from mlxq.methods.gptq import sequential
from tests.support.models import write_model


@pytest.fixture
def on_screen(run, monkeypatch, tmp_path):
    """Runs a command as an installed mlxq on a terminal would, and gives the rows that it fills."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("shutil.which", lambda name: name if "mlx" in name else None)

    def rows(*arguments):
        monkeypatch.setattr(type(sys.stdout), "isatty", lambda stream: stream is sys.stdout)
        lines = run(*arguments).splitlines()
        return [x[start : start + 80] for x in lines for start in range(0, len(x) or 1, 80)]

    return rows


def help_of(capsys, flag):
    with pytest.raises(SystemExit):
        parse(["convert", flag])
    return capsys.readouterr().out


def test_the_help_is_short_and_its_examples_parse(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short, full = help_of(capsys, "--help"), help_of(capsys, "--help-all")
    assert len(short.splitlines()) <= 48 and max(map(len, short.splitlines())) <= 80
    assert "--help-all" in short and "--seed" not in short and "--seed" in full
    examples = [x for x in short.partition("options:")[0].splitlines() if x.startswith("  mlxq")]
    assert len(examples) > 2
    assert all(parse(shlex.split(x, comments=True)[1:])["source"] for x in examples)


@pytest.mark.parametrize(
    ("command", "typed", "meant"),
    [
        ("convert", "--group_size", "--group-size"),
        ("convert", "--dryrun", "--dry-run"),
        ("convert", "--upload=me/x", "--upload-repo"),
        ("convert", "--Bits", "--bits"),
        ("inspect", "--jsn", "--json"),
    ],
)
def test_a_mistyped_flag_gets_the_nearest(refused, command, typed, meant):
    line = refused(command, "model", typed)
    assert f"did you mean {meant}?" in line and f"mlxq {command} --help" in line


@pytest.mark.parametrize("flags", [[], ["--fit", "8GB"], ["--bits", "3,4,5.5bpw,8"]], ids=str)
def test_the_summary_fits_the_screen_and_ends_with_the_server(llama, on_screen, flags):
    rows = on_screen("convert", "llama", *flags)
    assert len(rows) <= 22 and "mlx_lm.server --model llama-" in rows[-1]
    assert "~/.lmstudio/models/" in rows[-2] and "SQNR" not in str(rows)


def test_verbose_adds_the_layers_and_the_versions(llama, out, run):
    printed = run("convert", llama, "-o", out, "--layer", "q_proj=none", "--verbose")
    for words in (
        "SQNR",
        "sample of rows",
        "--layer q_proj=none",
        "layers.1.mlp.up_proj",
        "mlx-lm 0.",
    ):
        assert words in printed


def test_the_server_gets_the_settings_that_the_memory_was_planned_for(tmp_path, out, run):
    source = write_model(tmp_path / "source", num_attention_heads=2, head_dim=64)
    flags = "--fit", "8GB", "--kv-bits", 8, "--prefill-step-size", 256, "--method", "rtn"
    command = shlex.split(run("convert", source, "-o", out, *flags).partition("Serve it:")[2])
    settings = "--kv-bits 8 --quantized-kv-start 0 --prefill-step-size 256"
    assert command[1:] == ["--model", str(out), *settings.split()]


def test_json_is_all_that_is_printed(llama, out, run):
    row = json.loads(run("convert", llama, "-o", out, "--bits", "5.5bpw", "--json"))
    assert row["output"] == str(out) and 5.4 < row["bits_per_weight"] <= 5.5


def test_a_dry_run_gives_the_costs_of_the_method(llama, out, hub, run, monkeypatch):
    def costs(**options):
        return convert_model("me/llama", out, dry_run=True, **options).costs

    hub.publish("me/llama", llama)
    source_bytes = (llama / "model.safetensors").stat().st_size
    methods = [costs(method=method) for method in ("rtn", "imatrix", "gptq", "learned")]
    memory = [x.memory_bytes for x in methods]
    assert memory == sorted(set(memory)) and {x.download_bytes for x in methods} == {source_bytes}
    assert methods[1].scratch_bytes == 0 < costs(distill=True).scratch_bytes
    assert costs(method="gptq", stream=True).download_bytes > 2 * source_bytes
    monkeypatch.setattr(sequential, "total_memory", lambda: 1)  # Every Hessian goes to disk.
    assert costs(method="gptq").scratch_bytes > methods[2].scratch_bytes
    assert not (out.exists() or any("safetensors" in x for x in map(str, hub.downloads())))
    printed = run("convert", "me/llama", "--dry-run")
    assert all(label in printed for label in ("Download:", "Needs:", "Scratch:", "token reads"))


def test_every_stage_of_an_evaluation_advances_in_steps_with_the_time_left(llama, converted):
    class Stages(mlxq.Progress):
        def stage(self, name, total):
            stages.append([name, total, 0, 0])

        def advance(self, amount=1):
            stages[-1][2] += amount

        def time_left(self, seconds):
            stages[-1][3] += 1

    stages = []
    evaluate_models(llama, converted, windows=1, length=64, probes=True, progress=Stages())
    assert "Probing the source" in [name for name, *_ in stages]
    for name, total, done, estimates in stages:
        assert done == pytest.approx(total) and (estimates > 10 or not total), name


def test_evaluate_tells_apart_equal_names_and_warns_of_a_quantized_source(llama, tmp_path):
    mine, theirs = (
        convert_model(llama, tmp_path / owner / "model-4bit", method="rtn").output
        for owner in ("mine", "theirs")
    )
    scores = evaluate_models(llama, [mine, theirs], windows=1, length=32)
    assert [score.checkpoint for score in scores] == [str(mine), str(theirs)]
    with pytest.warns(MlxqWarning, match="itself quantized"):
        evaluate_models(mine, theirs, windows=1, length=32)
