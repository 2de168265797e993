"""Sources on the Hub: the real client against a stand-in on loopback."""

import json

import mlx.core as mx
import pytest
import yaml
from huggingface_hub import constants

from mlxq import convert_model
from tests.support.commands import python
from tests.support.draft_heads import write_qwen
from tests.support.encoders import write_gemma
from tests.support.gguf_files import Type, write_gguf
from tests.support.hub import files_of
from tests.support.models import assert_same_tensors, change_config, change_tensors, store
from tests.support.quantized_sources import install_nvfp4

SOURCE_CARD = (
    "---\nlicense: apache-2.0\nlanguage: [en, no]\ntags: [chat, ONNX]\n"
    "pipeline_tag: text-generation\nbase_model: a/older\n---\nHi"
)


def test_from_the_hub_and_back(hub, llama, out, converted, run, monkeypatch):
    (llama / "README.md").write_text(SOURCE_CARD)
    (llama / "original").mkdir()
    for name in ("consolidated.safetensors", "original/model.safetensors"):
        store(llama, {"x": mx.ones(2)}, name)
    (llama / "pytorch_model.bin").write_text("pickle")
    hub.publish("org/tiny", llama)
    url = "https://huggingface.co/org/tiny/tree/main/"
    flags = ["--method=rtn", "--upload-repo=me/q", "--private"]
    python("-m", "mlxq.convert", url, "-o", out, *flags)
    assert [x for x in hub.downloads() if x.endswith(("tensors", ".bin"))] == ["model.safetensors"]
    assert_same_tensors(out, converted)
    assert hub.repos["me/q"] == files_of(out) and hub.private == {"me/q"}
    card = hub.card("me/q")
    assert yaml.safe_load(card.split("---\n")[1]) == {
        "license": "apache-2.0",
        "language": ["en", "no"],
        "tags": ["chat", "mlx", "mlxq"],
        "pipeline_tag": "text-generation",
        "library_name": "mlx",
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
    }
    report = json.loads((out / "mlxq_report.json").read_text())
    assert report["source_commit"] == hub.commit("org/tiny")
    assert "KL divergence" in card and 'MODEL = "me/q"' in card
    assert python("-c", card.split("```python")[1].split("```")[0]).stdout
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run("convert", "org/tiny", "-o", out, "--method=rtn", "--overwrite")
    assert_same_tensors(out, converted)


def test_no_weights_are_downloaded_for_a_dry_run_or_a_refusal(
    hub, llama, tmp_path, converted, run, refused
):
    hub.publish("org/tiny", llama)
    gguf = write_gguf(llama, tmp_path / "m.gguf", Type.Q4_0)
    hub.repos["org/gguf"] = {"m.gguf": gguf.read_bytes()}
    change_config(llama, model_type="alpaca9")
    hub.publish("org/odd", llama)
    size = (converted / "model.safetensors").stat().st_size
    assert f"({size} bytes)" in run("convert", "org/tiny", "--dry-run")
    assert "Q4_0 codes" in run("convert", "org/gguf/m.gguf", "--dry-run")
    assert "alpaca9" in refused("convert", "org/odd")
    # The costs of a dry run depend on the calibration text, and so on the tokenizer.
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert hub.downloads() == {"config.json", *tokenizer}


def test_a_mirror_whose_api_is_ahead_of_its_files(hub, llama, out, converted, refused):
    hub.publish("org/tiny", llama)
    hub.head = "ab" * 20
    hub.faults[hub.head] = [404] * 99
    assert convert_model("org/tiny", out, method="rtn").source_commit == hub.commit("org/tiny")
    assert_same_tensors(out, converted)
    assert "404" in refused("convert", "org/tiny", "--revision", hub.head, "--dry-run")


def test_a_gguf_file_of_a_repo(hub, llama, tmp_path, out):
    file = write_gguf(llama, tmp_path / "m.gguf", Type.Q4_0)
    hub.repos["org/gguf"] = {"m.gguf": file.read_bytes(), "large.gguf": b"GGUF"}
    convert_model("org/gguf/m.gguf", out)
    assert hub.downloads() == {"m.gguf"}
    assert_same_tensors(out, convert_model(file, tmp_path / "local").output)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("403 GatedRepo", "gated"),
        ("404 RepoNotFound", "not found"),
        (429, "429"),
        (500, "500"),
        (0, "connection"),
    ],
)
def test_a_failed_download_names_the_cause(hub, llama, out, refused, fault, message):
    hub.publish("org/tiny", llama)
    hub.faults["resolve.*safetensors" if fault in (500, 0) else "org/tiny"] = [fault] * 99
    assert message in refused("convert", "org/tiny", "-o", out)
    assert not out.exists()


@pytest.mark.parametrize("where", ["whoami", "revision", "tree"])
def test_a_hub_that_never_answers_is_given_up_on(hub, llama, out, refused, monkeypatch, where):
    hub.publish("org/tiny", llama)
    hub.faults[where] = ["silence"] * 99
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    assert "timed out" in refused("convert", "org/tiny", "-o", out, "--upload-repo=me/q")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.layers.0.mlp.up_proj.weight": mx.ones((7, 128))}, "has shape (7, 128)"),
        ({"score.weight": mx.ones((1, 128))}, "a head of its own (score.weight)"),
        (None, "NVFP4 has a scale for the whole matrix"),
    ],
    ids=["shape", "head", "nvfp4"],
)
def test_what_the_headers_rule_out_is_refused_before_the_download(
    hub, llama, out, refused, tensors, cause
):
    change_tensors(llama, tensors) if tensors else install_nvfp4(llama, "modelopt", 0.003)
    hub.publish("org/tiny", llama)
    assert cause in refused("convert", "org/tiny", "-o", out)
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize("write", [write_qwen, write_gemma])
def test_draft_heads_and_dense_modules_come_from_the_hub_and_go_back(hub, tmp_path, out, write):
    hub.publish("org/tiny", source := write(tmp_path / "source"))
    convert_model("org/tiny", out, method="rtn", check=False, upload_repo="me/q")
    assert_same_tensors(out, convert_model(source, tmp_path / "local", method="rtn").output)
    hub.publish("as/written", out)
    assert hub.repos["me/q"] == hub.repos["as/written"]
