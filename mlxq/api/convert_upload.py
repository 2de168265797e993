"""`--upload-repo`: planned from the headers before a conversion, and carried out after it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.api.card_figures import refuse_scoring_on_calibration, with_evaluations
from mlxq.api.draft import as_stored
from mlxq.api.draft_files import draft_files
from mlxq.api.evaluate import scoring_data
from mlxq.api.job import Job
from mlxq.api.publishing import Upload, plan_uploads, read_upload, send_uploads
from mlxq.api.reports import make_report, model_files, report_files
from mlxq.api.start import first_plan
from mlxq.formats.cards.card import CARD, Card
from mlxq.formats.manifest import MANIFEST
from mlxq.hub.card_quality import PLOT
from mlxq.hub.outgoing import Content, Outgoing
from mlxq.output.shards import Layout
from mlxq.plan.plan import Plan
from mlxq.plan.upload import UploadPlan
from mlxq.quality.report import Report
from mlxq.runtime import Progress, Silence, SourceError
from mlxq.tasks.task import Scoring


def _expected(job: Job, plan: Plan, folder: Path, files: dict[str, bytes]) -> Outgoing:
    """Return a folder that is not written yet. Of most of its files, only the names count."""
    layout, card = Layout(plan.stored()), Card.parse(files.pop(CARD).decode())
    contents: dict[str, Content] = dict.fromkeys([*layout.sizes, layout.index_name, MANIFEST], b"")
    return Outgoing(folder, {**contents, **files}, card, None, job.manifest.lineage)


def _expected_upload(job: Job, plan: Plan, has_plot: bool) -> Upload:
    files = model_files(job, plan) | report_files(job, plan, make_report(job, plan))
    model = _expected(job, plan, job.output, files | ({PLOT: b""} if has_plot else {}))
    draft = None
    if plan.draft:
        draft = _expected(job, as_stored(plan.draft), job.draft_folder, draft_files(job, plan))
    return Upload(model, draft, job.options.upload_repo or "")


def plan_before_converting(jobs: Sequence[Job], progress: Progress) -> list[UploadPlan]:
    """Refuse all that is known to be refused, before any weight is downloaded."""
    options, opened = jobs[0].options, jobs[0].opened.twin()
    refuse_scoring_on_calibration(scoring_data(options.text, options.data), options.calibration)
    planned = [first_plan(replace(job, opened=opened, progress=Silence())) for job in jobs]
    has_plot = len(jobs) > 1 and options.check is not False
    uploads = [_expected_upload(job, plan, has_plot) for job, plan in planned]
    return plan_uploads(uploads, options._upload, progress, options.dry_run)


def _evaluated(job: Job, reports: list[Report], progress: Progress) -> list[Report]:
    options = job.options
    is_refused = not options.force and any(report.is_damaged for report in reports)
    if options.check is False or is_refused:
        return reports
    scoring = Scoring(progress, scoring_data(options.text, options.data))
    try:
        return with_evaluations(job.opened, reports, scoring)
    except SourceError as error:
        if scoring.data:
            raise SourceError(f"{error}; {job.output} is written, and not uploaded") from error
        progress.warn(f"The card gets no measured figures: {error}")
        return reports


def upload_converted(
    jobs: Sequence[Job], reports: list[Report], progress: Progress
) -> list[Report]:
    reports = _evaluated(jobs[0], reports, progress)
    uploads = [read_upload(job.output, job.options.upload_repo or "", progress) for job in jobs]
    plans = send_uploads(uploads, jobs[0].options._upload, progress)
    return [replace(x, url=plan.url, upload=plan) for x, plan in zip(reports, plans, strict=True)]
