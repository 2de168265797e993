import re

import mlx.core as mx
import pytest

from mlxq import OptionError, SourceError, convert_model
from tests.support.commands import ROOT
from tests.support.interrupting import Interrupting
from tests.support.models import (
    GRANITE,
    assert_same_tensors,
    change_tensors,
    steady_kl,
    tensors_of,
    write_model,
)


@pytest.mark.parametrize(
    ("method", "bpw"), [("imatrix", 3.1), ("imatrix", 5.0), ("rtn", 7.3), ("gptq", 4.2)]
)
def test_target_bpw_is_met_from_below_and_the_recipe_replays_it(tiny, tmp_path, out, method, bpw):
    tokens = {"calibration_tokens": 512} if method == "gptq" else {}
    report = convert_model(
        tiny("qwen3_moe"), out, target_bpw=bpw, method=method, check=False, **tokens
    )
    assert 0.99 * bpw <= 8 * (out / "model.safetensors").stat().st_size / report.parameters <= bpw
    assert {x.scheme for x in report.layers if x.path.endswith("mlp.gate")} == {"8-bit/64"}
    convert_model(
        tiny("qwen3_moe"),
        tmp_path / "again",
        recipe=out / "mlxq_recipe.toml",
        check=False,
        **tokens,
    )
    assert_same_tensors(out, tmp_path / "again")


def test_max_size_bounds_the_whole_folder(tiny, out):
    convert_model(tiny("qwen2"), out, max_size="0.29MB", layers=["lm_head=none"])
    assert 0.99 * 290_000 <= sum(file.stat().st_size for file in out.iterdir()) <= 290_000
    assert "lm_head.scales" not in tensors_of(out)


def test_bits_go_where_they_matter(llama, tmp_path, out):
    faint = "model.layers.1.mlp.down_proj.weight"
    change_tensors(llama, {faint: (tensors_of(llama)[faint] / 64).astype(mx.bfloat16)})
    uniform = convert_model(llama, tmp_path / "uniform", bits=5)
    report = convert_model(llama, out, target_bpw=uniform.bits_per_weight)
    assert max(int(x.scheme[0]) for x in report.layers if "layers.1.mlp" in x.path) <= 4
    assert steady_kl(llama, out) < 0.7 * steady_kl(llama, uniform.output)


@pytest.mark.parametrize("budget", [{"target_bpw": 1.0}, {"target_bpw": 12.0}, {"max_size": "5kB"}])
def test_an_impossible_budget_is_refused_with_a_range_that_is_possible(
    llama, tmp_path, out, budget
):
    with pytest.raises(OptionError, match="cannot be met") as failure:
        convert_model(llama, out, **budget)
    for end in re.search(r"from (\S+) to (\S+)", str(failure.value)).groups():
        asked = {key: type(value)(end) for key, value in budget.items()}
        assert convert_model(llama, out, dry_run=True, **asked).layers_quantized == 15


def test_a_max_size_above_the_largest_model_gives_that_model_and_says_so(llama, out):
    report = convert_model(llama, out, max_size="5GB")
    assert {layer.scheme for layer in report.layers} == {"8-bit/32"}
    assert any("more than the model can fill" in note for note in report.notes)


def test_an_edited_recipe(llama, tmp_path, out):
    lines = [
        "version = 1",
        "default = 5",
        "[layers]",
        "mlp = 3 # smaller",
        "model.embed_tokens = 'none'",
    ]
    (recipe := tmp_path / "mine.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    found = {
        x.path.split(".")[-1]: x.scheme for x in convert_model(llama, out, recipe=recipe).layers
    }
    assert (found["q_proj"], found["up_proj"], found["embed_tokens"]) == (
        "5-bit/64",
        "3-bit/64",
        "bfloat16",
    )


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "models").glob("*.toml")), ids=lambda path: path.name
)
def test_the_example_recipes(llama, out, recipe):
    assert len({layer.scheme for layer in convert_model(llama, out, recipe=recipe).layers}) > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "format version 2"),
        ("default = 4", "no format version"),
        ("version = 1\nbits = 4", "unknown key 'bits'"),
        ("version = 1\n[layers]\nmlp = 7", "mlp: MLX has no 7-bit"),
        ("version = 1\n[layers]\nmlp = 4:64", "line 3"),
        ("version = 1\n[layers]\n" + "a." * 200 + "b = 4", "nested deeper"),
    ],
    ids=range(6),
)
def test_bad_recipes(llama, tmp_path, out, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(SourceError, match=message):
        convert_model(llama, out, recipe=tmp_path / "r.toml")


@pytest.fixture
def granite(tmp_path):
    """Its `quant_predicate` holds a third of the weights at 8 bits."""
    return write_model(tmp_path / "granite", **GRANITE)


def test_a_budget_overrides_costly_advice_but_not_that_for_routers(granite, tmp_path, out):
    report = convert_model(granite, out, target_bpw=3.6, check=False)
    schemes = {layer.path: layer.scheme for layer in report.layers}
    assert {scheme for path, scheme in schemes.items() if "router" in path} == {"8-bit/64"}
    assert max(scheme for path, scheme in schemes.items() if "down_proj" in path) < "6"
    convert_model(granite, tmp_path / "again", recipe=out, check=False)
    assert_same_tensors(out, tmp_path / "again")


def test_without_a_budget_costly_advice_holds_and_a_better_command_is_named(granite, tiny, out):
    report = convert_model(granite, out, dry_run=True)
    assert {layer.scheme for layer in report.layers if "down_proj" in layer.path} == {"8-bit/64"}
    [note] = [note for note in report.notes if "protects" in note]
    assert f"4 bits cost {report.bits_per_weight:.2f} bits per weight" in note
    for size in re.findall(r"--target-bpw ([\d.]+)", note):
        assert convert_model(granite, out, target_bpw=float(size), dry_run=True).layers
    assert "protects" not in str(convert_model(tiny("qwen3_moe"), out, dry_run=True).notes)


@pytest.mark.parametrize("budget", [{"fit": "16GB"}, {"max_size": "1GB"}], ids=str)
@pytest.mark.parametrize("scheme", [{"bits": 3}, {"mode": "mxfp4"}], ids=str)
def test_a_quantized_source_that_fits_keeps_its_codes(tiny, tmp_path, out, scheme, budget):
    source = convert_model(tiny("llama"), tmp_path / "source", method="rtn", **scheme).output
    report = convert_model(source, out, requantize=True, check=False, **budget)
    assert_same_tensors(out, source)
    assert not any("--bits 16" in note for note in report.notes)


def test_a_budget_makes_no_layer_of_a_quantized_source_larger(tiny, tmp_path, out):
    source = convert_model(tiny("llama"), tmp_path / "source", method="rtn", layers=["mlp=3"])
    with pytest.raises(OptionError, match="recover nothing"):
        convert_model(source.output, out, requantize=True, target_bpw=6)
    report = convert_model(source.output, out, requantize=True, target_bpw=3.8, check=False)
    pairs = list(zip(source.layers, report.layers, strict=True))
    assert all(after.bytes <= before.bytes for before, after in pairs)
    kept = [after for before, after in pairs if after.scheme == before.scheme]
    assert kept and all(layer.max_error == 0 for layer in kept)


def test_a_budget_between_two_sizes_is_refused_before_calibration(tiny, out):
    progress = Interrupting(0, during="Calibrating")
    rules = ["self_attn=4", "mlp=4"]
    with pytest.raises(OptionError, match="layers are too few"):
        convert_model(
            tiny("llama"), out, group_size=64, layers=rules, target_bpw=4.85, progress=progress
        )
