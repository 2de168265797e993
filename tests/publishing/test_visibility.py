"""Who can see an upload."""

import json
import shlex

import pytest
import yaml
from huggingface_hub import snapshot_download

from mlxq import HubError, convert_model, upload_model
from tests.support.draft_heads import write_qwen
from tests.support.hub import files_of

QUICK = {"method": "rtn", "check": False}
TERMS = """\
extra_gated_prompt: >-
  Do no harm,
  and say so.
extra_gated_fields:
  Country: country
  I agree: checkbox
extra_gated_eu_disallowed: true
"""


def set_access(hub, repo, access):
    hub.repos.setdefault(repo, {})
    if access == "private":
        hub.private.add(repo)
    elif access != "public":
        hub.gated[repo] = access


def made_from(checkpoint, hub, access):
    """Make it the checkpoint of a source on the Hub, or leave it one of a local folder."""
    if access == "local":
        return
    if access != "gone":
        set_access(hub, "org/source", access)
    manifest = json.loads((checkpoint / "mlxq_manifest.json").read_text())
    manifest |= {"source_repos": ["org/source"], "local_source": False}
    (checkpoint / "mlxq_manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("source", "target", "flag", "result"),
    [
        ("public", None, None, "public"),
        ("public", None, "private", "private"),
        ("public", "private", None, "private"),
        ("public", "public", "private", None),
        ("public", "auto", "public", "auto"),
        ("private", None, None, "private"),
        ("private", None, "public", "public"),
        ("private", "public", None, None),
        ("private", "manual", None, None),
        ("private", "public", "public", "public"),
        ("gone", None, None, "private"),
        ("gone", "public", None, None),
        ("auto", None, None, "private"),
        ("auto", None, "public", "auto"),
        ("auto", "public", None, None),
        ("auto", "public", "public", "auto"),
        ("auto", "manual", None, "manual"),
        ("manual", "auto", None, None),
        ("manual", "private", "public", "manual"),
        ("local", None, None, "private"),
        ("local", None, "public", "public"),
        ("local", "public", None, "public"),
        ("local", "private", None, "private"),
        ("local", "private", "public", "public"),
    ],
)
def test_who_can_see_it(hub, checkpoint, source, target, flag, result):
    made_from(checkpoint, hub, source)
    if target:
        set_access(hub, "me/q", target)
    flags = {flag: True} if flag else {}
    if result is None:
        with pytest.raises(HubError, match="exists and is"):
            upload_model(checkpoint, "me/q", **flags)
        assert not hub.changes()
        return
    while_sending = []
    hub.faults["commit"] = [lambda: while_sending.append(hub.access("me/q"))]
    upload_model(checkpoint, "me/q", **flags)
    assert hub.access("me/q") == result and while_sending[0] in (result, "private")


def test_the_last_line_opens_the_new_repo_of_a_local_source(hub, llama, out, run):
    printed = run("convert", llama, "-o", out, "--method=rtn", "--no-check", "--upload-repo=me/q")
    assert hub.access("me/q") == "private"
    run("upload", *shlex.split(printed.splitlines()[-1].partition("mlxq.upload")[2]))
    assert hub.access("me/q") == "public"


def test_public_does_not_open_what_else_a_repo_holds(hub, checkpoint, refused):
    set_access(hub, "me/q", "private")
    hub.repos["me/q"]["data/tickets.csv"] = b"confidential"
    assert "data/tickets.csv" in refused("upload", checkpoint, "me/q", "--public")
    assert not hub.changes()


@pytest.mark.parametrize("way", ["id", "cache", "base model", "report of 0.1.0", "by a checkpoint"])
def test_a_private_source_is_remembered(hub, llama, tmp_path, out, way):
    hub.publish("org/source", llama)
    source = {"cache": snapshot_download, "base model": lambda _: llama}.get(way, str)("org/source")
    convert_model(source, out, base_model="org/source" if way == "base model" else None, **QUICK)
    if way == "report of 0.1.0":
        (out / "mlxq_manifest.json").unlink()
        (out / "README.md").unlink()
    if way == "by a checkpoint":
        out = convert_model(out, tmp_path / "again", 3, requantize=True, **QUICK).output
    set_access(hub, "me/q", "public")
    upload_model(out, "me/q")
    hub.private.add("org/source")
    with pytest.raises(HubError, match="org/source is private"):
        upload_model(out, "me/q")


@pytest.mark.parametrize("where", ["hub", "folder", "gated later"])
def test_a_gated_sources_terms_stay_on_the_card(hub, llama, out, where):
    card = f"---\nlicense: other\n{TERMS}---\nThe source."
    if where != "gated later":
        (llama / "README.md").write_text(card)
    hub.publish("org/source", llama)
    convert_model(llama if where == "folder" else "org/source", out, **QUICK)
    hub.repos["org/source"]["README.md"], hub.gated["org/source"] = card.encode(), "auto"
    upload_model(out, "me/q", public=True)
    metadata = yaml.safe_load(hub.card("me/q").split("---\n")[1])
    assert yaml.safe_load(TERMS).items() <= metadata.items() and hub.access("me/q") == "auto"


def test_a_draft_head_is_no_more_open_than_its_model(hub, tmp_path, out):
    hub.publish("org/source", write_qwen(tmp_path / "source"))
    convert_model("org/source", out, upload_repo="me/q", private=True, **QUICK)
    assert hub.repos["me/q-mtp"] == files_of(tmp_path / "out-mtp")
    assert hub.private == {"me/q", "me/q-mtp"}
    hub.private.remove("me/q-mtp")
    with pytest.raises(HubError, match="me/q-mtp exists and is public, but its model's repo is"):
        upload_model(out, "me/q")
    del hub.repos["me/q-mtp"]
    upload_model(out, "me/q")
    assert hub.private == {"me/q", "me/q-mtp"}
    upload_model(out, "me/q", public=True)
    assert not hub.private
