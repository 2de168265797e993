"""Deciding which of a repo's files an upload may delete or overwrite."""

import fnmatch
from collections.abc import Collection, Mapping

from mlxq.publishing.outgoing import Content, Outgoing, content_bytes
from mlxq.publishing.repo import Repo
from mlxq.runtime import HubError, some_of
from mlxq.storage.formats.cards.card import CARD
from mlxq.storage.formats.checkpoint_files import (
    is_converted,
    is_mlxq_file,
    shards_of,
    written_files,
)
from mlxq.storage.formats.companions import is_licence, is_loader_file
from mlxq.storage.formats.edits import lost_edits
from mlxq.storage.formats.manifest import MANIFEST, checksum
from mlxq.storage.formats.source import CONFIG

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".h5", ".msgpack", ".onnx")


def _refuse_original_weights(repo: Repo, sent: Collection[str]) -> None:
    """Refuse to replace float weights, or the config that they need."""
    weights = [name for name in repo.names if name.endswith(_WEIGHTS)]
    described = [name for name in weights if "/" not in name] if CONFIG in repo.names else []
    at_risk = sorted({*described, *shards_of(repo), *(name for name in weights if name in sent)})
    if at_risk and not is_converted(repo):
        raise HubError(
            f"{repo} holds weights that are neither quantized for MLX nor mlxq's own "
            f"({some_of(at_risk)}), and may be the source; they are never replaced, so choose "
            "another repo"
        )


def old_checkpoint(repo: Repo) -> set[str]:
    """List the files of the repo's checkpoint. A licence counts only if a manifest lists it."""
    shards = shards_of(repo)
    if MANIFEST in repo.names:
        return shards | written_files(repo)
    if shards:
        return {name for name in written_files(repo) if not is_licence(name)}
    return set(filter(is_mlxq_file, repo.names))


def deleted_files(repo: Repo, sent: Collection[str]) -> list[str]:
    """Return the old checkpoint's files that the `sent` files do not overwrite.

    Raises:
        HubError: The repo has a model that must not be replaced, or a file that mlxq may not delete
            and that loaders would mix into the new checkpoint.
    """
    _refuse_original_weights(repo, sent)
    deleted = old_checkpoint(repo) - {*sent, CARD}
    staying = [name for name in repo.names if name not in sent and name not in deleted]
    shards = [name for name in fnmatch.filter(staying, "model*.safetensors") if "/" not in name]
    read_by_loaders = [name for name in staying if name == CONFIG or is_loader_file(name)]
    if mixed_in := [*read_by_loaders, *shards]:
        raise HubError(
            f"{repo} holds {some_of(mixed_in)}, which no conversion put there and which loaders "
            "would use with this checkpoint; delete or rename that on the Hub, or copy a config "
            "or template into the checkpoint's folder to keep it"
        )
    return sorted(deleted)


def refuse_losing_edits(repo: Repo, outgoing: Outgoing) -> None:
    """Raise HubError if the repo has an edited template or config that the upload would drop."""
    source = outgoing.report.source if outgoing.report else None
    lost = [
        name
        for name in lost_edits(repo, outgoing.settings, source)
        if checksum(repo.path(name).read_bytes()) not in outgoing.uploaded_edits
    ]
    if lost:
        raise HubError(
            f"{some_of(lost)} in {repo} was edited after its conversion, and this upload would "
            "discard the edit; to keep it, copy that file into the checkpoint's folder, and "
            "otherwise delete it on the Hub"
        )


def personal_licences(repo: Repo, files: Mapping[str, Content]) -> list[str]:
    """Return the licence files whose text in the repo differs, and that no conversion wrote."""
    shared = {name for name in files if is_licence(name) and name in repo.names}
    foreign = sorted(shared - old_checkpoint(repo))
    return [x for x in foreign if repo.path(x).read_bytes() != content_bytes(files[x])]
