"""A conversion does what was asked, or says what it did in its place, or refuses."""

import json

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.utils import dequantize_model

import mlxq
from mlxq import MlxqWarning, OptionError, QuantizationError, SourceError, convert_model
from tests.support.models import (
    assert_same_tensors,
    change_config,
    change_tensors,
    config_of,
    kl,
    own_text,
    steady_kl,
    stock_kl,
    stock_model,
    tensors_of,
    with_own_code,
    write_model,
)

UP = "model.layers.0.mlp.up_proj"


def schemes(report):
    return {layer.path: layer.scheme for layer in report.layers}


def test_a_width_that_the_group_does_not_divide(tmp_path, out):
    source = write_model(tmp_path / "odd", hidden_size=192, intermediate_size=80)
    report = convert_model(source, out, group_size=128)
    found = {layer.path.split(".")[-1]: (layer.scheme, layer.reason) for layer in report.layers}
    assert found["o_proj"] == ("4-bit/128", "")
    assert found["up_proj"] == ("4-bit/64", "width 192 is not a multiple of 128")
    assert found["down_proj"] == ("bfloat16", "width 80 is not a multiple of 128")
    entries = config_of(out)["quantization"]
    assert entries[UP] == {"group_size": 64, "bits": 4, "mode": "affine"}
    assert entries["model.layers.0.mlp.down_proj"] is False
    rounded, text = stock_model(source), own_text(source)
    nn.quantize(
        rounded, 128, class_predicate=lambda p, x: entries.get(p, hasattr(x, "to_quantized"))
    )
    stock_loss = kl(stock_model(source)(text), dequantize_model(rounded)(text))
    assert stock_kl(source, out, text) < 0.85 * stock_loss


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 7}, "2, 3, 4, 5, 6, 8"),
        ({"bits": 0}, "2, 3, 4, 5, 6, 8"),
        ({"group_size": 100}, "32, 64, 128"),
        ({"mode": "mxfp4", "bits": 8}, "only has 4 bits"),
        ({"mode": "mxfp4", "distill": True}, "needs --mode affine"),
        ({"method": "awq"}, "imatrix, rtn, gptq"),
        ({"layers": ["mlp.up_prj=8"]}, "nearest are .*up_proj"),
        ({"layers": ["lm_head=8"]}, "matches no layer"),
        ({"layers": ["mlp=7"]}, "2, 3, 4, 5, 6, 8"),
        ({"layers": ["*=none"]}, "no layer .* would be quantized"),
        ({"method": "rtn", "calibration": "x.txt"}, "uses no --calibration"),
        ({"bits": 4, "target_bpw": 5}, "cannot be combined"),
        ({"private": True}, "needs --upload-repo"),
        ({"dequantize": True}, "not quantized"),
        ({"revision": "main"}, "is on disk"),
    ],
)
def test_bad_options_are_refused(tiny, out, options, message):
    with pytest.raises(OptionError, match=message):
        convert_model(tiny("llama"), out, **options)
    assert not list(out.parent.iterdir())


def test_layer_rules_and_the_last_one_wins(tiny, out):
    rules = ["mlp=8", "layers.1.mlp.*_proj=3:32", "embed_tokens=none", "o_proj=mxfp8"]
    found = schemes(convert_model(tiny("llama"), out, layers=rules))
    assert found[UP] == "8-bit/64" and found[UP.replace("0", "1")] == "3-bit/32"
    assert found["model.embed_tokens"] == "bfloat16"
    assert found["model.layers.0.self_attn.o_proj"] == "mxfp8"
    assert stock_kl(tiny("llama"), out) < 0.2


def test_an_mlx_checkpoint_needs_requantize_or_dequantize(tiny, tmp_path, out):
    convert_model(tiny("llama"), quantized := tmp_path / "q8", 8, layers=["o_proj=6:32"])
    with pytest.raises(SourceError, match="--requantize or --dequantize"):
        convert_model(quantized, out)
    convert_model(quantized, out, requantize=True)
    assert config_of(out)["quantization"] == {"group_size": 64, "bits": 4, "mode": "affine"}
    convert_model(quantized, floats := tmp_path / "float", dequantize=True)
    assert "quantization" not in config_of(floats)
    assert tensors_of(floats).keys() == tensors_of(tiny("llama")).keys()
    assert stock_kl(quantized, floats) < 1e-3


