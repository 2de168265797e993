"""`--best`: what it expands to, and that the result is no larger and loses less."""

import json

import pytest

from mlxq import OptionError, convert_model
from mlxq.conversion import best
from mlxq.conversion.stages import allocate
from tests.support.models import assert_same_tensors, steady_kl, write_model

QUICKLY = {"best": True, "calibration_tokens": 1024, "check": False}


def planned(source, out, **options):
    return convert_model(source, out, dry_run=True, best=True, **options).settings


def test_it_loses_less_than_the_default_in_no_more_bytes(llama, tmp_path, out):
    default = convert_model(llama, tmp_path / "default", check=False)
    report = convert_model(llama, out, **QUICKLY)

    assert 0.98 * default.output_bytes < report.output_bytes <= default.output_bytes
    assert steady_kl(llama, out) < 0.8 * steady_kl(llama, default.output)
    card = (out / "README.md").read_text()
    for flags in ("--best", "--method learned", f"--target-bpw {report.settings['target_bpw']}"):
        assert flags in card and flags in report.arguments_text
    assert len({layer.scheme for layer in default.layers}) == 1


def test_the_cards_command_repeats_it(llama, tmp_path, out, run):
    report = convert_model(llama, out, method="gptq", **QUICKLY)
    run("convert", llama, *report.arguments[1:], "--no-check", "-o", tmp_path / "again")
    assert_same_tensors(out, tmp_path / "again")


def test_it_fills_in_only_what_is_left_open(llama, out):
    usual = planned(llama, out)
    assert (usual["method"], usual["calibration_tokens"]) == ("learned", 32_768)
    assert "distill" not in usual and planned(llama, out, bits=3)["distill"]
    assert planned(llama, out, method="gptq")["method"] == "gptq"
    assert planned(llama, out, target_bpw=5)["target_bpw"] == 5
    assert "calibration_tokens" not in planned(llama, out, method="imatrix")
    for options in ({"fit": "8GB"}, {"mode": "mxfp4"}, {"layers": ["*=6"]}):
        settings = planned(llama, out, **options)
        assert settings["method"] == "learned" and "target_bpw" not in settings


def test_a_wide_model_gets_more_tokens(tmp_path, out):
    source = write_model(tmp_path / "wide", intermediate_size=8192, num_hidden_layers=1)
    assert planned(source, out)["calibration_tokens"] == 65_536


def test_it_does_not_distill_without_the_memory(llama, out, monkeypatch):
    monkeypatch.setattr(best, "total_memory", lambda: 1000)
    assert "distill" not in planned(llama, out, bits=3)


def test_a_family_gets_a_budget_for_each_size_from_one_measurement(llama, tmp_path, monkeypatch):
    measurements, measure = [], allocate.measure_sensitivity
    monkeypatch.setattr(
        allocate, "measure_sensitivity", lambda *x: measurements.append(x) or measure(*x)
    )
    uniform = convert_model(llama, tmp_path, [4, 6, 16], dry_run=True)
    reports = convert_model(llama, tmp_path, [4, 6, 16], method="gptq", **QUICKLY)

    assert [x.output.name for x in reports] == ["llama-4bit-best", "llama-6bit-best", "llama-16bit"]
    assert len(measurements) == 1
    for report, plain in zip(reports, uniform, strict=True):
        assert 0.98 * plain.output_bytes < report.output_bytes <= plain.output_bytes
    config = json.loads((reports[0].output / "config.json").read_text())["quantization"]
    assert any(isinstance(entry, dict) for entry in config.values())


@pytest.mark.parametrize("options", [{"bits": 16}, {"dequantize": True}], ids=str)
def test_floats_have_no_best(llama, out, options):
    with pytest.raises(OptionError, match="--best"):
        convert_model(llama, out, best=True, **options)


def test_only_the_summary_of_a_default_run_points_to_it(llama, out, run):
    assert "--bits 5 --best" in run("convert", llama, "-o", out, "--bits", "5", "--no-check")
    assert "--best" not in run("convert", llama, "-o", out, "--method", "rtn", "--overwrite")
