"""Carrying out the plan of an upload."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Literal

from huggingface_hub import HfApi

from mlxq.publishing.card.quality import PLOT
from mlxq.publishing.outgoing import content_bytes
from mlxq.publishing.planning import Commit
from mlxq.publishing.repo import Repo, Repos
from mlxq.publishing.transfer import Transfer
from mlxq.runtime import HubError, OutputError, Progress
from mlxq.storage.formats.cards.card import CARD
from mlxq.storage.formats.cards.uploads import UPLOADS, read_sent_cards, sent_cards_bytes
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.manifest import MANIFEST
from mlxq.storage.hub.failures import CHANGED, RequestFailed, hub_request, in_time, status_of
from mlxq.storage.hub.upload_plan import UploadPlan, Visibility
from mlxq.storage.output.files import write_whole

_GATES: dict[Visibility, Literal["auto", "manual"]] = {
    Visibility.GATED: "auto",
    Visibility.GATED_MANUALLY: "manual",
}


def _remove_if_empty(repo_id: str, repos: Repos, progress: Progress) -> None:
    try:
        repo = repos.find(repo_id)
        if repo and not repo.all_names:
            with hub_request("delete", repo_id):
                in_time(lambda: HfApi().delete_repo(repo_id, missing_ok=True))
    except HubError as error:
        progress.warn(f"An empty repo may be left: {error}.")


@contextmanager
def _created(
    plan: UploadPlan, repos: Repos, transfer: Transfer, progress: Progress
) -> Iterator[None]:
    """Create the plan's repo, and remove it again after a failure, unless it has any weights."""
    try:
        with hub_request("create", plan.repo_id):
            # Gating can only be set on an existing repo, so a gated repo starts as private.
            private = plan.visibility != Visibility.PUBLIC
            in_time(lambda: HfApi().create_repo(plan.repo_id, private=private))
    except BaseException as error:
        # Without a response, the repo may or may not have been created.
        if status_of(error.__cause__) is None:
            _remove_if_empty(plan.repo_id, repos, progress)
        raise
    try:
        yield
    except BaseException:
        if not transfer.has_sent_weights:
            _remove_if_empty(plan.repo_id, repos, progress)
        raise


def _set_visibility(plan: UploadPlan) -> None:
    with hub_request("change the visibility of", plan.repo_id):
        gated = _GATES.get(plan.visibility)
        in_time(lambda: HfApi().update_repo_settings(plan.repo_id, private=False, gated=gated))


def _as_planned(commit: Commit, repos: Repos) -> Repo:
    """Return the repo's current state. Fail if it has changed since the plan was made."""
    plan = commit.plan
    then = commit.repo
    now = repos.find(plan.repo_id)
    if now and then and (now.commit, now.visibility) == (then.commit, then.visibility):
        return now
    if now and not then and now.visibility <= plan.visibility:
        return now
    raise RequestFailed(f"cannot upload to {plan.repo_id}: {CHANGED}")


def _send(commit: Commit, repos: Repos, transfer: Transfer) -> str:
    """Carry out the plan.

    Access is restricted before the files are sent, and widened only after.
    """
    plan = commit.plan
    repo = _as_planned(commit, repos)
    if plan.visibility < repo.visibility:
        _set_visibility(plan)
    url = transfer.send(repo)
    if plan.visibility > repo.visibility:
        _set_visibility(plan)
    return url


def _record_in_folder(commit: Commit) -> None:
    """Give the folder the card and the plot that were sent, and note edits for the next time."""
    folder = commit.outgoing.folder
    card = commit.own_card
    plan = commit.plan
    if Folder(folder).cached_repo_id:
        return
    manifest = commit.files.get(MANIFEST)
    if isinstance(manifest, bytes) and json.loads(manifest)["uploaded_edits"]:
        write_whole(folder / MANIFEST, manifest)
    if card is None:
        return
    if card != commit.outgoing.card:
        write_whole(folder / CARD, card.to_bytes())
    if commit.outgoing.report and PLOT in commit.files:
        write_whole(folder / PLOT, content_bytes(commit.files[PLOT]))
    elif commit.outgoing.report and PLOT not in card.text:
        with suppress(OSError):
            (folder / PLOT).unlink()
    before = read_sent_cards(folder)
    sent = {repo_id: text for repo_id, text in before.items() if repo_id != plan.repo_id}
    if card.has_users_text and not plan.create_pr:  # A pull request may never be merged.
        sent[plan.repo_id] = card.text
    if sent != before:
        write_whole(folder / UPLOADS, sent_cards_bytes(sent))


def carry_out(commit: Commit, repos: Repos, progress: Progress) -> str:
    """Upload on top of the commit that the plan is based on, and return its repo's URL.

    For a pull request, return the URL of the request.
    """
    transfer = Transfer(commit, repos, progress)
    with nullcontext() if commit.repo else _created(commit.plan, repos, transfer, progress):
        url = _send(commit, repos, transfer)
    try:
        _record_in_folder(commit)
    except OutputError as error:
        progress.warn(f"The upload succeeded, but the folder's card could not be updated: {error}.")
    return url
