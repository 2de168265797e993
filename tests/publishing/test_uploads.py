"""What an upload sends, replaces and deletes, and what a failed one leaves."""

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq import HubError, MlxqWarning, Report, convert_model, upload_model
from tests.support.hub import files_of
from tests.support.models import change_tensors, tensors_of

QUICK = ["--method=rtn", "--no-check"]
QUANTIZED = b'{"model_type": "llama", "quantization": {"bits": 4, "group_size": 64}}'
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
# What people keep beside a checkpoint, with names close to those of a checkpoint's own files.
BYSTANDERS = [
    *("calibration.jsonl", "notes.md", "train.py", "logs/run.log", "notice-to-self.txt", ".env"),
    *("adapters.safetensors", "classifier.model", "tokenizer_backup.json", "mlxq_notes.md"),
    *("8bit/model.safetensors", "8bit/config.json", "8bit/mlxq_report.json", "a[1]*.txt"),
]


def index_of(shards):
    return json.dumps({"weight_map": {shard: shard for shard in shards}}).encode()


def earlier_checkpoint(kind, shards, extras):
    """The files of one that another program, mlxq 0.1.0 or this mlxq uploaded."""
    files = dict.fromkeys([*shards, *extras], b"{}")
    files |= {"config.json": QUANTIZED, "model.safetensors.index.json": index_of(shards)}
    if kind != "stock":
        files |= {"mlxq_report.json": b"{}", "mlxq_recipe.toml": b""}
    if kind == "listed":
        manifest = {"version": 1, "source_repos": [], "local_source": True, "draft_head": False}
        manifest |= {"files": [*files], "licences": {}}
        files["mlxq_manifest.json"] = json.dumps(manifest).encode()
    return files


@given(
    st.sets(st.sampled_from(BYSTANDERS)),
    st.booleans(),
    st.none() | st.sets(st.sampled_from(BYSTANDERS)),
    st.none()
    | st.builds(
        earlier_checkpoint,
        st.sampled_from(["stock", "unlisted", "listed"]),
        st.sampled_from([SHARDS, ["model.safetensors"], ["weights.[0].safetensors"]]),
        st.sets(st.sampled_from(["chat_template.json", "vocab.json", "tokenizer.json"])),
    ),
)
def test_it_sends_only_the_checkpoint_and_deletes_only_the_one_it_replaces(
    hub, converted, tmp_path, here, has_manifest, there, earlier
):
    folder = shutil.copytree(converted, Path(tempfile.mkdtemp(dir=tmp_path), "q"))
    if not has_manifest:
        (folder / "mlxq_manifest.json").unlink()
    own = set(files_of(folder))
    for name in here:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("local")
    hub.reset()
    others = dict.fromkeys(there or (), b"theirs")
    if there is not None or earlier:
        hub.repos["me/q"] = others | (earlier or {})
    before = set(hub.repos.get("me/q", ()))

    plan = upload_model(folder, "me/q", dry_run=True)
    assert not hub.changes()
    upload_model(folder, "me/q")
    assert hub.repos["me/q"] == others | {name: (folder / name).read_bytes() for name in own}
    assert (set(plan.added), set(plan.replaced)) == (own - before, own & before)
    assert set(plan.deleted) == set(earlier or ()) - own


def test_a_dry_run_prints_the_plan_and_changes_nothing(hub, llama, checkpoint, out, run):
    hub.repos["me/q"] = earlier_checkpoint("stock", SHARDS, [])
    local = files_of(checkpoint)
    printed = run("upload", checkpoint, "me/q", "--dry-run")
    assert f"me/q, at commit {hub.commit('me/q')}" in printed
    assert "Access:    public, since it exists" in printed
    assert f"Delete:    {', '.join(SHARDS)}\n" in printed
    planned = run("convert", llama, "-o", out, "--dry-run", "--upload-repo=me/q")
    assert printed.partition("Dry run")[0] in planned
    assert not hub.changes() and files_of(checkpoint) == local and not out.exists()


