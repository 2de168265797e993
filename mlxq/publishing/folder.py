"""Uploading an existing checkpoint or family from disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.evaluation.scoring import evaluation_data
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.publishing.card_metrics import evaluate_later, open_source_of
from mlxq.publishing.sending import Upload, plan_uploads, read_upload, send_uploads
from mlxq.quality.report import Report
from mlxq.runtime import OptionError, Progress, Silence, some_of
from mlxq.runtime.arguments import PathLike
from mlxq.runtime.clock import TimeEstimator
from mlxq.runtime.long_work import long_work
from mlxq.storage.formats.families import SIZE_SUFFIX, family_members
from mlxq.storage.formats.manifest import Lineage
from mlxq.storage.hub.addresses import repo_name
from mlxq.storage.hub.upload_plan import UploadOptions, UploadPlan
from mlxq.tasks.task import EvaluationRequest


def _also_from(upload: Upload, lineage: Lineage) -> Upload:
    model = replace(upload.model, lineage=upload.model.lineage.with_repos(lineage.repos))
    return replace(upload, model=model)


def _repos(folder: Path, repo_id: str) -> dict[Path, str]:
    """Return the repo of a checkpoint, or that of each size in a family's folder."""
    members = family_members(folder)
    if not members:
        return {folder: repo_id}
    models = {SIZE_SUFFIX.sub("", member.name) for member in members}
    if len(models) > 1:
        raise OptionError(
            f"{folder} holds sizes of several models ({some_of(sorted(models))}); upload each "
            "checkpoint separately, or move each family to its own folder"
        )
    [model] = models
    return {member: repo_id + member.name.removeprefix(model) for member in members}


@long_work()
def upload_folder(
    folder: PathLike,
    repo_id: str,
    options: UploadOptions,
    progress: Progress,
    *,
    source: PathLike | None,
    text: PathLike | None,
    data: PathLike | None,
    tasks: str | Sequence[str] | None,
    task_limit: int | None,
    trust_remote_code: bool,
    dry_run: bool,
    probes: bool | None,
) -> list[UploadPlan]:
    """Upload a checkpoint or a family. `mlxq.upload_model` documents the arguments."""
    progress = TimeEstimator(progress)
    repos = _repos(Path(folder).expanduser().absolute(), repo_name(repo_id))
    request = EvaluationRequest(progress, evaluation_data(text, data), probes=probes is not False)
    harness = TaskRequest.of(tasks, task_limit)
    if (request.data or harness) and source is None:
        raise OptionError("--text, --data and --tasks need --source, the model to compare with")
    uploads = [read_upload(root, repo, progress) for root, repo in repos.items()]
    if source is not None:
        reports = list(map(Report.load, repos))
        opened = open_source_of(reports[0], source, trust_remote_code, progress)
        if harness:
            harness.check(opened)
        uploads = [_also_from(upload, opened.lineage()) for upload in uploads]
        if not dry_run:
            plan_uploads(uploads, options, progress, dry_run=False)
            evaluate_later(opened, reports, request, harness)
            again = (read_upload(root, repo, Silence()) for root, repo in repos.items())
            uploads = [_also_from(upload, opened.lineage()) for upload in again]
    elif any(x.model.report and not x.model.report.evaluation for x in uploads):
        progress.note("The card has no measured figures; --source SOURCE would add them.")
    if dry_run:
        return plan_uploads(uploads, options, progress, dry_run=True)
    return send_uploads(uploads, options, progress)
