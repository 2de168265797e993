"""Which files are copied with a model, and which are added for apps."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from mlxq import SourceError, convert_model, upload_model
from mlxq.storage.formats.companions import is_licence, is_loader_file
from tests.support.gguf_files import write_gguf
from tests.support.models import write_model

PRIVATE = [
    *("train_license_plates.jsonl", "license_plates.txt", "notice_to_staff.md", "LICENSE.key"),
    *("tokenizer_training_data.json", "customers.model", "chat_template.jinja.bak"),
    *("old_processor_config.json", "my_vocab_notes.txt", "3_Secret/config.json"),
]
LICENCES = [
    "LICENSE",
    "licence.txt",
    "MODEL_LICENSE.md",
    "LICENSE-MODEL",
    "Notice",
    "USE_POLICY.md",
]


def test_only_files_of_known_names_are_copied_and_uploaded(hub, llama, out):
    for name in [*PRIVATE, *LICENCES, "Our Terms.txt"]:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_text("{}")
    (llama / "README.md").write_text("---\nlicense: other\nlicense_link: Our Terms.txt\n---\n")
    report = convert_model(llama, out, method="rtn", check=False, upload_repo="me/q")
    assert any(note.startswith("Not copying LICENSE.key") for note in report.notes)
    assert not [name for name in PRIVATE if (out / name).exists() or name in hub.repos["me/q"]]
    assert {*LICENCES, "Our Terms.txt"} <= hub.repos["me/q"].keys()


def test_a_file_that_an_earlier_release_copied_by_mistake_is_not_sent(hub, checkpoint):
    manifest = json.loads((file := checkpoint / "mlxq_manifest.json").read_text())
    earlier = {key: manifest[key] for key in ("source_repos", "local_source", "draft_head")}
    listed = {"files": [*manifest["files"], PRIVATE[0]], "licences": {PRIVATE[0]: "0" * 64}}
    file.write_text(json.dumps({"version": 1} | earlier | listed))
    (checkpoint / PRIVATE[0]).write_text("{}")
    upload_model(checkpoint, "me/q")
    assert PRIVATE[0] not in hub.repos["me/q"] and "model.safetensors" in hub.repos["me/q"]
    assert PRIVATE[0].encode() not in hub.repos["me/q"]["mlxq_manifest.json"]


@given(
    st.sampled_from([*LICENCES, "tokenizer.json", "tokenizer.model", "chat_template.jinja"]),
    st.text("0123456789xyz", min_size=1),
    st.sampled_from(["{0}_{1}", "{1}_{0}", "{0}.{1}", "{1}/{0}"]),
)
def test_a_name_that_only_contains_a_known_one_is_unknown(known, more, form):
    name = form.format(known, more)
    assert not (is_licence(name) or is_loader_file(name))


def test_the_vocabulary_that_a_repos_own_tokenizer_declares_is_copied(llama, out):
    settings = json.loads((file := llama / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    (llama / "own.py").write_text('VOCAB_FILES_NAMES = {"vocab_file": "pieces.bin"}\n')
    (llama / "pieces.bin").write_text("a")
    convert_model(llama, out, method="rtn")
    assert (out / "pieces.bin").exists()


def test_older_tokenizer_files_get_a_tokenizer_json(tmp_path, out):
    source = write_model(tmp_path / "source", "gpt2")
    original = Tokenizer.from_file(str(source / "tokenizer.json"))
    original.model.save(str(source))
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    convert_model(source, out, method="rtn")
    written = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert written.encode("in the thin").ids == original.encode("in the thin").ids


def test_every_folder_that_modules_json_names_is_there(hub, llama, out):
    modules = [{"path": "", "type": "a.Transformer"}, {"path": "1_Score", "type": "a.LogitScore"}]
    modules.append({"path": "2_Normalize", "type": "a.Normalize"})
    (llama / "modules.json").write_text(json.dumps(modules))
    (llama / "1_Score").mkdir()
    for name in ("config.json", "examples.json"):
        (llama / "1_Score" / name).write_text('{"true_token_id": 9}')
    convert_model(llama, out, method="rtn", check=False, upload_repo="me/q")
    nested = {name for name in hub.repos["me/q"] if "/" in name}
    assert nested == {"1_Score/config.json", "2_Normalize/config.json"}


def test_an_unknown_pre_tokenizer_needs_the_original_tokenizer(llama, tmp_path, out):
    (folder := tmp_path / "gguf").mkdir()
    write_gguf(llama, file := folder / "model.gguf", splitting="not-yet-invented")
    with pytest.raises(SourceError, match=r"not-yet-invented.*tokenizer\.json beside"):
        convert_model(file, out, method="rtn")
    original = json.loads((llama / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"other": 0}}}))
    with pytest.raises(SourceError, match="another vocabulary"):
        convert_model(file, out, method="rtn")
    (folder / "tokenizer.json").write_text(json.dumps(original))
    convert_model(file, out, method="rtn")
    assert json.loads((out / "tokenizer.json").read_text()) == original