@pytest.mark.parametrize("target", ["org/tiny", "ORG/Tiny", "org/old-name"])
def test_the_sources_own_repo_is_never_replaced(hub, checkpoint, out, refused, target):
    """Not even if it is quantized itself."""
    hub.publish("org/tiny", checkpoint)
    hub.renamed["org/old-name"] = "org/tiny"
    flags = ["--requantize", "--bits=3", "--force", "--public", "--upload-repo", target]
    assert "is a source" in refused("convert", "org/tiny", "-o", out, *flags)
    assert not hub.changes() and "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": b"{}", "model.safetensors": b"floats"},
        {"config.json": b"{}", "pytorch_model.bin": b"floats"},
        {
            "config.json": b"{}",
            SHARDS[0]: b"floats",
            "mlxq_report.json": b'{"layers_quantized": 9}',
        },
        {SHARDS[0]: b"unknown"},
    ],
    ids=["safetensors", "pickle", "pushed over a checkpoint", "no config"],
)
def test_other_weights_are_never_replaced(hub, checkpoint, refused, files):
    hub.repos["me/q"] = files
    assert "neither quantized" in refused("upload", checkpoint, "me/q", "--force")
    assert not hub.changes()


def test_floats_that_mlxq_wrote_are_replaced(hub, llama, checkpoint, out):
    convert_model(llama, out, 16, check=False, upload_repo="me/q")
    upload_model(checkpoint, "me/q")
    assert hub.repos["me/q"] == files_of(checkpoint)


@pytest.mark.parametrize("name", ["chat_template.json", "model_ema.safetensors"])
def test_a_file_added_on_the_hub_is_neither_deleted_nor_mixed_in(hub, checkpoint, refused, name):
    hub.repos["me/q"] = before = files_of(checkpoint) | {name: b"added there"}
    assert name in refused("upload", checkpoint, "me/q")
    assert hub.repos["me/q"] == before


def test_a_template_added_to_the_folder_goes_up_and_goes_with_its_checkpoint(hub, checkpoint):
    (checkpoint / "chat_template.json").write_text("{}")
    upload_model(checkpoint, "me/q")
    assert "chat_template.json" in hub.repos["me/q"]
    (checkpoint / "chat_template.json").unlink()
    upload_model(checkpoint, "me/q")
    assert hub.repos["me/q"] == files_of(checkpoint)


def test_a_licence_that_was_edited_on_the_hub_stays(hub, llama, out):
    (llama / "LICENSE").write_text("The source's.")
    convert_model(llama, out, method="rtn", check=False, upload_repo="me/q")
    hub.repos["me/q"]["LICENSE"] += b" And my addendum."
    with pytest.warns(MlxqWarning, match="keeps its own LICENSE"):
        upload_model(out, "me/q")
    assert hub.repos["me/q"]["LICENSE"].endswith(b"addendum.")


@pytest.mark.filterwarnings("ignore::mlxq.MlxqWarning")
@pytest.mark.parametrize("checked", ["by the conversion", "by the upload"])
def test_a_damaged_model_needs_force(hub, llama, out, run, refused, checked):
    norm = tensors_of(llama)["model.norm.weight"]
    change_tensors(llama, {"model.norm.weight": 60 * norm})
    if checked == "by the upload":
        convert_model(llama, out, 2, method="rtn")
        command = ["upload", out, "me/q", "--source", llama]
    else:
        command = ["convert", llama, "-o", out, "--bits=2", "--method=rtn", "--upload-repo=me/q"]
    assert "--force" in refused(*command)
    assert Report.load(out).is_damaged and not hub.repos
    run("upload", out, "me/q", "--force")
    assert "badly damaged" in hub.card("me/q")


def test_a_pull_request_leaves_the_repo_as_it_is(hub, checkpoint, refused):
    hub.repos["other/q"] = before = earlier_checkpoint("stock", SHARDS, [])
    assert "--create-pr" in refused("upload", checkpoint, "other/q")
    assert upload_model(checkpoint, "other/q", create_pr=True).endswith("/other/q/discussions/1")
    assert hub.pulls == [("other/q", files_of(checkpoint))] and hub.repos["other/q"] == before
    assert "does not exist" in refused("upload", checkpoint, "me/new", "--create-pr")


