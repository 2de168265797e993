"""Publishing a checkpoint that lies on disk."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.api.card_figures import evaluate_later, open_source_of
from mlxq.api.evaluate import scoring_data
from mlxq.api.options import PathLike
from mlxq.api.publishing import Upload, plan_uploads, read_upload, send_uploads
from mlxq.formats.manifest import Lineage
from mlxq.hub.download import repo_name
from mlxq.plan.upload import UploadOptions, UploadPlan
from mlxq.quality.report import Report
from mlxq.runtime import OptionError, Progress, Silence
from mlxq.runtime.long_work import long_work
from mlxq.tasks.task import Scoring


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
    trust_remote_code: bool,
    dry_run: bool,
) -> UploadPlan:
    """As `upload_model`, but it always returns the plan."""
    repo_id, root = repo_name(repo_id), Path(folder).expanduser().absolute()
    scoring = Scoring(progress, scoring_data(text, data))
    if scoring.data and source is None:
        raise OptionError("--text and --data need --source, the model to compare with")
    upload = read_upload(root, repo_id, progress)
    if source is not None:
        report = Report.load(root)
        opened = open_source_of(report, source, trust_remote_code, progress)
        upload = _also_from(upload, opened.lineage)
        if not dry_run:
            plan_uploads([upload], options, Silence(), dry_run=False)
            evaluate_later(opened, report, scoring)
            upload = _also_from(read_upload(root, repo_id, Silence()), opened.lineage)
    elif upload.model.report and not upload.model.report.evaluation:
        progress.note("The card has no measured figures; --source SOURCE would add them.")
    if dry_run:
        return plan_uploads([upload], options, progress, dry_run=True)[0]
    return send_uploads([upload], options, progress)[0]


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
) -> Any:
    """Upload a checkpoint in one commit, and return the URL of the repo or the pull request.

    It sends the checkpoint's own files, and deletes only those of the checkpoint that it replaces.
    Text that a person wrote in the card stays. A draft head beside the folder goes to a repo with
    `-mtp` after this one's name.

    Args:
        private, public: Without either, a new repo is public only if the source is.
        source: The model that it was converted from. The card then gets a proper evaluation.
        text, data: What to evaluate on, as for `evaluate_models`.
        force: Upload a model that its check found badly damaged.
        create_pr: Open a pull request, and leave the repo's files as they are.
        dry_run: Change nothing, and return the `UploadPlan` in place of the URL.
    """
    plan = upload_folder(
        folder,
        repo_id,
        UploadOptions(private, public, force, create_pr),
        progress or Progress(),
        source=source,
        text=text,
        data=data,
        trust_remote_code=trust_remote_code,
        dry_run=dry_run,
    )
    return plan if dry_run else plan.url
