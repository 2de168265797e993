"""Uploads that are too costly to repeat: retries, many shards and the account's storage."""

import warnings

import pytest

from mlxq import HubError, Progress, convert_model, upload_model
from mlxq.publishing import sending
from mlxq.storage.output import shards
from tests.support.hub import files_of
from tests.support.interrupting import Interrupting
from tests.support.models import write_model


def weights_of(files):
    return {name: content for name, content in files.items() if name.endswith(".safetensors")}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Two checkpoints of over a hundred shards, which have the same names and the same config."""
    folder = tmp_path_factory.mktemp("sharded")
    source = write_model(folder / "source", num_hidden_layers=14)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 4000)
        return [
            convert_model(source, folder / method, method=method, check=False).output
            for method in ("rtn", "imatrix")
        ]


def assert_never_mixed(hub, *checkpoints):
    checkpoints = [weights_of(files_of(folder)).items() for folder in checkpoints]
    for files in hub.history:
        held = weights_of(files).items()
        assert any(held <= shards for shards in checkpoints)
        assert held in checkpoints or "config.json" not in files


def test_a_refused_card_is_known_before_anything_is_sent(hub, llama, checkpoint, out, refused):
    hub.card_errors = ['"license" must be a known one']
    assert '"license" must be a known one' in refused("upload", checkpoint, "me/q")
    assert "refuses the card" in refused("convert", llama, "-o", out, "--upload-repo=me/q")
    assert not hub.changes() and not out.exists()


def test_a_repo_that_has_the_weights_is_kept_for_the_next_try(hub, checkpoint, refused):
    hub.faults["commit"] = [403]
    assert "(403: fault)" in refused("upload", checkpoint, "me/q")
    assert hub.repos == {"me/q": {}}
    upload_model(checkpoint, "me/q")
    assert hub.repos["me/q"] == files_of(checkpoint) and len(hub.uploaded) == 1


def test_a_refusal_gives_the_servers_reason_and_does_not_blame_the_token(hub, checkpoint, refused):
    hub.faults["batch"] = [403]
    line = refused("upload", checkpoint, "me/q")
    assert "fault" in line and "token" not in line


@pytest.mark.parametrize("create_pr", [False, True])
@pytest.mark.parametrize("faults", [["lands"], [504], [0, 429, "lands"]], ids=str)
def test_a_failed_commit_is_made_exactly_once(hub, checkpoint, faults, create_pr):
    hub.repos["me/q"] = {}
    hub.faults["commit"] = list(faults)
    url = upload_model(checkpoint, "me/q", create_pr=create_pr, progress=(progress := Progress()))
    made = [files for _, files in hub.pulls] if create_pr else hub.history
    assert made == [files_of(checkpoint)] and len(hub.uploaded) == 1
    assert url.endswith("me/q/discussions/1" if create_pr else "me/q")
    assert any("Waiting for me/q" in note for note in progress.notes)


def test_another_commit_is_not_mistaken_for_one_that_landed(hub, checkpoint):
    hub.repos["me/q"] = {}
    hub.faults["commit"] = [504]
    progress = Progress()
    progress.waiting = lambda _: hub.repos["me/q"].update(dict.fromkeys(files_of(checkpoint), b"x"))
    with pytest.raises(HubError, match="has changed"):
        upload_model(checkpoint, "me/q", progress=progress)


def test_hundreds_of_shards_replace_others_without_a_mix(hub, sharded):
    old, new = sharded
    assert len(weights_of(files_of(new))) > 100
    hub.faults["commit"] = [lambda: None, "lands"]
    for folder in sharded:
        upload_model(folder, "me/q")
        assert hub.repos["me/q"] == files_of(folder)
    assert_never_mixed(hub, old, new)
    commits = len(hub.history)
    upload_model(new, "me/q")
    assert len(hub.history) <= commits + 1 and hub.repos["me/q"] == files_of(new)


@pytest.mark.parametrize("finished", [1, 2, 3])
def test_an_upload_that_stopped_between_commits_is_finished_by_the_next(
    hub, sharded, checkpoint, finished
):
    hub.publish("me/q", sharded[0])
    hub.repos["me/q"]["notes.md"] = b"Mine."
    hub.faults["commit"] = [*[lambda: None] * finished, 403]
    with pytest.raises(HubError, match="to retry"):
        upload_model(checkpoint, "me/q")
    upload_model(checkpoint, "me/q")
    assert hub.repos["me/q"] == files_of(checkpoint) | {"notes.md": b"Mine."}
    assert len(hub.uploaded) == 1
    assert_never_mixed(hub, sharded[0], checkpoint)


def test_hundreds_of_shards_go_into_one_pull_request(hub, sharded):
    hub.repos["other/q"] = {}
    assert upload_model(sharded[0], "other/q", create_pr=True).endswith("/discussions/1")
    assert hub.pulls == [("other/q", files_of(sharded[0]))] and not hub.history


def test_too_much_for_a_free_account_is_announced_before_converting(hub, llama, out, monkeypatch):
    monkeypatch.setattr(sending, "_FREE_PRIVATE_BYTES", 300_000)

    def warned(bits, **options):
        progress = Interrupting(0)
        with pytest.raises(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
            convert_model(
                llama, out / str(bits == 4), bits, upload_repo="me/q", progress=progress, **options
            )
        return any("private storage" in warning for warning in progress.warnings)

    assert warned([4, 5]) and not warned(4) and not warned([4, 5], public=True)
    hub.is_pro = True
    assert not warned([4, 5])
