"""Writing a draft head into a folder beside the checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from mlxq.api.checkpoint import Sink, written_layers
from mlxq.api.draft import as_stored
from mlxq.api.job import Job
from mlxq.api.verification import verify_tensors
from mlxq.arch.drafter import DRAFT, load_stock_drafter
from mlxq.arch.result_config import result_config
from mlxq.formats.companions import LICENCE_PATTERNS, matches
from mlxq.formats.source import CONFIG
from mlxq.formats.text import json_bytes
from mlxq.hub.card import CARD, draft_card
from mlxq.methods.driver import by_layer, planned_tensors, solve_plan
from mlxq.methods.method import Workplace
from mlxq.methods.statistics import Statistics
from mlxq.methods.table import PLAIN, USUAL
from mlxq.output.files import write_files
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage, staging
from mlxq.plan.plan import Plan
from mlxq.quality.layers import layer_errors
from mlxq.quality.report import LayerReport, layer_reports


@contextmanager
def stage_beside(job: Job, plan: Plan) -> Iterator[Stage | None]:
    """Stage the head's folder. None without a head, and on a rank that only helps."""
    if not (plan.draft and job.ranks.leads):
        yield None
        return
    inputs = [job.opened.source.location, *job.options.input_paths]
    with staging(job.draft_folder, inputs, job.options.overwrite) as stage:
        stage.begin()
        yield stage


def _card_and_licence(job: Job) -> dict[str, bytes]:
    """The head is published apart from its model, under the same terms."""
    opened = job.opened
    card = draft_card(opened.folder.repo_id or opened.source.name, opened.card_metadata)
    files = opened.source.companions()
    licences = {name: files[name] for name in files if matches(name, LICENCE_PATTERNS)}
    return licences | {CARD: card.encode(errors="replace")}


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
    config = result_config(architecture.config, model.layers, plan)
    write_files(folder, _card_and_licence(job) | {CONFIG: json_bytes(config)})
    written = written_layers(folder, plan)
    meant |= {f"{path}.weight": layer for path, layer in written.items()}
    verify_tensors(lambda path, _: load_stock_drafter(path), architecture, folder, meant, progress)
    sources = by_layer(model.tensors, plan)
    errors = layer_errors(sources, written, {}, job.options.exact_errors, progress)
    return layer_reports(whole.draft, {DRAFT + path: error for path, error in errors.items()})
