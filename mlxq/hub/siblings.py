"""Finding the repos of a run's other sizes, so that a card links only to what is there."""

import re
from contextlib import suppress

from mlxq.formats.source import REPORT
from mlxq.hub.repo import Repo, Repos
from mlxq.plan.upload import Visibility
from mlxq.quality.report import Report
from mlxq.runtime import HubError, SourceError

_SIZE = re.compile(r"-\d+bit$")


def _holds(repo: Repo, source: str, size: int) -> bool:
    with suppress(HubError, SourceError):
        report = repo.json(REPORT) if REPORT in repo.names else {}
        return (report.get("source"), report.get("output_bytes")) == (source, size)
    return False


def sibling_repos(
    report: Report, repo_id: str, visibility: Visibility, repos: Repos
) -> dict[str, str]:
    """Return the repo of each size that is on the Hub, and that this repo's readers can see.

    The repos of one run's sizes are looked for under names that differ only in their ends.
    """
    links = {}
    for size in report.sizes or ():
        if size["bytes"] == report.output_bytes:
            links[size["name"]] = repo_id
            continue
        ending = _SIZE.search(size["name"])
        if not (ending and _SIZE.search(repo_id)):
            continue
        repo = repos.find(_SIZE.sub(ending[0], repo_id))
        is_hidden = repo and repo.visibility == Visibility.PRIVATE != visibility
        if repo and not is_hidden and _holds(repo, report.source, size["bytes"]):
            links[size["name"]] = repo.repo_id
    return links
