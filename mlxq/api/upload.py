"""`upload_model`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxq.publishing.folder import upload_folder
from mlxq.runtime import Progress
from mlxq.runtime.arguments import PathLike, checked_arguments
from mlxq.storage.formats.families import family_members
from mlxq.storage.hub.upload_plan import UploadOptions


@checked_arguments
def upload_model(
    folder: PathLike,
    repo_id: str,
    private: bool = False,
    *,
    source: PathLike | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    public: bool = False,
    force: bool = False,
    create_pr: bool = False,
    text: PathLike | None = None,
    data: PathLike | None = None,
    dry_run: bool = False,
    tasks: str | Sequence[str] | None = None,
    task_limit: int | None = None,
    probes: bool = True,
) -> Any:
    """Upload a checkpoint, so that no reader sees a mix of it and the one that it replaces.

    It sends only the checkpoint's own files, and deletes only the files of the checkpoint that it
    replaces. Your own text in the card is kept. A draft head next to the folder is uploaded to a
    repo with the same name followed by `-mtp`.

    Args:
        folder: The checkpoint's folder, or a family's.
        repo_id: The repo, such as `you/model-4bit`. It is created if it does not exist. Each size
            of a family goes to this name followed by the size, so give `you/model`.
        private, public: Without either, a new repo is public only if the source is.
        source: The model that the checkpoint was converted from. The card then gets a full
            evaluation, apart from what an earlier one has saved.
        probes: Include the probes in that evaluation.
        text, data, tasks, task_limit: What to evaluate on, as for `evaluate_models`.
        force: Upload a model even if its check found it badly damaged or could not run.
        create_pr: Open a pull request instead of changing the repo's files.
        trust_remote_code: Let the source's own Python files run.
        progress: Receives the stages, notes and warnings.
        dry_run: Only plan, and change nothing.

    Returns:
        The URL of the repo or the pull request. A dry run returns its `UploadPlan`. A family gives
        a list of those.

    Raises:
        HubError: The upload would lose or disclose something, or a request failed.
        SourceError: The folder is not a complete checkpoint, or `source` is not its source.
    """
    plans = upload_folder(
        folder,
        repo_id,
        UploadOptions(private, public, force, create_pr),
        progress or Progress(),
        source=source,
        text=text,
        data=data,
        tasks=tasks,
        task_limit=task_limit,
        trust_remote_code=trust_remote_code,
        dry_run=dry_run,
        probes=probes,
    )
    results = [plan if dry_run else plan.url for plan in plans]
    return results if family_members(Path(folder).expanduser()) else results[0]
