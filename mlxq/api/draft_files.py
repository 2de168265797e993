"""Writing a draft head into a folder beside the checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from mlxq.api.checkpoint import Sink, written_layers
from mlxq.api.draft import as_stored
from mlxq.api.job import Job
from mlxq.api.verification import verify_tensors
from mlxq.arch.drafter import DRAFT, load_stock_drafter
from mlxq.arch.result_config import result_config
from mlxq.formats.cards.card import CARD
from mlxq.formats.companions import LICENCE_PATTERNS, matches
from mlxq.formats.folder import Folder
from mlxq.formats.local_paths import without_local_paths
from mlxq.formats.manifest import read_manifest
from mlxq.formats.source import CONFIG
from mlxq.formats.text import json_bytes
from mlxq.hub.card import draft_card
from mlxq.methods.driver import by_layer, planned_tensors, solve_plan
from mlxq.methods.method import Workplace
from mlxq.methods.statistics import Statistics
from mlxq.methods.table import PLAIN, USUAL
from mlxq.output.files import write_files
from mlxq.output.overwriting import check_output
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage, staging
from mlxq.output.swapping import root_for
from mlxq.plan.plan import Plan
from mlxq.quality.layers import layer_errors
from mlxq.quality.report import LayerReport, Report, layer_reports
from mlxq.runtime import SourceError


def _has_stale_head(job: Job) -> bool:
    """Whether the checkpoint that this job replaces has a draft head of mlxq's beside it."""
    if not job.options.overwrite:
        return False
    if not job.draft_folder.is_dir():
        return root_for(job.draft_folder).exists()  # Its removal was cut off.
    with suppress(SourceError):
        if manifest := read_manifest(Folder(job.draft_folder)):
            return manifest.is_draft_head
        return Report.load(job.output).settings.get("draft") == "beside"
    return False


def check_beside(job: Job, plan: Plan) -> None:
    """Refuse what `stage_beside` would."""
    if job.ranks.leads and (plan.draft or _has_stale_head(job)):
        check_output(job.draft_folder, [], job.options.overwrite, keeps_card=bool(plan.draft))


@contextmanager
def stage_beside(job: Job, plan: Plan) -> Iterator[Stage | None]:
    """Stage the head's folder, or the removal of a stale one. None if there is neither to do."""
    if not job.ranks.leads or not (plan.draft or _has_stale_head(job)):
        yield None
        return
    inputs = [job.opened.source.location, *job.options.input_paths]
    with staging(job.draft_folder, inputs, job.options.overwrite, removes=not plan.draft) as stage:
        if plan.draft:
            stage.begin()
        yield stage


def draft_files(job: Job, whole: Plan) -> dict[str, bytes]:
    """Return all but the head's shards. It is published apart from its model, on the same terms."""
    assert job.draft and whole.draft
    opened = job.opened
    config = result_config(
        job.draft.architecture.config, job.draft.model.layers, as_stored(whole.draft)
    )
    card = draft_card(opened.folder.repo_id or opened.source.name, opened.inherited)
    companions = opened.source.companions()
    files = {name: companions[name] for name in companions if matches(name, LICENCE_PATTERNS)}
    return without_local_paths(files | {CARD: card.to_bytes(), CONFIG: json_bytes(config)})


def write_draft(job: Job, whole: Plan, folder: Path) -> list[LayerReport]:
    """It only proposes tokens, so it is searched without calibration. Returns its layers."""
    assert job.draft and whole.draft
    architecture, model, progress = job.draft.architecture, job.draft.model, job.progress
    plan = as_stored(whole.draft)
    meant, method = planned_tensors(model, plan), USUAL if job.method.needs else PLAIN
    with open_shards(folder, Layout(plan.stored())) as writer:
        sink = Sink(writer, plan, progress)
        pieces = solve_plan(model, plan, method, Statistics(), Workplace(progress))
        for values in chain(sink.copy(sink.copied(meant)), sink.write(pieces)):
            progress.advance(values)
    write_files(folder, draft_files(job, whole))
    written = written_layers(folder, plan)
    meant |= {f"{path}.weight": layer for path, layer in written.items()}
    verify_tensors(lambda path, _: load_stock_drafter(path), architecture, folder, meant, progress)
    sources = by_layer(model.tensors, plan)
    errors = layer_errors(sources, written, {}, job.options.exact_errors, progress)
    return layer_reports(whole.draft, {DRAFT + path: error for path, error in errors.items()})
