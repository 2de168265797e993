"""Writing a draft head into the staged checkpoint, or into a folder beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from mlxq.api.checkpoint import Sink, written_layers
from mlxq.api.job import Job
from mlxq.api.verification import verify_tensors
from mlxq.arch.drafter import DRAFT, load_stock_drafter
from mlxq.arch.result_config import result_config
from mlxq.formats.source import CONFIG
from mlxq.formats.text import json_bytes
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
    """For a head that needs a folder of its own."""
    if not (plan.draft and job.ranks.leads) or plan.holds_draft:
        yield None
        return
    inputs = [job.opened.source.location, *job.options.input_paths]
    with staging(job.draft_folder, inputs, job.options.overwrite) as stage:
        stage.begin()
        stage.check_space(Layout(plan.draft.stored()).nbytes)
        yield stage


def write_draft(job: Job, whole: Plan, folder: Path) -> list[LayerReport]:
    """It only proposes tokens, so it is searched without calibration. Returns its layers."""
    if not (job.draft and whole.draft):
        return []
    draft, progress, prefix = job.draft, job.progress, DRAFT * whole.holds_draft
    plan = whole.draft.renamed(lambda name: prefix + name.removeprefix(DRAFT))
    model = replace(draft.model, tensors={prefix + k: t for k, t in draft.model.tensors.items()})
    meant, method = planned_tensors(model, plan), USUAL if job.method.needs else PLAIN
    with open_shards(folder, Layout((whole if prefix else plan).stored())) as writer:
        sink = Sink(writer, plan, progress)
        pieces = solve_plan(model, plan, method, Statistics(), Workplace(progress))
        for values in chain(sink.copy(sink.copied(meant)), sink.write(pieces)):
            progress.advance(values)
    if not prefix:
        config = result_config(draft.architecture.config, draft.model.layers, plan)
        write_files(folder, {CONFIG: json_bytes(config)})
    written = written_layers(folder, plan)
    meant |= {f"{path}.weight": layer for path, layer in written.items()}
    load = lambda path, _: load_stock_drafter(path, prefix)  # noqa: E731
    verify_tensors(load, draft.architecture, folder, meant, progress)
    errors = layer_errors(
        by_layer(model.tensors, plan), written, {}, job.options.exact_errors, progress
    )
    named = {DRAFT + path.removeprefix(prefix): error for path, error in errors.items()}
    return layer_reports(whole.draft, named)
