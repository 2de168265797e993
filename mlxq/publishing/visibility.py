"""Choosing an upload's visibility.

It is no more visible than its sources, except with `--public`.
"""

from dataclasses import dataclass, field

from mlxq.publishing.repo import Repo, Repos
from mlxq.runtime import HubError
from mlxq.storage.formats.cards.card import Card
from mlxq.storage.formats.manifest import Lineage
from mlxq.storage.hub.source_card import gating_terms
from mlxq.storage.hub.upload_plan import UploadOptions, Visibility

PRIVATE = Visibility.PRIVATE
PUBLIC = Visibility.PUBLIC
# The card entries that ask readers to accept terms.
_AGREEMENTS = {"extra_gated_prompt", "extra_gated_fields"}


@dataclass(frozen=True)
class Limit:
    """The highest visibility that a repo may have, and why."""

    visibility: Visibility
    reason: str


def _strictest(limits: list[Limit]) -> Limit:
    return min(limits, key=lambda limit: limit.visibility)


@dataclass
class Sources:
    """The current state of the repos that a checkpoint came from.

    Attributes:
        ids: Their ids in lower case: those recorded, and those that they have been renamed to.
        limits: The visibility that each source allows.
        gates: The same limits, ignoring privacy. `--public` does not override these.
        terms: The entries of their cards that state a gated repo's terms.
    """

    is_local: bool
    ids: set[str] = field(default_factory=set)
    limits: list[Limit] = field(default_factory=list)
    gates: list[Limit] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)

    def add_gate(self, gate: Limit) -> None:
        self.limits.append(gate)
        self.gates.append(gate)


def look_up_sources(lineage: Lineage, card: Card | None, repos: Repos) -> Sources:
    sources = Sources(lineage.is_local, {repo_id.lower() for repo_id in lineage.repos})
    for repo_id in lineage.repos:
        repo = repos.find(repo_id)
        if repo is None:
            sources.limits.append(Limit(PRIVATE, f"its source {repo_id} is private or gone"))
            continue
        sources.ids.add(repo.repo_id.lower())
        if repo.visibility == PRIVATE:
            sources.limits.append(Limit(PRIVATE, f"its source {repo_id} is private"))
        if repo.gate != PUBLIC:
            sources.add_gate(Limit(repo.gate, f"its source {repo_id} is {repo.gate}"))
            own_card = repo.card()
            sources.terms |= gating_terms(own_card) if own_card else {}
    if lineage.is_local and card and _AGREEMENTS & card.entries.keys():
        sources.add_gate(Limit(Visibility.GATED, "its card has the terms of a gated source"))
    return sources


def _with_public(sources: Sources, repo: Repo | None) -> Limit:
    limits = [Limit(PUBLIC, "--public is given"), *sources.gates]
    if repo:
        limits.append(Limit(repo.gate, f"the repo is {repo.gate} already"))
    return _strictest(limits)


def choose_visibility(
    repo: Repo | None, sources: Sources, options: UploadOptions, model: Visibility | None
) -> Limit:
    """Return the visibility for a repo. Refuse an existing repo that is too open.

    Args:
        repo: None if the upload creates it.
        model: For a draft head, the visibility of its model.
    """
    if options.public and not options.create_pr:
        return _with_public(sources, repo)
    limits = [Limit(PRIVATE, "--private is given")] if options.private else []
    limits += [] if model is None else [Limit(model, f"its model's repo is {model}")]
    limits += [] if options.public else sources.limits
    limit = _strictest([*limits, Limit(PUBLIC, "its source is public")])
    if repo is None and model is not None:
        return limit
    if repo is None and sources.is_local and not limits:
        return Limit(PRIVATE, "its source is a local folder")
    if repo is None:
        # A gated repo makes the publisher handle access requests, so that needs --public too.
        return limit if limit.visibility == PUBLIC else Limit(PRIVATE, limit.reason)
    if repo.visibility > limit.visibility:
        way_out = "drop --private" if options.private else "pass --public"
        raise HubError(
            f"{repo} exists and is {repo.visibility}, but {limit.reason}; make it private, choose "
            f"another repo, or {way_out}"
        )
    return Limit(repo.visibility, "it exists, and stays as it is")
