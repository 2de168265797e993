"""The options of an upload, and its plan."""

import shlex
from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path

from mlxq.runtime import OptionError


class Visibility(IntEnum):
    """Who can download a repo's files, from most restricted to most open."""

    PRIVATE = 0
    GATED_MANUALLY = 1
    GATED = 2
    PUBLIC = 3

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class UploadOptions:
    """The options of an upload. Each field is the flag of the same name."""

    private: bool = False
    public: bool = False
    force: bool = False
    create_pr: bool = False

    def __post_init__(self) -> None:
        if self.private and self.public:
            raise OptionError("--private cannot be combined with --public")

    def command(self, folder: Path, repo_id: str) -> str:
        """Return the shell command for this upload."""
        given = [field.name for field in fields(self) if getattr(self, field.name)]
        flags = [f"--{name.replace('_', '-')}" for name in given]
        return shlex.join(["python", "-m", "mlxq.upload", str(folder), repo_id, *flags])


@dataclass(frozen=True)
class UploadPlan:
    """What an upload does to one repo.

    Attributes:
        is_new: The upload creates the repo.
        parent_commit: The commit that the plan is based on. If the repo changes, the upload fails.
        visibility: Who can download the repo afterwards.
        reason: Why it has that visibility.
        added, replaced, deleted: The files that change. Every other file stays.
        create_pr: The changes go into a pull request.
        command_to_open: For a new repo that is private as a precaution, the command to make it
            public.
        draft: The plan for the repo of the checkpoint's draft head.
        url: The URL of the repo or the pull request, after the upload.
    """

    repo_id: str
    is_new: bool
    parent_commit: str | None
    visibility: Visibility
    reason: str
    added: tuple[str, ...]
    replaced: tuple[str, ...]
    deleted: tuple[str, ...]
    create_pr: bool = False
    command_to_open: str | None = None
    draft: "UploadPlan | None" = None
    url: str | None = None
