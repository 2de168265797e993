"""Several sizes from one run, and 16 bits."""

import re
from collections import Counter

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

import mlxq
from mlxq import OptionError, OutputError, Report, convert_model
from mlxq.storage.formats import tensor_files
from tests.support.interrupting import Interrupting
from tests.support.models import assert_same_tensors, config_of, tensors_of, write_model

GPTQ = {"method": "gptq", "calibration_tokens": 512}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("gpt2", {"method": "rtn", "layers": ["wte=8"]}),
        ("llama", GPTQ | {"distill": True, "distill_tokens": 512}),
    ],
    ids=["imatrix", "rtn", "gptq"],
)
def test_each_size_has_the_tensors_of_its_own_run(family, options, tiny, tmp_path, out):
    progress = Interrupting()
    reports = convert_model(tiny(family), out, [6, 3], progress=progress, **options)
    assert sorted(path.name for path in out.iterdir()) == [f"{family}-3bit", f"{family}-6bit"]
    assert progress.stages.count("Calibrating") <= 1 and progress.stages.count("Sampling text") <= 2
    for bits, report in zip([6, 3], reports, strict=True):
        alone = convert_model(tiny(family), tmp_path / str(bits), bits, check=False, **options)
        assert_same_tensors(report.output, alone.output)
        assert config_of(report.output) == config_of(alone.output)


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
def test_the_source_is_read_no_more_for_four_sizes_than_for_one(method, tmp_path, monkeypatch):
    def counting(data, path, offset):
        read[bits] += len(data) * (path.parent == source)
        usual(data, path, offset)

    source = write_model(tmp_path / "source", hidden_size=512, intermediate_size=4096)
    read, usual = Counter(), tensor_files._read_into
    monkeypatch.setattr(tensor_files, "_read_into", counting)
    for bits in ((4,), (3, 4, 6, 8)):
        convert_model(source, tmp_path / str(len(bits)), bits, method=method, check=False)
    size = (source / "model.safetensors").stat().st_size
    assert size < read[4,] and read[3, 4, 6, 8] < read[4,] + 0.5 * size


@pytest.mark.parametrize("options", [{}, GPTQ], ids=["imatrix", "gptq"])
def test_an_interrupted_run_of_several_sizes_resumes(llama, tmp_path, out, options):
    with pytest.raises(KeyboardInterrupt):
        convert_model(llama, out, [3, 4], progress=Interrupting(450_000), **options)
    assert not list(out.glob("[!.]*"))
    reports = convert_model(llama, out, [3, 4], progress=(rest := Interrupting()), **options)
    wholes = convert_model(
        llama, tmp_path / "all", [3, 4], progress=(own := Interrupting()), **options
    )
    assert 0 < rest.solved < 0.5 * own.solved and not list(out.glob(".*"))
    for report, whole in zip(reports, wholes, strict=True):
        assert_same_tensors(report.output, whole.output)


def test_the_cards_share_a_table_and_a_plot_and_keep_their_own_warnings(llama, out):
    with (
        pytest.warns(match="llama-2bit: THE MODEL IS BADLY DAMAGED"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("mlxq.tasks.generation.DAMAGED_KL", 0.05)
        small, large, plain = convert_model(llama, out, [2, 8, 16], group_size=32)
    cards = [(report.output / "README.md").read_text() for report in (small, large, plain)]
    [table] = {card.split("### All sizes")[1].split("<!--")[0] for card in cards}
    targets = re.findall(r"\]\((.*?)\)", table)
    assert len(targets) == 4 and all((large.output / target).exists() for target in targets)
    assert f"{small.check['kl']:.3g}" in table and "smoke check" in table
    assert "DAMAGED" in str(small.warnings) and "DAMAGED" not in str(large.warnings)
    assert Report.load(large.output).sizes == large.sizes
    assert_same_tensors(plain.output, llama)


def test_no_size_is_begun_if_one_is_in_the_way(llama, out):
    (out / "llama-8bit").mkdir(parents=True)
    with pytest.raises(OutputError, match="llama-8bit already exists"):
        convert_model(llama, out, [4, 8])
    assert [path.name for path in out.iterdir()] == ["llama-8bit"]


@pytest.mark.parametrize(
    "options",
    [
        {"bits": [4, 4]},
        {"bits": []},
        {"bits": [4, 7]},
        {"bits": [4, 8], "target_bpw": 5},
        {"bits": 16, "method": "gptq"},
        {"bits": 16, "layers": ["mlp=4"]},
        {"bits": 16, "dtype": "float32"},
    ],
    ids=str,
)
def test_unclear_sizes_are_refused(llama, out, options):
    with pytest.raises(OptionError, match="bit"):
        convert_model(llama, out, **options)
    assert not out.exists()


def test_16_bits_narrow_a_float32_source_and_decode_a_quantized_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_model(tmp_path / "wide", dtype=mx.float32)
    report = convert_model(source, bits=16)
    assert report.output.name == "wide-16bit" and "quantization" not in config_of(report.output)
    assert_same_tensors(
        report.output, {k: x.astype(mx.float16) for k, x in tensors_of(source).items()}
    )
    with pytest.warns(match="cannot recover"):
        decoded = convert_model(convert_model(source, method="rtn").output, bits=16).output
    assert {x.dtype for x in tensors_of(decoded).values()} == {mx.float16} and load_model(decoded)


def _stages(source, output, **options):
    stages = []

    class Listing(mlxq.Progress):
        def stage(self, name, total):
            stages.append(name)

    mlxq.convert_model(source, output, progress=Listing(), **options)
    return stages


@pytest.mark.parametrize(
    "options",
    [{"method": "gptq", "calibration_tokens": 256}, {"distill": True, "distill_tokens": 1024}],
    ids=str,
)
def test_a_float_size_is_the_same_beside_other_sizes_as_alone(tmp_path, options):
    source = write_model(tmp_path / "source", dtype=mx.float32)
    _, beside = mlxq.convert_model(source, tmp_path / "both", [4, 16], dtype="bfloat16", **options)
    alone = mlxq.convert_model(source, tmp_path / "alone", 16, dtype="bfloat16")
    assert (beside.settings, beside.distillation) == (alone.settings, None)
    assert_same_tensors(beside.output, alone.output)


def test_float16_is_tried_whenever_a_size_is_checked(tmp_path):
    source = write_model(tmp_path / "source", dtype=mx.float16)
    assert "Trying float16" not in _stages(source, tmp_path / "one", method="rtn")
    assert "Trying float16" in _stages(source, tmp_path / "two", method="rtn", bits=[4, 8])