def test_a_repo_that_changes_during_the_upload_is_left_as_it_is(hub, checkpoint):
    hub.repos["me/q"] = {}
    hub.faults["preupload"] = [lambda: hub.repos["me/q"].update({"README.md": b"Just written."})]
    with pytest.raises(HubError, match="changed since the upload was planned"):
        upload_model(checkpoint, "me/q")
    assert hub.repos["me/q"] == {"README.md": b"Just written."}


FINE_GRAINED = {"scoped": [{"entity": {"name": "me"}, "permissions": ["repo.write"]}]}


@pytest.mark.parametrize(
    ("token", "rights", "repo", "message"),
    [
        ("", {}, "me/q", "without a token"),
        ("hf_wrong", {}, "me/q", "rejected the token"),
        (None, {"role": "read"}, "me/q", "read-only"),
        (None, {"role": "write"}, "other/q", "may not create"),
        (None, {"role": "fineGrained", "fineGrained": FINE_GRAINED}, "org/q", "may not create"),
    ],
)
def test_the_token_is_checked_before_converting_and_creates_nothing(
    hub, llama, out, run, refused, monkeypatch, token, rights, repo, message
):
    hub.token = rights
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    assert message in refused("convert", llama, "-o", out, "--upload-repo", repo)
    assert "Calibrating" not in run.printed.err and not out.exists() and not hub.changes()


def test_a_bare_name_is_a_repo_of_the_users(hub, checkpoint):
    hub.token = {"role": "fineGrained", "fineGrained": FINE_GRAINED}
    assert upload_model(checkpoint, "q") == f"{hub.url}/me/q"


@pytest.mark.parametrize(
    ("where", "fault", "message"),
    [
        ("create", 401, "401"),
        ("preupload", 404, "404"),
        ("batch", 429, "429"),
        ("PUT", 500, "500"),
        ("PUT", 0, "connection"),
    ],
)
def test_a_failure_names_its_cause_and_the_retry_and_leaves_no_repo(
    hub, checkpoint, refused, where, fault, message
):
    hub.faults[where] = [fault] * 999  # More than all the tries together.
    line = refused("upload", checkpoint, "me/q", "--public")
    assert message in line and line.endswith(f"python -m mlxq.upload {checkpoint} me/q --public")
    assert not hub.repos


def test_a_failure_leaves_an_empty_repo_that_was_there_before(hub, checkpoint, refused):
    hub.repos["me/q"], hub.faults["commit"] = {}, [403]
    refused("upload", checkpoint, "me/q")
    assert hub.repos == {"me/q": {}}


def test_the_output_stays_and_the_printed_command_retries(hub, llama, tmp_path, run, refused):
    hub.faults["commit"], out = [500] * 99, tmp_path / "it's; here"
    line = refused("convert", llama, "-o", out, *QUICK, "--upload-repo=me/q")
    hub.faults = {"PUT": [500, 0]}
    run("upload", *shlex.split(line.partition("run: python -m mlxq.upload")[2]))
    assert hub.repos["me/q"] == files_of(out)


def test_no_size_is_sent_if_one_would_be_refused(hub, llama, out, refused):
    hub.repos["me/q-8bit"] = {"model.safetensors": b"floats"}
    assert "me/q-8bit" in refused("convert", llama, "-o", out, "--bits=4,8", "--upload-repo=me/q")
    assert not hub.changes() and not out.exists()


def test_after_a_failure_the_command_covers_every_size_that_is_left(hub, llama, out, refused):
    hub.faults["POST /api/models/me/q-4bit/commit"] = [403]
    line = refused("convert", llama, "-o", out, "--bits=3,4,8", *QUICK, "--upload-repo=me/q")
    assert re.findall(r"mlxq.upload \S+ (\S+)", line) == ["me/q-4bit", "me/q-8bit"]
    # The second repo stays, since its weights have been sent.
    assert list(hub.repos) == ["me/q-3bit", "me/q-4bit"] and not hub.repos["me/q-4bit"]
    assert re.findall(rf"\({hub.url}/(.*?)\)", hub.card("me/q-3bit")) == ["me/q-3bit"]