@pytest.mark.parametrize("method", ["rtn", "imatrix", "gptq"])
@pytest.mark.parametrize("name", [f"{UP}.weight", "model.norm.weight", "model.embed_tokens.weight"])
def test_a_weight_that_is_not_finite_is_named(llama, out, method, name):
    spoilt = tensors_of(llama)[name]
    spoilt[-1] = mx.nan if "up" in name else -mx.inf
    change_tensors(llama, {name: spoilt})
    with pytest.raises(QuantizationError, match=name):
        convert_model(llama, out, method=method)
    assert not out.exists()


def test_a_cast_that_overflows_is_named(llama, out):
    change_tensors(llama, {f"{UP}.weight": mx.full((256, 128), 1e6, mx.bfloat16)})
    with pytest.raises(QuantizationError, match=f"{UP}.weight overflows float16"):
        convert_model(llama, out, dtype="float16", method="rtn")


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({}, mx.float16),
        ({"model.norm.weight": mx.full(128, 3e4)}, mx.bfloat16),
        ({"model.layers.0.post_attention_layernorm.weight": mx.full(128, 300.0)}, mx.bfloat16),
    ],
    ids=["ordinary", "large weights", "large activations"],
)
def test_a_float32_source_is_narrowed_and_says_so(tmp_path, out, changes, dtype):
    change_tensors(source := write_model(tmp_path / "wide", dtype=mx.float32), changes)
    report = convert_model(source, out, check=False)
    assert {array.dtype for array in tensors_of(out).values()} == {mx.uint32, dtype}
    assert any(f"float32 source to {str(dtype)[9:]}" in note for note in report.notes)
    assert report.bits_per_weight < 4.7


def test_a_tied_embedding_with_outlier_columns(llama, tmp_path, out):
    tensors, loud = tensors_of(llama), mx.arange(128) % 64 == 5
    # As in GPT-2: the table is nearly constant in the columns where the head's input is huge.
    table = tensors["model.embed_tokens.weight"]
    changes = {
        "model.embed_tokens.weight": mx.where(loud, table * 0.01 + 0.02, table),
        "model.norm.weight": mx.where(loud, 150, tensors["model.norm.weight"]),
    }
    change_tensors(llama, changes)
    convert_model(llama, out)
    convert_model(llama, tmp_path / "rtn", method="rtn")
    assert steady_kl(llama, out) < 0.3 * steady_kl(llama, tmp_path / "rtn")


def test_unused_tensors_are_listed(llama, out):
    extra = {
        "mtp.0.weight": mx.ones((4, 64)),
        "model.layers.0.self_attn.rotary_emb.inv_freq": mx.ones(4),
    }
    change_tensors(llama, extra)
    assert sorted(convert_model(llama, out, method="rtn").dropped) == sorted(extra)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], "8-bit/64"),
        (["mlp=3"], "8-bit/64"),
        (["mlp=none", "switch_mlp=4"], "bfloat16"),
        (["mlp.gate=3"], "3-bit/64"),
    ],
)
def test_a_router_keeps_its_protection_unless_a_rule_names_it(tiny, out, rules, expected):
    report = convert_model(tiny("qwen3_moe"), out, method="rtn", layers=rules)
    assert schemes(report)["model.layers.0.mlp.gate"] == expected


def test_an_unknown_model_type(llama, out):
    change_config(llama, model_type="alpaca9")
    with pytest.raises(SourceError, match="alpaca9"):
        convert_model(llama, out)
    change_config(llama, model_type="")
    with pytest.raises(SourceError, match="names no model_type"):
        convert_model(llama, out)


CUSTOM = """
import pathlib
from mlx_lm.models import llama
from mlx_lm.models.llama import ModelArgs
pathlib.Path({marker!r}).touch()
class Model(llama.Model):
    {body}
"""


def test_repo_code_runs_only_when_trusted(llama, tmp_path, out):
    marker = tmp_path / "ran"
    (llama / "own.py").write_text(CUSTOM.format(marker=str(marker), body="pass"))
    change_config(llama, model_file="own.py")
    with pytest.raises(SourceError, match="--trust-remote-code"):
        convert_model(llama, out)
    assert not marker.exists()
    convert_model(llama, out, trust_remote_code=True)
    assert marker.exists() and (out / "own.py").exists()


