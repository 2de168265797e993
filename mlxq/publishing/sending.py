"""Uploading a run's checkpoints and their draft heads. All are planned before any is sent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.model.arch.drafter import DRAFT_SUFFIX, draft_folder
from mlxq.publishing.account import Account
from mlxq.publishing.card.quality import PLOT
from mlxq.publishing.committing import carry_out
from mlxq.publishing.outgoing import Outgoing, content_bytes, read_outgoing
from mlxq.publishing.planning import Commit, Planner
from mlxq.publishing.repo import repos_on_hub
from mlxq.runtime import HubError, Progress, Silence, size_text
from mlxq.storage.formats.cards.card import CARD
from mlxq.storage.hub.failures import RequestFailed
from mlxq.storage.hub.upload_plan import UploadOptions, UploadPlan

_FREE_PRIVATE_BYTES = 100_000_000_000


@dataclass(frozen=True)
class Upload:
    """A checkpoint, its draft head if it has one, and the repo that it is for."""

    model: Outgoing
    draft: Outgoing | None
    repo_id: str


def read_upload(folder: Path, repo_id: str, progress: Progress) -> Upload:
    model = read_outgoing(folder, progress)
    if not model.report or model.report.settings.get("draft") != "beside":
        return Upload(model, None, repo_id)
    if not draft_folder(folder).exists():
        progress.warn(f"The draft head is not uploaded, since {draft_folder(folder)} is gone.")
        return Upload(model, None, repo_id)
    draft = read_outgoing(draft_folder(folder), progress)
    lineage = model.lineage.with_repos(draft.lineage.repos)
    return Upload(model, replace(draft, lineage=lineage), repo_id)


def _commits(planner: Planner, upload: Upload) -> list[Commit]:
    """Return the model's commit, and then any draft head's."""
    model = planner.commit(upload.model, upload.repo_id)
    if upload.draft is None:
        return [model]
    repo_id = model.plan.repo_id + DRAFT_SUFFIX
    if planner.options.create_pr and planner.repos.find(repo_id) is None:
        planner.progress.warn(f"The draft head is left out: {repo_id} does not exist.")
        return [model]
    return [model, planner.commit(upload.draft, repo_id, model.plan.visibility)]


def _planned(planner: Planner, uploads: Sequence[Upload], progress: Progress) -> list[list[Commit]]:
    """Return the commits of each upload, and warn if a free account could not store them."""
    planned = [_commits(planner, upload) for upload in uploads]
    commits = [commit for each in planned for commit in each]
    nbytes = sum(x.outgoing.weight_bytes for x in commits if x.starts_private)
    owner = commits[0].plan.repo_id.partition("/")[0]
    if nbytes > _FREE_PRIVATE_BYTES and planner.account.may_be_free(owner):
        progress.warn(
            f"This upload takes {size_text(nbytes)} of private storage, and a free account has "
            f"{size_text(_FREE_PRIVATE_BYTES)}. The Hub will refuse it unless {owner} has a plan "
            "with more storage, or the repo is public (--public)."
        )
    return planned


def _as_one(model: UploadPlan, draft: UploadPlan | None = None) -> UploadPlan:
    return replace(model, draft=draft)


@contextmanager
def _planner(
    repo_id: str, options: UploadOptions, progress: Progress, dry_run: bool = False
) -> Iterator[Planner]:
    account = Account(repo_id)
    if not dry_run:
        account.require_token(repo_id)
    elif not account.has_token:
        progress.warn(
            "There is no token, so this plan treats a private repo as one that does not exist."
        )
    with repos_on_hub() as repos:
        yield Planner(account, repos, options, progress)


def plan_uploads(
    uploads: Sequence[Upload], options: UploadOptions, progress: Progress, dry_run: bool
) -> list[UploadPlan]:
    """Plan the uploads, and raise any refusal, without making changes. A dry run needs no token."""
    # A real upload is planned again, and gives its other messages then.
    log = progress if dry_run else Silence()
    with _planner(uploads[0].repo_id, options, log, dry_run) as planner:
        planned = _planned(planner, uploads, progress)
    return [_as_one(*(commit.plan for commit in commits)) for commits in planned]


def _link_to_other_sizes(planner: Planner, upload: Upload, first: Commit) -> None:
    """Send a card again, now that the repos of the run's other sizes exist."""
    quiet = replace(planner, progress=Silence())
    commit = quiet.commit(read_outgoing(upload.model.folder, quiet.progress), upload.repo_id)
    if CARD in commit.files and content_bytes(commit.files[CARD]) != first.files.get(CARD):
        files = {name: content for name, content in commit.files.items() if name in (CARD, PLOT)}
        only_card = replace(commit, files=files, plan=replace(commit.plan, deleted=()))
        carry_out(only_card, planner.repos, planner.progress)


def send_uploads(
    uploads: Sequence[Upload], options: UploadOptions, progress: Progress
) -> list[UploadPlan]:
    """Plan the uploads and carry them out. After a failure, the error says how to retry."""
    done: list[UploadPlan] = []
    try:
        with _planner(uploads[0].repo_id, options, progress) as planner:
            planned = _planned(planner, uploads, progress)
            for commits in planned:
                plans = [
                    replace(x.plan, url=carry_out(x, planner.repos, progress)) for x in commits
                ]
                done.append(_as_one(*plans))
            if len(uploads) > 1 and not options.create_pr:
                for upload, commits in zip(uploads, planned, strict=True):
                    _link_to_other_sizes(planner, upload, commits[0])
    except RequestFailed as error:
        left = uploads[len(done) :] or uploads
        commands = " && ".join(options.command(x.model.folder, x.repo_id) for x in left)
        raise HubError(f"{error}. The checkpoint is kept; to retry, run: {commands}") from error
    for plan in done:
        if plan.command_to_open:
            progress.note(f"{plan.repo_id} is private, since {plan.reason}; --public opens it.")
    return done
