"""Sending an upload's weights and commits, and retrying them without doing anything twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.errors import HfHubHTTPError

from mlxq.publishing.planning import Commit
from mlxq.publishing.repo import Repo, Repos
from mlxq.publishing.steps import Operation, in_groups, is_weights, steps_of
from mlxq.runtime import Progress
from mlxq.storage.hub.failures import CONFLICTS, hub_request, in_time, status_of
from mlxq.storage.hub.retrying import Retries

_TITLE = "Upload with mlxq"
_LARGE_UPLOAD_BYTES = 50_000_000
_COMMIT_PATIENCE = 12
# The Hub signs the URLs of a whole group at once, and they expire.
_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class _Head:
    """The commit to build on, and the number of the pull request that it belongs to, if any."""

    commit: str | None
    pull_request: int | None = None

    @property
    def revision(self) -> str | None:
        return None if self.pull_request is None else f"refs/pr/{self.pull_request}"


def _has_applied(repo: Repo, operations: Sequence[Operation]) -> bool:
    return all(
        repo.holds(x) if isinstance(x, CommitOperationAdd) else x.path_in_repo not in repo.all_names
        for x in operations
    )


class Transfer:
    """The requests that change one repo's files.

    Attributes:
        has_sent_weights: The Hub has stored a weight file, which deleting the repo would lose.
    """

    def __init__(self, commit: Commit, repos: Repos, progress: Progress) -> None:
        self.has_sent_weights = False
        self._commit = commit
        self._repo_id = commit.plan.repo_id
        self._repos = repos
        self._retries = Retries(self._repo_id, progress)

    def _send_weights(self, weights: list[CommitOperationAdd]) -> None:
        nbytes = sum(addition.upload_info.size for addition in weights)
        send = partial(
            HfApi().preupload_lfs_files,
            self._repo_id,
            weights,
            create_pr=self._commit.plan.create_pr,
            free_memory=False,
        )
        # No timeout suits a large transfer, and Ctrl-C must be able to interrupt it.
        is_large = nbytes > _LARGE_UPLOAD_BYTES
        self._retries.call(send if is_large else partial(in_time, send, sent_bytes=nbytes))
        self.has_sent_weights = True

    def _open_pull_requests(self) -> list[int]:
        found = HfApi().get_repo_discussions(
            self._repo_id, discussion_type="pull_request", discussion_status="open"
        )
        return [each.num for each in in_time(lambda: list(found)) if each.title == _TITLE]

    def _landed(self, operations: Sequence[Operation], head: _Head) -> _Head | None:
        """Find a commit that the Hub made although its request failed."""
        numbers: Sequence[int | None] = [head.pull_request]
        if self._commit.plan.create_pr and head.pull_request is None:
            numbers = self._open_pull_requests()
        for number in numbers:
            repo = self._repos.find(self._repo_id, _Head(None, number).revision)
            if repo and repo.commit != head.commit and _has_applied(repo, operations):
                return _Head(repo.commit, number)
        return None

    def _create_commit(self, operations: Sequence[Operation], head: _Head) -> _Head:
        request = partial(
            HfApi().create_commit,
            self._repo_id,
            operations,
            commit_message=_TITLE,
            parent_commit=head.commit,
            revision=head.revision,
            create_pr=self._commit.plan.create_pr and head.pull_request is None,
        )
        # The Hub can take a while to respond to a commit, which also carries the small files.
        nbytes = sum(x.upload_info.size for x in operations if isinstance(x, CommitOperationAdd))
        made = in_time(request, _COMMIT_PATIENCE, min(nbytes, _LARGE_UPLOAD_BYTES))
        return _Head(made.oid, head.pull_request or made.pr_num)

    def _commit_once(self, operations: Sequence[Operation], head: _Head) -> _Head:
        tries = 0

        def attempt() -> _Head:
            nonlocal tries
            tries += 1
            if tries > 1 and (landed := self._landed(operations, head)):
                return landed
            try:
                return self._create_commit(operations, head)
            except HfHubHTTPError as error:
                # An earlier try may have landed only after the check above.
                may_be_ours = tries > 1 and status_of(error) in CONFLICTS
                if may_be_ours and (landed := self._landed(operations, head)):
                    return landed
                raise

        return self._retries.call(attempt)

    def send(self, repo: Repo) -> str:
        """Commit the files on top of `repo`. Return the URL of the repo or the pull request."""
        files = self._commit.files
        with hub_request("upload to", self._repo_id):
            weights = [CommitOperationAdd(name, files[name]) for name in files if is_weights(name)]
            # The first file goes alone, to learn early whether the Hub accepts any.
            for group in filter(None, [weights[:1], *in_groups(weights[1:], _FILES_AT_ONCE)]):
                self._send_weights(group)
            head = _Head(repo.commit)
            for operations in self._retries.call(lambda: steps_of(self._commit, weights, repo)):
                head = self._commit_once(operations, head)
        url = f"{constants.ENDPOINT}/{self._repo_id}"
        return url if head.pull_request is None else f"{url}/discussions/{head.pull_request}"
