"""Nothing is published on unknown terms or unchecked, and no edit of the user's is discarded."""

import json
import re

import pytest

from mlxq import HubError, MlxqWarning, OutputError, SourceError, convert_model, upload_model
from mlxq.publishing.card.evaluation import evaluation_paragraphs
from mlxq.quality.report import Report
from mlxq.tasks.generation import Generation
from tests.support.models import CHAT_TEMPLATE, with_own_code

TERMS = "license: llama3\nextra_gated_prompt: You agree.\n"
UNREADABLE = {
    "not UTF-8": f"---\n{TERMS}---\nModèle".encode("cp1252"),
    "not YAML": f"---\n{TERMS}tags: [a\n---\n".encode(),
    "not closed": f"---\n{TERMS}\n# A model\n".encode(),
    "below a title": f"# A model\n---\n{TERMS}---\n".encode(),
    "an alias": b"---\nlicense: mit\ntext: &terms You agree.\nextra_gated_prompt: *terms\n---\n",
}
EDITED = CHAT_TEMPLATE + "{# edited #}"


@pytest.mark.filterwarnings("ignore::mlxq.MlxqWarning")
@pytest.mark.parametrize("card", UNREADABLE)
def test_an_unreadable_card_stops_uploads_until_the_terms_are_stated(hub, llama, out, card):
    (llama / "README.md").write_bytes(UNREADABLE[card])
    with pytest.raises(HubError, match=r"README\.md of its source could not be read"):
        convert_model(llama, out, method="rtn", upload_repo="me/q", public=True)
    convert_model(llama, out, method="rtn")
    with pytest.raises(HubError, match="could not be read"):
        upload_model(out, "me/q", public=True, force=True)
    assert not hub.repos
    text = (out / "README.md").read_text()
    (out / "README.md").write_text(text.replace("---\n", f"---\n{TERMS}", 1))
    upload_model(out, "me/q", public=True)
    assert hub.access("me/q") == "auto" and "license: llama3" in hub.card("me/q")


def test_unknown_terms_pass_on_to_what_is_made_of_the_checkpoint(hub, llama, tmp_path, out):
    (llama / "README.md").write_bytes(UNREADABLE["not YAML"])
    with pytest.warns(MlxqWarning, match="cannot be uploaded"):
        floats = convert_model(llama, tmp_path / "floats", bits=16).output
    with pytest.raises(HubError, match="could not be read"):
        convert_model(floats, out, method="rtn", upload_repo="me/q")


@pytest.mark.filterwarnings("ignore::mlxq.MlxqWarning")
def test_a_model_whose_check_could_not_run_needs_force(hub, llama, out):
    with_own_code(llama, "def __call__(self, *_, **__): raise ValueError('broken')")
    with pytest.raises(HubError, match=r"could not run.*--force"):
        convert_model(llama, out, method="rtn", trust_remote_code=True, upload_repo="me/q")
    with pytest.raises(HubError, match="could not run"):
        upload_model(out, "me/q")
    assert not hub.repos
    upload_model(out, "me/q", force=True)
    assert "Not compared with the source" in hub.card("me/q")


def test_a_model_whose_evaluation_fails_is_not_uploaded(hub, llama, out, monkeypatch):
    monkeypatch.setattr(Generation, "evaluate", lambda *_: 1 / 0)
    with pytest.raises(SourceError, match="written, and not uploaded"):
        convert_model(llama, out, bits=8, method="rtn", upload_repo="me/q")
    assert out.exists() and not hub.repos


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "config.json"])
def test_overwriting_does_not_discard_an_edit(llama, checkpoint, name):
    (checkpoint / name).write_text(edited := (checkpoint / name).read_text() + " ")
    with pytest.raises(OutputError, match=f"{name} in .* was edited"):
        convert_model(llama, checkpoint, bits=8, method="rtn", overwrite=True)
    assert (checkpoint / name).read_text() == edited


@pytest.mark.parametrize("version", [1, 2])
def test_an_edit_that_the_source_has_too_is_not_discarded(llama, checkpoint, version):
    if version == 1:
        manifest = json.loads((file := checkpoint / "mlxq_manifest.json").read_text())
        del manifest["settings"], manifest["uploaded_edits"], manifest["unread_terms"]
        file.write_text(json.dumps(manifest | {"version": 1}))
    (checkpoint / "chat_template.jinja").write_text(EDITED)
    with pytest.raises(OutputError, match="was edited"):
        convert_model(llama, checkpoint, method="rtn", overwrite=True)
    (llama / "chat_template.jinja").write_text(EDITED)
    convert_model(llama, checkpoint, method="rtn", overwrite=True)
    assert (checkpoint / "chat_template.jinja").read_text() == EDITED


def test_an_upload_does_not_discard_a_template_that_was_edited_on_the_hub(hub, checkpoint):
    upload_model(checkpoint, "me/q")
    hub.repos["me/q"]["chat_template.jinja"] = EDITED.encode()
    with pytest.raises(HubError, match=r"chat_template\.jinja in me/q was edited"):
        upload_model(checkpoint, "me/q")
    (checkpoint / "chat_template.jinja").write_text(EDITED)
    upload_model(checkpoint, "me/q")


def test_only_the_folder_that_uploaded_an_edit_may_replace_it(hub, llama, checkpoint, out):
    for text in (EDITED, EDITED + " "):
        (checkpoint / "chat_template.jinja").write_text(text)
        upload_model(checkpoint, "me/q")
        assert hub.repos["me/q"]["chat_template.jinja"].decode() == text
    with pytest.raises(HubError, match="was edited"):
        convert_model(llama, out, method="rtn", check=False, upload_repo="me/q")
    assert not out.exists()


def test_a_templates_error_stays_text_on_the_card(converted):
    report = Report.load(converted)
    reason = "it rejects a chat (<img src=x> [guide](a.md) `b`)"
    report.evaluation = {"kl": 0.1, "windows": 1, "length": 8}
    report.evaluation["probes"] = {"stop": {"not_applicable": reason}}
    text = "\n".join(evaluation_paragraphs(report))
    assert reason in text and "img" not in re.sub(r"(`+) .+? \1", "", text)


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
def test_only_plain_rounding_promises_the_same_tensors_outright(llama, out, method):
    convert_model(llama, out, method=method, check=False)
    card = (out / "README.md").read_text()
    assert ("gives the same tensors" in card) == (method == "rtn") == ("free memory" not in card)
