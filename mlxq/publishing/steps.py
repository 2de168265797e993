"""Dividing an upload into commits of a size that the Hub accepts.

If one commit is not enough, the order keeps readers from seeing a mix of two checkpoints:

1. The config and the index are removed, so that no loader accepts the repo. The manifest now lists
   the files of both checkpoints, so that another upload can finish the job.
2. The old shards are removed.
3. The new shards are added.
4. Everything else is changed at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from mlxq.publishing.planning import Commit
from mlxq.publishing.replacing import old_checkpoint
from mlxq.publishing.repo import Repo
from mlxq.storage.formats.manifest import MANIFEST, Manifest, read_manifest
from mlxq.storage.formats.shards import INDEX
from mlxq.storage.formats.source import CONFIG

Item = TypeVar("Item")
Operation = CommitOperationAdd | CommitOperationDelete

_MOST_FILES = 100


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def in_groups(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def _deletions(names: Sequence[str]) -> list[Operation]:
    return [CommitOperationDelete(name, is_folder=False) for name in names]


def _manifest_of_both(commit: Commit, repo: Repo) -> CommitOperationAdd:
    old = read_manifest(repo) or Manifest(commit.outgoing.lineage)
    both = replace(old, files=(*old_checkpoint(repo), *commit.files))
    return CommitOperationAdd(MANIFEST, both.to_bytes())


def steps_of(
    commit: Commit, weights: Sequence[CommitOperationAdd], repo: Repo
) -> list[list[Operation]]:
    """Return the operations of each commit.

    Args:
        weights: The additions of the weight files, which have been transferred already.
    """
    others = [
        CommitOperationAdd(name, x) for name, x in commit.files.items() if not is_weights(name)
    ]
    deleted = commit.plan.deleted
    if len(weights) + len(others) + len(deleted) > _MOST_FILES:
        weights = [addition for addition in weights if not repo.holds(addition)]
    if len(weights) + len(others) + len(deleted) <= _MOST_FILES:
        return [[*weights, *others, *_deletions(deleted)]]

    withdrawn = [name for name in (CONFIG, INDEX) if name in repo.names]
    replaced = [x.path_in_repo for x in weights if x.path_in_repo in repo.names]
    old_weights = [*filter(is_weights, deleted), *replaced]
    additions: list[Operation] = [*weights]
    rest = {name for name in deleted if not is_weights(name)} - set(withdrawn)
    if MANIFEST not in commit.files:
        rest.add(MANIFEST)
    return [
        [_manifest_of_both(commit, repo), *_deletions(withdrawn)],
        *in_groups(_deletions(old_weights), _MOST_FILES),
        *in_groups(additions, _MOST_FILES),
        [*others, *_deletions(sorted(rest))],
    ]