@pytest.mark.parametrize("options", [{}, {"method": "gptq"}, {"target_bpw": 5}], ids=str)
@pytest.mark.parametrize("cause", ["no kernel", "no tokenizer"])
def test_a_model_that_cannot_be_calibrated_is_refused(llama, tmp_path, out, cause, options):
    if cause == "no kernel":
        with_own_code(llama, "def __call__(self, *_, **__): raise RuntimeError('no kernel')")
    else:
        for file in [*llama.glob("tokenizer*"), llama / "chat_template.jinja"]:
            file.unlink()
    with pytest.raises(SourceError, match=f"cannot calibrate.*{cause}.*--method rtn"):
        convert_model(llama, out, trust_remote_code=True, **options)
    assert list(tmp_path.iterdir()) == [llama]
    assert convert_model(llama, out, method="rtn", trust_remote_code=True).verified["result"]


def test_a_recipes_rtn_is_the_flags(llama, tmp_path, out):
    """On weights that are on a grid, which every other method keeps."""
    change_tensors(
        llama, {f"{UP}.weight": mx.random.randint(-3, 4, (256, 128)) / mx.array(64, mx.bfloat16)}
    )
    (recipe := tmp_path / "recipe.toml").write_text('version = 1\nmethod = "rtn"\n')
    convert_model(llama, out, recipe=recipe)
    assert_same_tensors(out, convert_model(llama, tmp_path / "flag", method="rtn").output)


def test_companions_travel_byte_for_byte_and_nothing_else_does(llama, out):
    kept = ["LICENSE", "NOTICE.txt", "generation_config.json", "preprocessor_config.json"]
    left = ["notes.txt", "train.py", "optimizer.pt", "trainer_state.json"]
    for name in kept + left:
        (llama / name).write_bytes(b'{ "eos_token_id":[1,  2]}\r\n')
    convert_model(llama, out, method="rtn")
    for name in [*kept, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        assert (out / name).read_bytes() == (llama / name).read_bytes()
    assert not any((out / name).exists() for name in left)


def test_a_dry_run_gives_the_real_size_and_writes_nothing(tiny, out):
    planned = convert_model(tiny("qwen3_moe"), out, dry_run=True, layers=["lm_head=6"])
    assert not list(out.parent.iterdir())
    done = convert_model(tiny("qwen3_moe"), out, method="rtn", layers=["lm_head=6"])
    assert planned.output_bytes == (out / "model.safetensors").stat().st_size
    assert schemes(planned) == schemes(done)


def test_a_badly_damaged_model_is_reported_loudly(llama, out):
    change_tensors(llama, {"model.norm.weight": mx.full(128, 12, mx.bfloat16)})
    with pytest.warns(MlxqWarning, match="BADLY DAMAGED.*worst layers are model"):
        assert convert_model(llama, out, bits=2).check["damaged"]
    assert "badly damaged" in (out / "README.md").read_text()


def test_the_report_is_versioned_exact_on_request_and_holds_no_path(llama, tmp_path, out):
    (text := tmp_path / "mine.txt").write_text("Some words of my own. " * 9)
    report = convert_model(llama, out, calibration=text, exact_errors=True)
    saved = json.loads((out / "mlxq_report.json").read_text())
    assert saved["version"] == 5 and saved["errors_from"] == "exact" and "mlx" in saved["versions"]
    for name in ("mlxq_report.json", "README.md", "config.json"):
        assert str(tmp_path) not in (out / name).read_text()
    assert mlxq.Report.load(out).layers == report.layers
    stored = tensors_of(out)
    parts = [
        stored[f"{UP}.weight"],
        *(stored[f"{UP}.{k}"].astype(mx.float32) for k in ("scales", "biases")),
    ]
    gaps = mx.dequantize(*parts) - tensors_of(llama)[f"{UP}.weight"]
    [layer] = [layer for layer in report.layers if layer.path == UP]
    assert layer.mse == pytest.approx(mx.square(gaps).mean().item(), rel=1e-3)
    assert layer.max_error == pytest.approx(mx.abs(gaps).max().item(), rel=1e-3)
