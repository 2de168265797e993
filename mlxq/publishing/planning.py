"""Planning an upload, from the checkpoint's files, the repo's state and the sources' visibility.

Every refusal of an upload happens here, and nothing here makes any change.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants, get_session
from huggingface_hub.errors import BadRequestError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from mlxq.model.arch.drafter import DRAFT_SUFFIX
from mlxq.publishing.account import Account
from mlxq.publishing.card.model_card import card_for_repo
from mlxq.publishing.card.quality import PLOT, sizes_plot
from mlxq.publishing.outgoing import Content, Outgoing
from mlxq.publishing.replacing import deleted_files, personal_licences, refuse_losing_edits
from mlxq.publishing.repo import Repo, Repos
from mlxq.publishing.visibility import PRIVATE, Sources, choose_visibility, look_up_sources
from mlxq.quality.report import Report
from mlxq.runtime import HubError, Progress, SourceError, cause_text, some_of
from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.cards.merging import with_users_text
from mlxq.storage.formats.cards.uploads import read_sent_cards
from mlxq.storage.formats.families import SIZE_SUFFIX
from mlxq.storage.formats.source import REPORT
from mlxq.storage.hub.failures import hub_request, in_time
from mlxq.storage.hub.upload_plan import UploadOptions, UploadPlan, Visibility


def _holds(repo: Repo, source: str, size: int) -> bool:
    with suppress(HubError, SourceError):
        report = repo.json(REPORT) if REPORT in repo.names else {}
        return (report.get("source"), report.get("output_bytes")) == (source, size)
    return False


def sibling_repos(
    report: Report, repo_id: str, visibility: Visibility, repos: Repos
) -> dict[str, str]:
    """Return the repo of each size that is on the Hub, and that this repo's readers can see.

    The repos of a family's sizes are assumed to have names that differ only in their suffix.
    """
    links = {}
    for size in report.sizes or ():
        if size["bytes"] == report.output_bytes:
            links[size["name"]] = repo_id
            continue
        ending = SIZE_SUFFIX.search(size["name"])
        if not (ending and SIZE_SUFFIX.search(repo_id)):
            continue
        repo = repos.find(SIZE_SUFFIX.sub(ending[0], repo_id))
        is_hidden = repo and repo.visibility == Visibility.PRIVATE != visibility
        if repo and not is_hidden and _holds(repo, report.source, size["bytes"]):
            links[size["name"]] = repo.repo_id
    return links


@dataclass(frozen=True)
class Commit:
    """An upload plan, with everything that is needed to carry it out.

    Attributes:
        repo: The repo when the plan was made, or None if it has to be created.
        files: The content of each file that is sent.
        own_card: The card to save in the checkpoint's folder. It omits text written on the Hub.
    """

    plan: UploadPlan
    outgoing: Outgoing
    repo: Repo | None
    files: dict[str, Content]
    own_card: Card | None

    @property
    def starts_private(self) -> bool:
        """Whether the repo is private while the files are sent, as a new gated one is."""
        if self.repo is None:
            return self.plan.visibility != Visibility.PUBLIC
        return PRIVATE in (self.repo.visibility, self.plan.visibility)


@dataclass(frozen=True)
class Planner:
    account: Account
    repos: Repos
    options: UploadOptions
    progress: Progress

    def _refuse_failed_check(self, outgoing: Outgoing, repo_id: str) -> None:
        report = outgoing.report
        if not (report and report.needs_force) or self.options.force:
            return
        problem = "its quality check could not run; make sure that it works"
        if report.is_damaged:
            problem = "its own check found it badly damaged; use more bits or a better --method"
        command = replace(self.options, force=True).command(outgoing.folder, repo_id)
        raise HubError(
            f"{outgoing.folder} is not uploaded, since {problem}. To upload it as it is, run: "
            f"{command}"
        )

    def _check_target(self, repo_id: str, repo: Repo | None, sources: Sources) -> None:
        if repo_id.lower() in sources.ids or (repo and repo.repo_id.lower() in sources.ids):
            raise HubError(
                f"{repo_id} is a source of this checkpoint, and is never replaced; choose another "
                "repo"
            )
        if not self.options.create_pr:
            self.account.check_may_write(repo_id, exists=repo is not None)
        elif repo is None:
            raise HubError(f"{repo_id} does not exist, so a pull request cannot be opened")

    def _own_card(self, outgoing: Outgoing, repo_id: str, visibility: Visibility) -> Card | None:
        card = outgoing.card
        report = outgoing.report
        if not (card and card.sections and report):
            return card
        links = sibling_repos(report, repo_id, visibility, self.repos)
        has_draft = "draft" in report.settings and self._will_have_draft(outgoing, repo_id)
        return card_for_repo(card, outgoing.folder / CARD, report, repo_id, links, has_draft)

    def _will_have_draft(self, outgoing: Outgoing, repo_id: str) -> bool:
        is_sent = Path(f"{outgoing.folder}{DRAFT_SUFFIX}").exists() and not self.options.create_pr
        return is_sent or self.repos.find(repo_id + DRAFT_SUFFIX) is not None

    def _card_on_hub(
        self, outgoing: Outgoing, own_card: Card | None, repo: Repo | None, sources: Sources
    ) -> Card:
        """Add the text that the user wrote on the Hub, and the terms of gated sources."""
        card = own_card or Card({}, [])
        if repo and (edited := repo.card()):
            sent = read_sent_cards(outgoing.folder).get(repo.repo_id) if own_card else None
            where = f"the card of {repo.repo_id}"
            card = with_users_text(card, edited, where, Card.parse(sent) if sent else None)
        terms = {key: text for key, text in sources.terms.items() if key not in card.entries}
        return replace(card, entries=card.entries | terms)

    def _files(self, outgoing: Outgoing, card: Card, repo: Repo | None) -> dict[str, Content]:
        files = dict(outgoing.files)
        if outgoing.report:
            files.pop(PLOT, None)  # The plot on disk shows the rough figures of the smoke check.
            if plot := sizes_plot(outgoing.report, public=True):
                files[PLOT] = plot
        if card.text or (repo and CARD in repo.names):
            files[CARD] = card.to_bytes()
        return files

    def _keep_personal_licences(self, repo: Repo, files: dict[str, Content]) -> None:
        for name in personal_licences(repo, files):
            del files[name]
            self.progress.warn(f"{repo} keeps its own {name}, which differs from the checkpoint's.")

    def commit(self, outgoing: Outgoing, repo_id: str, model: Visibility | None = None) -> Commit:
        """Plan the upload of one folder.

        For a draft head, `model` is the visibility of its model.
        """
        self._refuse_failed_check(outgoing, repo_id)
        _refuse_unread_terms(outgoing)
        repo_id = self.account.full_id(repo_id)
        repo = self.repos.find(repo_id)
        sources = look_up_sources(outgoing.lineage, outgoing.card, self.repos)
        self._check_target(repo_id, repo, sources)
        repo_id = repo.repo_id if repo else repo_id
        access = choose_visibility(repo, sources, self.options, model)

        own_card = self._own_card(outgoing, repo_id, access.visibility)
        card = self._card_on_hub(outgoing, own_card, repo, sources)
        files = self._files(outgoing, card, repo)
        deleted = deleted_files(repo, files) if repo else []
        if repo and repo.visibility != access.visibility:
            _refuse_changing_for_others(repo, {*files, *deleted}, access.visibility)
        if repo:
            refuse_losing_edits(repo, outgoing)
            self._keep_personal_licences(repo, files)
        if CARD in files:
            _refuse_invalid_card(card, repo_id)

        held = set(repo.names if repo else ())
        is_cautious = not repo and not self.options.private and access.visibility == PRIVATE
        opening = replace(self.options, private=False, public=True)
        plan = UploadPlan(
            repo_id=repo_id,
            is_new=repo is None,
            parent_commit=repo.commit if repo else None,
            visibility=access.visibility,
            reason=access.reason,
            added=tuple(sorted(files.keys() - held)),
            replaced=tuple(sorted(files.keys() & held)),
            deleted=tuple(deleted),
            create_pr=self.options.create_pr,
            command_to_open=opening.command(outgoing.folder, repo_id) if is_cautious else None,
        )
        return Commit(plan, outgoing, repo, files, own_card)


def _refuse_invalid_card(card: Card, repo_id: str) -> None:
    """Ask the Hub now. It would otherwise refuse the card only after the weights are sent."""
    url = f"{constants.ENDPOINT}/api/validate-yaml"
    body = {"content": card.to_bytes().decode(), "repoType": "model"}
    with hub_request("check the card for", repo_id):
        response = in_time(lambda: get_session().post(url, json=body, headers=build_hf_headers()))
        try:
            hf_raise_for_status(response)
        except BadRequestError as error:
            raise HubError(
                f"the Hub refuses the card for {repo_id} ({cause_text(error.server_message)}); "
                f"correct the metadata at the top of the model's {CARD}"
            ) from error


def _refuse_unread_terms(outgoing: Outgoing) -> None:
    states_licence = outgoing.card and outgoing.card.texts("license")
    if outgoing.lineage.has_unread_terms and not states_licence:
        raise HubError(
            f"{outgoing.folder} is not uploaded, because the {CARD} of its source could not be "
            "read, so its licence and any gating are unknown; fix that file and convert again, or "
            f"copy its `license` and `extra_gated_*` entries into the converted model's {CARD}"
        )


def _refuse_changing_for_others(repo: Repo, changed: set[str], wanted: Visibility) -> None:
    """Refuse to make a repo more visible if it contains more than this checkpoint."""
    if others := [name for name in repo.all_names if name not in changed]:
        raise HubError(
            f"{repo} is {repo.visibility} and also holds {some_of(others)}, so mlxq does not make "
            f"it {wanted}; do that in the repo's settings on the Hub, or choose another repo"
        )
