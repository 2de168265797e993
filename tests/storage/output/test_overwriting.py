"""`--overwrite` removes only what a conversion wrote, and replaces a run's folders together."""

import os
import shutil
from itertools import count

import mlx_lm
import pytest

from mlxq import OutputError, convert_model
from mlxq.storage.formats.manifest import Lineage, Manifest
from mlxq.storage.output.staging import publish, staging
from tests.support.draft_heads import write_qwen
from tests.support.hub import files_of
from tests.support.interrupting import AtStage
from tests.support.models import config_of

AGAIN = {"bits": 8, "method": "rtn", "overwrite": True}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize(
    "name", ["adapters.safetensors", "notice-to-self.md", ".env", ".git/HEAD", "a/b/c.json"]
)
def test_a_file_of_the_users_stops_it(llama, checkpoint, has_manifest, name):
    if not has_manifest:
        (checkpoint / "mlxq_manifest.json").unlink()
    (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
    (checkpoint / name).write_text("The only copy.")
    with pytest.raises(OutputError, match=f"holds {name};"):
        convert_model(llama, checkpoint, **AGAIN)
    assert config_of(checkpoint)["quantization"]["bits"] == 4


def test_so_do_an_edited_licence_and_a_model_of_floats(llama, tmp_path, out):
    (llama / "LICENSE").write_text("The source's.")
    convert_model(llama, out, method="rtn")
    (out / "LICENSE").write_text("Mine.")
    with pytest.raises(OutputError, match="holds LICENSE;"):
        convert_model(llama, out, **AGAIN)
    with pytest.raises(OutputError, match="only what a conversion wrote"):
        convert_model(llama, shutil.copytree(llama, tmp_path / "fine-tune"), **AGAIN)


def test_a_stock_checkpoint_and_what_programs_left_in_it_are_replaced(llama, out):
    mlx_lm.convert(str(llama), str(out), quantize=True)
    (out / ".cache/huggingface").mkdir(parents=True)
    for name in (".DS_Store", "._config.json", ".cache/huggingface/x.metadata"):
        (out / name).write_text("")
    convert_model(llama, out, **AGAIN)
    assert config_of(out)["quantization"]["bits"] == 8


def test_a_stale_draft_head_goes_unless_a_person_has_written_in_it(tmp_path, out):
    source, head = write_qwen(tmp_path / "source"), tmp_path / "out-mtp"
    convert_model(source, out, method="rtn")
    card = (head / "README.md").read_text()
    (head / "README.md").write_text(card + "A remark.")
    with pytest.raises(OutputError, match=r"out-mtp holds README\.md"):
        convert_model(source, out, draft=False, **AGAIN)
    (head / "README.md").write_text(card)
    convert_model(source, out, draft=False, **AGAIN)
    assert sorted(tmp_path.iterdir()) == [out, source]


def test_a_model_that_is_only_named_like_a_draft_head_stays(llama, checkpoint):
    other = shutil.copytree(checkpoint, checkpoint.with_name("q-mtp"))
    convert_model(llama, checkpoint, **AGAIN)
    assert other.exists()


def test_no_size_is_replaced_if_one_cannot_be(llama, out):
    options = {"method": "rtn", "check": False}
    folders = [report.output for report in convert_model(llama, out, [3, 4], **options)]
    before = files_of(folders[0])
    progress = AtStage("Quantizing", lambda: (folders[1] / "scores.json").write_text("{}"))
    with pytest.raises(OutputError, match=r"scores\.json"):
        convert_model(llama, out, [3, 4], 32, overwrite=True, progress=progress, **options)
    assert files_of(folders[0]) == before


def replace_all(folder, version):
    """Two sizes are replaced, a third is new, and a stale head is removed."""
    with (
        staging(folder / "a", [], True) as a,
        staging(folder / "head", [], True, removes=True) as head,
        staging(folder / "b", [], True) as b,
        staging(folder / "c", [], True) as c,
    ):
        for stage in (a, b, c):
            stage.begin()
            (stage.checkpoint / "config.json").write_text(f'{{"quantization": {version}}}')
            stage.seal(Manifest(Lineage()))
        publish([a, head, b, c])


def versions_in(folder):
    return {x.name: config_of(x)["quantization"] for x in folder.glob("[!.]*")}


OLD, NEW = {"a": 1, "b": 1, "head": 1}, {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize(("failure", "next_run"), [(OSError, "a"), (KeyboardInterrupt, "c")])
def test_a_failure_at_any_step_leaves_all_old_or_all_new(tmp_path, monkeypatch, failure, next_run):
    outcomes = []
    for moment in count():
        replace_all(folder := tmp_path / str(moment), 1)
        (folder / "c").rename(folder / "head")
        steps, left = count(), tmp_path / f"{moment}-left"

        def failing(call, moment=moment, steps=steps, folder=folder, left=left):
            def wrapper(*arguments, **options):
                if next(steps) != moment:
                    return call(*arguments, **options)
                shutil.copytree(folder, left)  # What a kill would leave, with nothing cleaned up.
                raise failure

            return wrapper

        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                replace_all(folder, 2)
            except (OutputError, KeyboardInterrupt):
                pass
            else:
                break
        assert versions_in(folder) == OLD
        assert len(set(versions_in(left).values())) <= 1, "old and new stand together"
        with staging(left / next_run, [], True):
            outcomes.append(versions_in(left))
    assert OLD in outcomes and NEW in outcomes
    assert all(outcome in (OLD, NEW) for outcome in outcomes)
