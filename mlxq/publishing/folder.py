"""Uploading an existing checkpoint from disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.evaluation.scoring import evaluation_data
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.publishing.card_metrics import evaluate_later, open_source_of
from mlxq.publishing.sending import Upload, plan_uploads, read_upload, send_uploads
from mlxq.quality.report import Report
from mlxq.runtime import OptionError, Progress, Silence
from mlxq.runtime.arguments import PathLike
from mlxq.runtime.long_work import long_work
from mlxq.storage.formats.manifest import Lineage
from mlxq.storage.hub.download import repo_name
from mlxq.storage.hub.upload_plan import UploadOptions, UploadPlan
from mlxq.tasks.task import EvaluationRequest


def _also_from(upload: Upload, lineage: Lineage) -> Upload:
    model = replace(upload.model, lineage=upload.model.lineage.with_repos(lineage.repos))
    return replace(upload, model=model)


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
) -> UploadPlan:
    """Upload a folder, and return the plan. `mlxq.upload_model` documents the arguments."""
    repo_id = repo_name(repo_id)
    root = Path(folder).expanduser().absolute()
    request = EvaluationRequest(progress, evaluation_data(text, data))
    harness = TaskRequest.of(tasks, task_limit)
    if (request.data or harness) and source is None:
        raise OptionError("--text, --data and --tasks need --source, the model to compare with")
    upload = read_upload(root, repo_id, progress)
    if source is not None:
        report = Report.load(root)
        opened = open_source_of(report, source, trust_remote_code, progress)
        if harness:
            harness.check(opened)
        upload = _also_from(upload, opened.lineage())
        if not dry_run:
            plan_uploads([upload], options, Silence(), dry_run=False)
            evaluate_later(opened, report, request, harness)
            upload = _also_from(read_upload(root, repo_id, Silence()), opened.lineage())
    elif upload.model.report and not upload.model.report.evaluation:
        progress.note("The card has no measured figures; --source SOURCE would add them.")
    if dry_run:
        return plan_uploads([upload], options, progress, dry_run=True)[0]
    return send_uploads([upload], options, progress)[0]
