"""Publishing a checkpoint on the Hub."""

import fnmatch
import glob
import re
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars

from mlxq.arch.drafter import DRAFT_SUFFIX
from mlxq.formats.folder import Folder
from mlxq.formats.shards import INDEX
from mlxq.formats.source import REPORT, Source
from mlxq.formats.text import read_json_object, read_text
from mlxq.hub.card import CARD, with_model_name
from mlxq.hub.card_quality import PLOT, for_the_hub, sizes_plot
from mlxq.hub.download import hub_address
from mlxq.hub.failures import hub_request, status_of
from mlxq.quality.report import Report
from mlxq.runtime import HubError, OptionError, Progress, SourceError, some_of

_OWN_FILE = re.compile(
    r"(mlxq_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|"
    r"mlxq_(report\.json|recipe\.toml|layers\.json|ranges\.npz|sizes\.png)"
)


def repo_name(text: str) -> str:
    address = hub_address(text)
    if not address or address["revision"] or address["file"]:
        raise OptionError(f"{text!r} is not a Hub id such as org/name")
    return address["repo"]


def _require_token(repo_id: str, afterwards: str = "") -> None:
    if not get_token():
        raise HubError(
            f"cannot upload to {repo_id} without a token; log in with `hf auth login` or set "
            f"HF_TOKEN{afterwards}"
        )


def _is_public(api: HfApi, repo_id: str) -> bool:
    try:
        return api.model_info(repo_id).private is False
    except HfHubHTTPError as error:
        if status_of(error) != 404:
            raise
        return False


def _refuse_if_public(api: HfApi, repo_id: str) -> None:
    """Creating a repo that exists changes nothing, so `private` alone would not protect it."""
    if _is_public(api, repo_id):
        raise HubError(f"{repo_id} exists and is public; make it private, or drop --private")


def check_access(repo_id: str, private: bool) -> None:
    """Fail now, and not after a long conversion."""
    _require_token(repo_id)
    api = HfApi()
    with hub_request("upload to", repo_id):
        try:
            account = api.whoami()
        except HfHubHTTPError as error:
            if status_of(error) != 404:
                raise
            account = {}
        token = account.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise HubError(f"cannot upload to {repo_id}: the token is read-only; use a write token")
        # Only the Hub knows what a narrower token, or anyone in another namespace, may write.
        if token.get("role") != "write" or repo_id.rpartition("/")[0] not in ("", account["name"]):
            api.create_repo(repo_id, private=private, exist_ok=True)
        if private:
            _refuse_if_public(api, repo_id)


def _replaced_files(api: HfApi, repo_id: str, root: Path) -> list[str]:
    """The repo's earlier checkpoint: its shards, by their usual names or by its index."""
    top = [name for name in api.list_repo_files(repo_id) if "/" not in name]
    indexed = set()
    if INDEX in top:
        with (
            suppress(SourceError, LookupError, AttributeError, TypeError),
            tempfile.TemporaryDirectory() as folder,
        ):
            with disable_progress_bars():
                index = api.hf_hub_download(repo_id, INDEX, cache_dir=folder)
            indexed = set(read_json_object(Path(index))["weight_map"].values())
    shards = {name for name in indexed if name.endswith(".safetensors")}
    replaced = [name for name in top if _OWN_FILE.fullmatch(name) or name in shards]
    loaded = fnmatch.filter(top, "model*.safetensors")
    if strays := [name for name in loaded if name not in replaced and not (root / name).exists()]:
        Progress().warn(
            f"{repo_id} also holds {some_of(strays)}, which mlx-lm will load together with this "
            "checkpoint; rename or remove that."
        )
    return replaced


def retry_command(root: Path, repo_id: str, private: bool) -> str:
    return shlex.join(["python", "-m", "mlxq.upload", str(root), repo_id, *["--private"] * private])


def check_folder(root: Path) -> None:
    """Never publish a missing or truncated shard."""
    if not root.is_dir():
        raise SourceError(f"{root} is not a folder")
    Source(Folder(root), Progress()).tensors()


def _ready_card(root: Path, repo_id: str) -> None:
    """Point a card that mlxq wrote at the repo, and give it the figures that are fit to publish."""
    if not ((root / REPORT).exists() and (root / CARD).exists()):
        return
    card, report = read_text(root / CARD), Report.load(root)
    if (ready := for_the_hub(with_model_name(card, repo_id), report, repo_id)) != card:
        (root / CARD).write_text(ready, "utf-8")
    if plot := sizes_plot(report, public=True):
        (root / PLOT).write_bytes(plot)
    elif PLOT not in ready:
        (root / PLOT).unlink(missing_ok=True)


def _commit(api: HfApi, root: Path, repo_id: str, private: bool) -> tuple[str, str]:
    """Returns the repo's full id and its URL."""
    url = api.create_repo(repo_id, private=private, exist_ok=True)
    full_id = repo_id if "/" in repo_id else url.repo_id
    if private:
        _refuse_if_public(api, full_id)
    _ready_card(root, full_id)
    api.upload_folder(
        repo_id=full_id,
        folder_path=root,
        commit_message="Upload with mlxq",
        ignore_patterns=[".*", "*/.*"],
        delete_patterns=list(map(glob.escape, _replaced_files(api, full_id, root))),
    )
    return full_id, str(url)


def upload_folder(root: Path, repo_id: str, private: bool, draft: Path | None) -> str:
    """Upload a checkpoint in one commit, and its `draft` head in another. Returns the repo's URL.

    The head goes to a repo of its own, which is private if the model's is.
    """
    command = retry_command(root, repo_id, private)
    retry = f". The checkpoint is kept; to retry, run: {command}"
    _require_token(repo_id, retry)
    api = HfApi()
    with hub_request("upload to", repo_id, retry):
        full_id, url = _commit(api, root, repo_id, private)
    if draft:
        with hub_request("upload to", full_id + DRAFT_SUFFIX, retry):
            _commit(api, draft, full_id + DRAFT_SUFFIX, not _is_public(api, full_id))
    return url
