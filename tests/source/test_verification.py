"""The stock loaders judge how mlxq reads a source, and what it writes."""

import mlx.core as mx
import mlx_lm
import pytest

import mlxq
from mlxq import MlxqWarning, QuantizationError, SourceError, convert_model, evaluate_models
from mlxq.quality import agreement
from mlxq.runtime.progress import Progress
from mlxq.source import stock_checks
from mlxq.storage.formats.tensor_files import Entry
from tests.support.models import (
    TOKENS,
    change_config,
    change_tensors,
    kl,
    stock_kl,
    stock_model,
    tensors_of,
    with_own_code,
    write_model,
)
from tests.support.opening import bound


def misread(monkeypatch, shape):
    """A fault in mlxq's reader, for the source's tensors of one shape."""
    read = Entry.lazy

    def lazy(entry):
        tensor = read(entry)
        return tensor.map(lambda rows, _: 1.01 * rows) if entry.shape == shape else tensor

    monkeypatch.setattr(Entry, "lazy", lazy)


@pytest.fixture(params=["whole", "sampled", "thinned"])
def any_size(request, monkeypatch):
    """Tiny matrices take the way of larger ones."""
    if request.param != "whole":
        monkeypatch.setattr(agreement, "_SMALL", 1000)
    if request.param == "thinned":
        monkeypatch.setattr(agreement, "_THINNED", 1000)
        monkeypatch.setattr(agreement, "_READABLE", 0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "deepseek_v3"])
def test_a_sound_conversion_is_confirmed(tiny, out, any_size, family):
    report = convert_model(tiny(family), out, method="rtn")
    assert report.verified["source"] == report.verified["result"] > 15
    assert not any("only the shape" in note for note in report.notes)
    assert mlxq.Report.load(out).verified == report.verified


@pytest.mark.parametrize(
    ("shape", "name"), [((128,), "norm"), ((320, 128), "lm_head"), ((128, 64), "down_proj")]
)
def test_a_misread_source_is_an_error(tiny, tmp_path, out, monkeypatch, any_size, shape, name):
    misread(monkeypatch, shape)
    with pytest.raises(SourceError, match=f"differently from mlx-lm.*{name}.weight differs"):
        convert_model(tiny("qwen3_moe"), out, method="rtn")
    assert not list(tmp_path.iterdir())
    with pytest.raises(SourceError, match="differently from mlx-lm"):
        evaluate_models(tiny("qwen3_moe"), tiny("qwen3_moe"))


def test_large_tensors_are_verified_without_being_read_whole(tmp_path):
    source = write_model(tmp_path / "wide", vocab_size=100_000, num_hidden_layers=1)
    opened = bound(source, Progress())
    _ = opened.binding
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert stock_checks.verify_reading(opened, progress := Progress()) and not progress.notes
    assert mx.get_peak_memory() - before < 0.1 * (source / "model.safetensors").stat().st_size


def test_a_source_that_stock_cannot_load_is_converted_with_a_note(llama, out):
    tensors = {name.removeprefix("model."): x for name, x in tensors_of(llama).items()}
    change_tensors(llama, dict.fromkeys(tensors_of(llama)) | tensors)
    report = convert_model(llama, out, method="rtn")
    assert report.verified["source"] is None and report.verified["result"]
    assert any("not compared with mlx-lm" in note for note in report.notes)


def test_edits_in_place_reach_the_result(tiny, llama, out):
    body = """
        def sanitize(self, weights):
            if "model.embed_tokens.scales" not in weights:
                weights["model.norm.weight"] += 1
                weights["model.layers.0.mlp.up_proj.weight"] *= 2
                weights["model.layers.1.self_attn.o_proj.weight"][:64] = 0
            return weights
    """
    report = convert_model(with_own_code(llama, body), out, 8, trust_remote_code=True)
    assert max(stock_kl(llama, out), report.check["kl"]) < 0.01 * stock_kl(llama, tiny("llama"))


def test_a_loader_that_would_change_the_result_again_is_refused(llama, tmp_path, out):
    body = """
        def sanitize(self, weights):
            weights["model.norm.weight"] += 1
            return weights
    """
    with pytest.raises(QuantizationError, match=r"another model.*model\.norm\.weight"):
        convert_model(with_own_code(llama, body), out, method="rtn", trust_remote_code=True)
    assert list(tmp_path.iterdir()) == [llama]


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
def test_a_result_that_stock_cannot_load_is_refused_before_long_work(llama, out, method):
    class Stages(Progress):
        def stage(self, name, total):
            stages.append(name)

    body = """
        def sanitize(self, weights):
            return {k: v for k, v in weights.items() if not k.endswith(".biases")}
    """
    stages, source = [], with_own_code(llama, body)
    with pytest.raises(QuantizationError, match=r"would not load.*biases"):
        convert_model(source, out, method=method, trust_remote_code=True, progress=Stages())
    assert not out.exists() and ("Quantizing" in stages) == (method == "rtn")


def test_a_saved_model_is_verified_too(llama, out):
    body = """
        def sanitize(self, weights):
            return weights | {"model.norm.weight": weights["model.norm.weight"] + 1}
    """
    model, _ = mlxq.load(with_own_code(llama, body), trust_remote_code=True)
    with pytest.raises(QuantizationError, match="another model"):
        mlxq.save(model, out)


def test_evaluate_sees_the_config_of_a_checkpoint_as_stock_does(llama, tmp_path, out):
    """Given only `rope_parameters`, stock mlx-lm runs a Llama with another theta."""
    change_config(llama, rope_theta=100.0)
    convert_model(llama, out, 8, method="rtn")
    change_config(out, rope_theta=None, rope_parameters={"rope_theta": 100.0})
    (text := tmp_path / "text.txt").write_text(words := "Boats lay over on the mud, at low tide.")
    tokens = mlx_lm.load(str(llama))[1].encode(words)
    [result] = evaluate_models(llama, out, text=text, windows=1, length=len(tokens))
    assert result.kl == pytest.approx(stock_kl(llama, out, mx.array([tokens])), rel=0.01)
    assert result.kl > 0.01


def test_evaluate_says_when_stock_cannot_load_a_checkpoint(llama, out):
    convert_model(llama, out, method="rtn")
    change_tensors(out, {"mtp.weight": mx.ones(3)})
    with pytest.warns(MlxqWarning, match="mlx-lm cannot load"):
        evaluate_models(llama, out, windows=1, length=8)


def test_loading_into_a_model_takes_the_named_file_through_its_sanitize(llama):
    body = """
        def sanitize(self, weights):
            weights["model.norm.weight"] *= 2
            return weights
    """
    expected = stock_model(with_own_code(llama, body))(TOKENS)
    mx.eval(expected)
    fresh = bound(llama, Progress(), trust_remote_code=True).architecture.build()
    other = {name: -x for name, x in tensors_of(llama).items()}
    mx.save_safetensors(str(llama / "model_ema.safetensors"), other)
    model, _ = mlxq.load(llama / "model.safetensors", fresh, trust_remote_code=True)
    model.set_dtype(mx.float32)
    assert kl(expected, model(TOKENS)) < 1e-6
