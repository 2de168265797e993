"""The real client against a stand-in on loopback. It reads its settings once: subprocesses."""

import json
import shlex

import mlx.core as mx
import pytest
import yaml

from mlxq import MlxqWarning, convert_model
from tests.api.test_draft_heads import write_qwen
from tests.formats.test_fp4_sources import install_nvfp4
from tests.support.commands import error_line, python
from tests.support.gguf_files import Type, write_gguf
from tests.support.hub import COMMIT
from tests.support.models import assert_same_tensors, change_config, change_tensors, store
from tests.tasks.test_encoders import write_gemma

SOURCE_CARD = (
    "---\nlicense: apache-2.0\nlanguage: [en, no]\ntags: [chat, ONNX]\n"
    "pipeline_tag: text-generation\nbase_model: a/older\n---\nHi"
)
# The client waits between its retries.
IMPATIENT = """
import sys, time
time.sleep = lambda _: None
from mlxq.cli.main import main
sys.exit(main())
"""


def mlxq(hub, *arguments, check=True, **env):
    return python("-c", IMPATIENT, *arguments, env=hub.env | env, check=check)


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    return convert_model(tiny("llama"), tmp_path_factory.mktemp("hub") / "q", method="rtn").output


def test_from_the_hub_and_back(hub, llama, out, checkpoint):
    (llama / "README.md").write_text(SOURCE_CARD)
    (llama / "original").mkdir()
    for name in ("consolidated.safetensors", "original/model.safetensors"):
        store(llama, {"x": mx.ones(2)}, name)
    (llama / "pytorch_model.bin").write_text("pickle")
    hub.publish("org/tiny", llama)
    url = "https://huggingface.co/org/tiny/tree/main/"
    mlxq(
        hub, "convert", url, "-o", out, "--method=rtn", "--check", "--upload-repo=me/q", "--private"
    )
    assert [name for name in hub.downloads() if name.endswith(("tensors", ".bin"))] == [
        "model.safetensors"
    ]
    assert_same_tensors(out, checkpoint)
    assert hub.repos["me/q"] == files_of(out) and hub.private == {"me/q"}
    assert front_matter(out) == {
        "license": "apache-2.0",
        "language": ["en", "no"],
        "tags": ["chat", "mlx", "mlxq"],
        "pipeline_tag": "text-generation",
        "library_name": "mlx",
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
    }
    assert json.loads((out / "mlxq_report.json").read_text())["source_commit"] == COMMIT
    card = (out / "README.md").read_text()
    assert "KL divergence" in card and 'MODEL = "me/q"' in card
    assert python("-c", card.split("```python")[1].split("```")[0], env=hub.env).stdout
    mlxq(hub, "convert", "org/tiny", "-o", out, "--method=rtn", "--overwrite", HF_HUB_OFFLINE="1")
    assert_same_tensors(out, checkpoint)


def test_a_folder_has_a_base_model_only_if_one_is_given_and_names_stay_text(llama, tmp_path, out):
    source = llama.rename(tmp_path / "<img src=x>`*a*")
    card = (convert_model(source, tmp_path / 'q"\\', method="rtn").output / "README.md").read_text()
    assert (
        "base_model:" not in card
        and "`` <img src=x>`*a* ``" in card
        and 'MODEL = "q\\"\\\\"' in card
    )
    convert_model(source, out, method="rtn", base_model="org/tiny")
    assert front_matter(out)["base_model"] == "org/tiny"


def test_no_weights_are_downloaded_for_a_dry_run_or_a_refusal(hub, llama, tmp_path, checkpoint):
    hub.publish("org/tiny", llama)
    hub.repos["org/gguf"] = {
        "m.gguf": write_gguf(llama, tmp_path / "m.gguf", Type.Q4_0).read_bytes()
    }
    change_config(llama, model_type="alpaca9")
    hub.publish("org/odd", llama)
    size = (checkpoint / "model.safetensors").stat().st_size
    assert f"({size} bytes)" in mlxq(hub, "convert", "org/tiny", "--dry-run").stdout
    assert "Q4_0 codes" in mlxq(hub, "convert", "org/gguf/m.gguf", "--dry-run").stdout
    assert "alpaca9" in error_line(mlxq(hub, "convert", "org/odd", check=False))
    assert hub.downloads() == {"config.json"}


def test_a_mirror_whose_api_is_ahead_of_its_files(hub, llama, out, checkpoint):
    hub.publish("org/tiny", llama)
    hub.head = "ab" * 20
    hub.faults[hub.head] = [404] * 99
    mlxq(hub, "convert", "org/tiny", "-o", out, "--method=rtn")
    assert_same_tensors(out, checkpoint)
    assert json.loads((out / "mlxq_report.json").read_text())["source_commit"] == COMMIT
    flags = ["--revision", hub.head, "--dry-run"]
    assert "404" in error_line(mlxq(hub, "convert", "org/tiny", *flags, check=False))


def test_a_gguf_file_of_a_repo(hub, llama, tmp_path, out):
    file = write_gguf(llama, tmp_path / "m.gguf", Type.Q4_0)
    hub.repos["org/gguf"] = {"m.gguf": file.read_bytes(), "large.gguf": b"GGUF"}
    mlxq(hub, "convert", "org/gguf/m.gguf", "-o", out)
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
def test_a_failed_download_names_the_cause(hub, llama, out, fault, message):
    hub.publish("org/tiny", llama)
    hub.faults["resolve.*safetensors" if fault in (500, 0) else "org/tiny"] = [fault] * 99
    assert message in error_line(mlxq(hub, "convert", "org/tiny", "-o", out, check=False))
    assert not out.exists()


