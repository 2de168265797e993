"""Small public models, downloaded from the Hub. `-m "not real"` leaves these out."""

import shutil

import mlx.core as mx
import mlx_lm
import pytest
from huggingface_hub import snapshot_download
from mlx_vlm.embedding_loader import load_embedding_model

from mlxq import convert_model, evaluate_models
from mlxq.api import plans
from mlxq.methods.statistics import Statistics
from tests.support.commands import python
from tests.support.models import UNTRAINED, change_tensors, config_of, tensors_of

pytestmark = pytest.mark.real
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_card_snippet(folder):
    snippet = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    return python("-c", snippet.replace("max_tokens=32", "max_tokens=2"), cwd=folder.parent).stdout


def test_the_default_halves_stock_mlxs_loss(tmp_path, out):
    report = convert_model(repo := SMOL, out)
    assert report.bits_per_weight <= 4.52 and not report.warnings and all(report.verified.values())
    convert_model(repo, tmp_path / "rtn", method="rtn")
    ours, stock = evaluate_models(repo, [out, tmp_path / "rtn"], windows=8, length=96)
    assert ours.kl < 0.6 * stock.kl
    model, tokenizer = mlx_lm.load(str(out))
    assert "Friday" in mlx_lm.generate(
        model, tokenizer, "Tuesday, Wednesday, Thursday,", max_tokens=2
    )


def test_an_embedding_model(tmp_path):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    runs = {"eight": {"bits": 8}, "four": {}, "rtn": {"method": "rtn"}}
    folders = [
        convert_model(repo, tmp_path / name, **options).output for name, options in runs.items()
    ]
    eight, four, rtn = evaluate_models(repo, folders)
    assert eight.cosine >= 0.999 and four.cosine > rtn.cosine and four.kl is None
    assert (folders[1] / "1_Pooling/config.json").exists() and "array" in run_card_snippet(
        folders[1]
    )
    assert load_embedding_model(folders[1])(mx.array([[101, 7592, 102]])).text_embeds.shape == (
        1,
        384,
    )


def test_a_vision_language_model(out):
    report = convert_model("HuggingFaceTB/SmolVLM-256M-Instruct", out)
    assert report.dropped == [] and report.check["kl"] < 0.5 and not report.warnings
    quantized = [name for name in tensors_of(out) if name.endswith(".scales")]
    assert len(quantized) > 200 and all(name.startswith("language_model.") for name in quantized)
    assert "vision_config" in config_of(out) and (out / "preprocessor_config.json").exists()
    assert run_card_snippet(out).strip()
    assert python("-m", "mlxq", "generate", out, "Hi", "--max-tokens", 2).stdout.strip()


def test_a_source_that_is_misread_is_called_so_and_more_bits_are_not_advised(tmp_path, out):
    source = shutil.copytree(
        snapshot_download(SMOL, allow_patterns=["*.json", "model.s*"]), tmp_path / "s"
    )
    norms = {name: x - 1 for name, x in tensors_of(source).items() if "norm" in name}
    change_tensors(source, norms)
    report = convert_model(source, out, bits=2, method="rtn", check=True)
    assert report.warnings[0].startswith(UNTRAINED) and "more bits" not in str(report.warnings)
    assert "better than chance" in (out / "README.md").read_text()


def test_gptq_beats_the_default_and_the_default_needs_its_importance(tmp_path, monkeypatch):
    """On the first blocks alone, which keeps it quick."""
    asked = {"bits": 3, "layers": ["*=none", "layers.[0-3]=3"], "check": False}
    folders = [
        convert_model(
            SMOL, tmp_path / "gptq", method="gptq", calibration_tokens=4096, **asked
        ).output,
        convert_model(SMOL, tmp_path / "imatrix", **asked).output,
    ]
    monkeypatch.setattr(plans, "gather_statistics", lambda *_: Statistics())
    folders.append(convert_model(SMOL, tmp_path / "unweighted", **asked).output)
    gptq, imatrix, unweighted = (r.kl for r in evaluate_models(SMOL, folders, windows=6, length=96))
    assert gptq < 0.75 * imatrix and imatrix < 0.75 * unweighted
