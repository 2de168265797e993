"""`--upload-repo`: planned from the headers before a conversion, and carried out after it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.conversion.draft import as_stored
from mlxq.conversion.draft_folder import draft_files
from mlxq.conversion.planning import Planned
from mlxq.conversion.report import model_files
from mlxq.conversion.result import Result
from mlxq.conversion.sizes import Size, leading
from mlxq.evaluation.scoring import evaluation_data
from mlxq.model.arch.drafter import draft_folder
from mlxq.plan.plan import Plan
from mlxq.publishing.card.quality import PLOT
from mlxq.publishing.card_metrics import refuse_scoring_on_calibration, with_evaluations
from mlxq.publishing.outgoing import Content, Outgoing
from mlxq.publishing.sending import Upload, plan_uploads, read_upload, send_uploads
from mlxq.quality.report import Report
from mlxq.runtime import Progress, Silence, SourceError
from mlxq.source.binding import BoundModel
from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.manifest import MANIFEST, Lineage
from mlxq.storage.hub.upload_plan import UploadPlan
from mlxq.storage.output.shards import Layout
from mlxq.tasks.task import EvaluationRequest


def _expected(folder: Path, plan: Plan, files: dict[str, bytes], lineage: Lineage) -> Outgoing:
    """Describe a folder that is not written yet. For most of its files, only the names matter."""
    layout = Layout(plan.stored())
    card = Card.parse(files.pop(CARD).decode())
    unwritten: dict[str, Content] = dict.fromkeys([*layout.sizes, layout.index_name, MANIFEST], b"")
    return Outgoing(folder, {**unwritten, **files}, card, None, lineage, layout.nbytes)


def _expected_upload(planned: Planned, has_plot: bool) -> Upload:
    plan = planned.plan
    reporter = planned.reporter
    lineage = reporter.manifest.lineage
    files = model_files(reporter.opened, plan)
    files |= reporter.files(plan, reporter.report(Result(plan, Silence())))
    if has_plot:
        files[PLOT] = b""
    model = _expected(planned.size.output, plan, files, lineage)
    model = replace(model, weight_bytes=planned.nbytes)  # A budget has not chosen its schemes yet.
    draft = None
    if planned.draft and plan.draft:
        files = draft_files(reporter.opened, planned.draft, plan.draft)
        draft = _expected(draft_folder(planned.size.output), as_stored(plan.draft), files, lineage)
    return Upload(model, draft, planned.size.options.upload_repo or "")


def plan_before_converting(planned: Sequence[Planned], progress: Progress) -> list[UploadPlan]:
    """Plan the uploads before any weights are downloaded, so that a refusal comes early."""
    size = leading([x.size for x in planned])
    options = size.options
    data = evaluation_data(options.text, options.data)
    refuse_scoring_on_calibration(data, size.calibration_path)
    if size.task_request:
        size.task_request.check(planned[0].reporter.opened)
    uploads = [_expected_upload(x, has_plot=size.has_siblings and size.checks) for x in planned]
    return plan_uploads(uploads, size.upload, progress, options.dry_run)


def _evaluated(
    bound: BoundModel, reports: list[Report], size: Size, progress: Progress
) -> list[Report]:
    options = size.options
    is_refused = not options.force and any(report.needs_force for report in reports)
    if not size.evaluates or is_refused or not bound.task.runs_alone:
        return reports
    data = evaluation_data(options.text, options.data)
    request = EvaluationRequest(progress, data, probes=options.probes is not False)
    try:
        return with_evaluations(bound, reports, request, size.task_request)
    except SourceError as error:
        if request.data or options.tasks or not options.force:
            raise SourceError(
                f"{error}; {reports[0].output} is written, and not uploaded. `mlxq upload` sends "
                "it without an evaluation"
            ) from error
        progress.warn(f"The card gets no measured figures: {error}")
        return reports


def upload_converted(
    bound: BoundModel, sizes: Sequence[Size], reports: list[Report], progress: Progress
) -> list[Report]:
    """Evaluate and upload the written checkpoints. Return the reports with their URLs."""
    reports = _evaluated(bound, reports, leading(sizes), progress)
    uploads = [read_upload(size.output, size.options.upload_repo or "", progress) for size in sizes]
    plans = send_uploads(uploads, sizes[0].upload, progress)
    return [replace(x, url=plan.url, upload=plan) for x, plan in zip(reports, plans, strict=True)]
