"""Everything in a checkpoint that is not a weight: config, tokenizer, report and card."""

from dataclasses import replace
from typing import Any

from mlxq.api.fit import fit_of, memory_by_context
from mlxq.api.job import Job
from mlxq.arch.advice import tower_layers
from mlxq.arch.opening import PROCESSOR, TEMPLATE, TOKENIZER
from mlxq.arch.result_config import result_config
from mlxq.engine.layers import parts_of
from mlxq.formats.cards.card import CARD
from mlxq.formats.checkpoint_files import with_files
from mlxq.formats.local_paths import without_local_paths
from mlxq.formats.recipe import RECIPE
from mlxq.formats.source import CONFIG, REPORT
from mlxq.formats.text import json_bytes
from mlxq.hub.card import model_card
from mlxq.output.files import recipe_bytes
from mlxq.output.shards import Layout
from mlxq.plan.plan import Plan
from mlxq.quality.report import Report, figure, layer_reports

# For what distillation, several ranks or another kind of check add to the report and the card,
# and for what the evaluation of an upload adds.
_SPARE_BYTES, _EVALUATION_BYTES = 300, 1500


def make_report(job: Job, plan: Plan, **findings: Any) -> Report:
    """`findings` are the fields that the stages returned. Without any, it is the plan's alone."""
    opened, source = job.opened, job.opened.source
    return Report(
        source=source.folder.repo_id or source.name,
        source_commit=source.folder.commit,
        task=opened.task.name,
        settings=job.settings(plan),
        parameters=plan.parameters,
        source_bytes=source.nbytes,
        output_bytes=Layout(plan.stored()).nbytes,
        layers=findings.pop("layers", None)
        or [x for p in (plan, plan.draft) if p for x in layer_reports(p, {})],
        dropped=job.dropped,
        output=job.output if job.ranks.leads else None,
        notes=job.progress.notes,
        warnings=job.progress.warnings,
        library=opened.task.library,
        command=opened.task.command,
        fit=None if job.options.fit is None else fit_of(job, plan),
        memory=memory_by_context(job, plan),
        **findings,
    )


def side_by_side(reports: list[Report], names: list[str]) -> list[Report]:
    """Each with the table of them all, if there are several."""
    sizes: list[dict[str, Any]] = [
        {"name": name, "bytes": x.output_bytes, "bpw": figure(x.bits_per_weight)}
        | {"memory": x.memory, "check": x.check, "evaluation": x.evaluation}
        for name, x in zip(names, reports, strict=True)
    ]
    sizes.sort(key=lambda size: size["bytes"])
    return [replace(report, sizes=sizes) for report in reports] if reports[1:] else reports


def model_files(job: Job, plan: Plan) -> dict[str, bytes]:
    """What a loader needs beside the shards."""
    opened = job.opened
    config = result_config(opened.float_config, opened.model.layers, plan)
    return without_local_paths(opened.task.origin.companions() | {CONFIG: json_bytes(config)})


def report_files(job: Job, plan: Plan, report: Report) -> dict[str, bytes]:
    opened, options = job.opened, job.options
    name = options.upload_repo or job.output.name
    base_model = options.base_model or opened.folder.repo_id
    card = model_card(report, name, opened.task.usage, opened.inherited, base_model)
    files = {REPORT: report.to_json(), CARD: card.to_bytes()}
    has_recipe = options.has_budget or options.recipe
    return files | ({RECIPE: recipe_bytes(plan, job.method.name)} if has_recipe else {})


def most_other_bytes(job: Job, plan: Plan) -> int:
    """An upper bound for all the files but the shards, with every figure at its longest."""
    long, module = -1.2345e-10, job.opened.model.module
    errors: dict[str, Any] = dict.fromkeys(("mse", "rmse", "max_error"), long)
    errors |= dict.fromkeys(("sqnr_db", "weighted_sqnr_db"), -12.345)
    check: dict[str, Any] = dict.fromkeys(("kl", "top1", "source_ppl"), long)
    check |= {"source_works": False, "tokens": 10**4, "damaged": True}
    towers = tower_layers(module, plan.layers)
    if unmeasured := parts_of(plan.quantized.keys() & towers, plan.layers.keys() - towers):
        check["unmeasured"] = unmeasured
    layers = [replace(x, **errors, rows_measured=10**5) for x in make_report(job, plan).layers]
    verified = dict.fromkeys(("source", "result"), 10**5)
    found = {"layers": layers, "errors_from": "sample", "check": check, "verified": verified}
    report = make_report(job, plan, **found, opened=[TOKENIZER, PROCESSOR, TEMPLATE])
    files = model_files(job, plan) | report_files(job, plan, report)
    layout = Layout(plan.stored())
    files[layout.index_name] = layout.index()
    manifest = with_files(job.manifest, [*files, *layout.sizes], files.__getitem__)
    spare = _SPARE_BYTES + _EVALUATION_BYTES * bool(job.options.upload_repo)
    return sum(map(len, files.values())) + len(manifest.to_bytes()) + spare
