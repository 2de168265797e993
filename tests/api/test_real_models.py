"""Small public models, downloaded from the Hub. `-m "not real"` leaves these out."""

import re
import shutil
import subprocess
from pydoc_data.topics import topics

import mlx.core as mx
import mlx_lm
import pytest
from mlx_audio.stt.utils import load_model as load_speech_model
from mlx_lm.utils import dequantize_model
from mlx_vlm.embedding_loader import load_embedding_model

import mlxq
from mlxq import convert_model, evaluate_models
from mlxq.calibration.statistics import InputObserver, Statistics
from mlxq.source.float16 import Float16Policy
from scripts.measuring import local_copy
from tests.support.commands import python
from tests.support.models import (
    UNTRAINED,
    change_config,
    change_tensors,
    config_of,
    stock_kl,
    tensors_of,
)

pytestmark = pytest.mark.real
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_card_snippet(folder):
    snippet = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    return python("-c", snippet.replace("max_tokens=32", "max_tokens=2"), cwd=folder.parent).stdout


def transcript(folder, clip):
    """By stock mlx-audio, in the one type that a CPU computes quickly."""
    (model := load_speech_model(folder)).set_dtype(mx.float32)
    model.dtype = mx.float32
    return dequantize_model(model).generate(clip, language="en", temperature=0, fp16=False).text


def test_learned_rounding_beats_gptq_on_the_first_two_blocks(tmp_path):
    source = shutil.copytree(local_copy(SMOL), tmp_path / "source")
    later = [name for name in tensors_of(source) if re.search(r"layers\.(?![01]\.)", name)]
    change_tensors(source, dict.fromkeys(later))
    change_config(source, num_hidden_layers=2)
    texts = [text for text in topics.values() if len(text) > 2000]
    tokenizer = mlx_lm.load(str(source))[1]
    unseen = mx.array([tokenizer.encode(text[:2000])[:64] for text in texts[1::2][:16]])
    options = {"calibration": texts[::2], "calibration_tokens": 2048, "check": False}
    losses = {}
    for method in ("gptq", "learned"):
        convert_model(
            source, tmp_path / method, 3, method=method, layers=["embed_tokens=none"], **options
        )
        losses[method] = stock_kl(source, tmp_path / method, unseen)
    assert losses["learned"] < 0.9 * losses["gptq"]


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_vision_language_model(out):
    report = convert_model("HuggingFaceTB/SmolVLM-256M-Instruct", out)
    assert report.dropped == [] and report.check["kl"] < 0.5 and not report.warnings
    quantized = [name for name in tensors_of(out) if name.endswith(".scales")]
    assert len(quantized) > 200 and all(name.startswith("language_model.") for name in quantized)
    assert "vision_config" in config_of(out) and (out / "preprocessor_config.json").exists()
    assert run_card_snippet(out).strip()
    assert python("-m", "mlxq", "generate", out, "Hi", "--max-tokens", 2).stdout.strip()


def test_a_source_that_is_misread_is_called_so_and_more_bits_are_not_advised(tmp_path, out):
    source = shutil.copytree(local_copy(SMOL), tmp_path / "s")
    norms = {name: x - 1 for name, x in tensors_of(source).items() if "norm" in name}
    change_tensors(source, norms)
    report = convert_model(source, out, bits=2, method="rtn", check=True)
    assert report.warnings[0].startswith(UNTRAINED) and "more bits" not in str(report.warnings)
    assert "better than chance" in (out / "README.md").read_text()


@pytest.mark.slow
def test_gptq_beats_the_default_and_the_default_needs_its_importance(tmp_path, monkeypatch):
    """On the first blocks alone, which keeps it quick."""
    source = shutil.copytree(local_copy(SMOL), tmp_path / "source")
    later = [name for name in tensors_of(source) if re.search(r"layers\.([4-9]|\d\d)\.", name)]
    change_tensors(source, dict.fromkeys(later))
    change_config(source, num_hidden_layers=4)
    asked = {"bits": 3, "layers": ["embed_tokens=none"], "check": False}
    # One kind of text: on a few windows of mixed kinds, the KL's error is as large as the gain.
    text = "\n".join(topics[name] for name in sorted(topics))
    (seen := tmp_path / "seen.txt").write_text(text[: len(text) // 2], "utf-8")
    (unseen := tmp_path / "unseen.txt").write_text(text[len(text) // 2 :], "utf-8")
    gptq = {"method": "gptq", "calibration": seen, "calibration_tokens": 8192}
    folders = [
        convert_model(source, tmp_path / "gptq", **gptq, **asked).output,
        convert_model(source, tmp_path / "imatrix", **asked).output,
    ]
    monkeypatch.setattr(InputObserver, "statistics", lambda *_: Statistics())
    folders.append(convert_model(source, tmp_path / "unweighted", **asked).output)
    scores = evaluate_models(source, folders, text=unseen, windows=16, length=96)
    gptq, imatrix, unweighted = (score.kl for score in scores)
    assert gptq < 0.6 * imatrix and imatrix < 0.6 * unweighted


@pytest.mark.slow
def test_a_reranker(tmp_path):
    repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
    reports = convert_model(repo, tmp_path / "ranker", [8, 2], method="rtn", check=True)
    assert [report.check["damaged"] for report in reports] == [False, True]
    eight, two = (vars(r) for r in evaluate_models(repo, [r.output for r in reports], windows=6))
    assert eight["tau"] > 0.97 > two["tau"] and eight["score_error"] < 0.05
    relevant, other = map(float, re.findall(r"-?\d+\.\d+", run_card_snippet(reports[0].output)))
    assert relevant > other + 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_whisper(tmp_path, monkeypatch):
    sentences = {
        "heard": "The children walked to school in the morning, and came home for lunch.",
        "scored": "Please open the window, because it is very warm in this room today.",
    }
    for name, sentence in sentences.items():
        (tmp_path / name).mkdir()
        command = ["espeak-ng", "-s", "140", "-w", tmp_path / name / "clip.wav", sentence]
        subprocess.run(command, check=True)
    repo, clip = "openai/whisper-tiny", str(tmp_path / "scored" / "clip.wav")
    runs = {
        "rtn": {"method": "rtn"},
        "calibrated": {"calibration": tmp_path / "heard", "check": False},
    }
    folders = [convert_model(repo, tmp_path / "eight", 8, method="rtn").output]
    # That has tried the model in float16, which takes a CPU longer than all the rest.
    monkeypatch.setattr(Float16Policy, "applies_to", lambda *_: False)
    folders += [convert_model(repo, tmp_path / k, **options).output for k, options in runs.items()]
    eight, rtn, calibrated = evaluate_models(repo, folders, data=tmp_path / "scored")
    assert eight.top1 == 1 and eight.kl < 0.005 and calibrated.kl < rtn.kl
    assert mlxq.load(folders[0])[0].get_tokenizer("en").encode("window")
    assert "open the window" in transcript(folders[0], clip).lower()