@pytest.mark.parametrize(
    ("token", "message"), [("", "without a token"), ("hf_wrong", "rejected the token")]
)
def test_the_token_is_checked_before_converting(hub, llama, out, token, message):
    done = mlxq(hub, "convert", llama, "-o", out, "--upload-repo=me/q", check=False, HF_TOKEN=token)
    assert message in error_line(done) and "Calibrating" not in done.stderr and not out.exists()


@pytest.mark.parametrize(
    ("where", "fault", "message"),
    [
        ("create", 401, "401"),
        ("commit", 403, "403"),
        ("preupload", 404, "404"),
        ("batch", 429, "429"),
        ("PUT", 500, "500"),
        ("PUT", 0, "connection"),
    ],
)
def test_a_failed_upload_names_the_cause_and_the_retry(hub, checkpoint, where, fault, message):
    hub.faults[where] = [fault] * 99
    line = error_line(mlxq(hub, "upload", checkpoint, "me/q", check=False))
    assert message in line and line.endswith(f"python -m mlxq.upload {checkpoint} me/q")
    assert not hub.repos.get("me/q")


def test_the_output_stays_and_the_printed_command_retries(hub, llama, tmp_path):
    hub.faults["commit"], out = [500] * 99, tmp_path / "it's; here"
    done = mlxq(hub, "convert", llama, "-o", out, "--method=rtn", "--upload-repo=me/q", check=False)
    hub.faults = {"PUT": [500, 0]}
    python(*shlex.split(error_line(done).partition("run: ")[2])[1:], env=hub.env)
    assert hub.repos["me/q"] == files_of(out)


def test_a_second_upload_removes_stale_shards_only(hub, checkpoint):
    hub.repos["me/q"] = {"model-00001-of-00002.safetensors": b"old", "notes.md": b"mine"}
    assert "is public" in error_line(
        mlxq(hub, "upload", checkpoint, "me/q", "--private", check=False)
    )
    mlxq(hub, "upload", checkpoint, "me/q")
    assert hub.repos["me/q"] == files_of(checkpoint) | {"notes.md": b"mine"}


def test_an_upload_spares_weights_that_are_not_the_checkpoint_it_replaces(hub, checkpoint):
    others = ["8bit/model.safetensors", "8bit/mlxq_report.json", "adapters.safetensors"]
    others = dict.fromkeys([*others, "model_ema.safetensors", "mlxq_notes.md"], b"mine")
    index = json.dumps({"weight_map": {"a": "weights.[0].safetensors"}}).encode()
    earlier = {"weights.[0].safetensors": b"old", "mlxq_recipe.toml": b"old"}
    hub.repos["me/q"] = others | earlier | {"model.safetensors.index.json": index}
    assert "model_ema.safetensors" in mlxq(hub, "upload", checkpoint, "me/q").stderr
    assert hub.repos["me/q"] == files_of(checkpoint) | others


@pytest.mark.parametrize("where", ["whoami", "revision", "tree"])
def test_a_hub_that_never_answers_is_given_up_on(hub, llama, out, where):
    hub.publish("org/tiny", llama)
    hub.faults[where] = ["silence"] * 99
    flags = ["-o", out, "--upload-repo=me/q"]
    done = mlxq(hub, "convert", "org/tiny", *flags, check=False, HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert "timed out" in error_line(done)


def test_aliases_cannot_multiply_the_source_card(llama, out):
    words = ", ".join(["*word"] * 2000)
    (llama / "README.md").write_text(f"---\nx: &word {'x' * 10_000}\nlanguage: [{words}]\n---\n")
    with pytest.warns(MlxqWarning, match="README.md.*over the limit"):
        convert_model(llama, out, method="rtn")
    assert (out / "README.md").stat().st_size < 5000


def test_the_card_calls_the_check_a_smoke_check(llama, out):
    convert_model(llama, out)
    [line] = [line for line in (out / "README.md").read_text().splitlines() if "KL" in line]
    assert line.startswith("- Smoke check") and "cannot be compared" in line


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.layers.0.mlp.up_proj.weight": mx.ones((7, 128))}, "has shape (7, 128)"),
        ({"score.weight": mx.ones((1, 128))}, "a head of its own (score.weight)"),
        (None, "NVFP4 has a scale for the whole matrix"),
    ],
    ids=["shape", "head", "nvfp4"],
)
def test_what_the_headers_rule_out_is_refused_before_the_download(hub, llama, out, tensors, cause):
    change_tensors(llama, tensors) if tensors else install_nvfp4(llama, "modelopt", 0.003)
    hub.publish("org/tiny", llama)
    assert cause in error_line(mlxq(hub, "convert", "org/tiny", "-o", out, check=False))
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize("write", [write_qwen, write_gemma])
def test_draft_heads_and_dense_modules_come_from_the_hub_too(hub, tmp_path, out, write):
    hub.publish("org/tiny", source := write(tmp_path / "source"))
    mlxq(hub, "convert", "org/tiny", "-o", out, "--method=rtn")
    assert_same_tensors(out, convert_model(source, tmp_path / "local", method="rtn").output)


def test_a_draft_head_goes_to_a_repo_of_its_own_that_is_as_private(hub, tmp_path, out):
    source = write_qwen(tmp_path / "source")
    flags = ["--method=rtn", "--no-check", "--upload-repo=me/q", "--private"]
    mlxq(hub, "convert", source, "-o", out, *flags)
    assert hub.repos["me/q-mtp"] == files_of(tmp_path / "out-mtp")
    assert hub.private == {"me/q", "me/q-mtp"}
    del hub.repos["me/q-mtp"]
    hub.private.remove("me/q-mtp")
    mlxq(hub, "upload", out, "me/q")
    assert hub.repos["me/q-mtp"] == files_of(tmp_path / "out-mtp") and "me/q-mtp" in hub.private
