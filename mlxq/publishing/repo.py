"""Looking up the current state of repos on the Hub."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, RepoFile, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.folder import Folder
from mlxq.storage.hub.download import NoBar
from mlxq.storage.hub.failures import hub_request, in_time, status_of
from mlxq.storage.hub.upload_plan import Visibility

# The Hub gives the same response for a missing repo and for one that this token cannot see.
_HIDDEN = (401, 403, 404)


class Repo(Folder):
    """A repo at its latest commit. The files that are read go into a temporary folder.

    Attributes:
        gate: The visibility that it has, or would have, if it is not private.
    """

    repo_id: str

    def __init__(self, info: ModelInfo, root: Path) -> None:
        super().__init__(root)
        self.repo_id = info.id
        self.commit = info.sha
        self.gate = Visibility.PUBLIC
        if info.gated:
            self.gate = Visibility.GATED if info.gated == "auto" else Visibility.GATED_MANUALLY
        self.visibility = self.gate if info.private is False else Visibility.PRIVATE

    @cached_property
    def _files(self) -> dict[str, RepoFile]:
        def listed() -> list[object]:
            return list(HfApi().list_repo_tree(self.repo_id, revision=self.commit, recursive=True))

        with hub_request("list the files of", self.repo_id):
            return {x.path: x for x in in_time(listed) if isinstance(x, RepoFile)}

    @cached_property
    def all_names(self) -> list[str]:
        """Every file but the .gitattributes that each repo starts with."""
        return sorted(name for name in self._files if name != ".gitattributes")

    def holds(self, addition: CommitOperationAdd) -> bool:
        """Whether the repo already has this file with the same content."""
        file = self._files.get(addition.path_in_repo)
        if file is None or file.size != addition.upload_info.size:
            return False
        digest = file.lfs.sha256 if file.lfs else self.sha256(file.path)
        return digest == addition.upload_info.sha256.hex()

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self.all_names if "/." not in f"/{name}"]

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.root / name).exists():
                continue
            with hub_request(f"read {name} of", self.repo_id):
                hf_hub_download(
                    self.repo_id, name, revision=self.commit, local_dir=self.root, tqdm_class=NoBar
                )

    def card(self) -> Card | None:
        if CARD not in self.names:
            return None
        return Card.read(self.path(CARD), f"the card of {self.repo_id}")


class Repos:
    """Looks up repos, without caching. `repos_on_hub` creates it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def find(self, repo_id: str, revision: str | None = None) -> Repo | None:
        """Return None for a repo that this token cannot see."""
        with hub_request("look up", repo_id):
            try:
                info = in_time(lambda: HfApi().model_info(repo_id, revision=revision))
            except HfHubHTTPError as error:
                if status_of(error) not in _HIDDEN:
                    raise
                return None
        return Repo(info, Path(tempfile.mkdtemp(dir=self._scratch)))


@contextmanager
def repos_on_hub() -> Iterator[Repos]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Repos(Path(scratch))
