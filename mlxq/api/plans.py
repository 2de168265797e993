"""From a conversion's options to its plan, from headers alone."""

from dataclasses import replace

import mlx.core as mx

from mlxq.api.draft import is_for_draft, plan_draft
from mlxq.api.job import Job
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.arch.advice import mixed_schemes
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.nn._modules import weighted_layers
from mlxq.output.shards import Layout
from mlxq.plan.plan import Plan
from mlxq.plan.planner import make_plan
from mlxq.plan.precision import stored_dtype
from mlxq.plan.request import Advice, Repacking, Request
from mlxq.runtime import OptionError, SourceError, some_of
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.names import natural_key

_NOTABLE_BITS = 0.25


def refuse_early(opened: OpenModel, options: ConvertOptions) -> None:
    """All that the config alone rules out, so that no weights are downloaded in vain."""
    source_format, may_round = opened.source.format, options.requantize or options.stays_float
    if source_format == MLX and not may_round:
        raise SourceError(
            f"{opened.folder} is already quantized, and quantizing it again adds to its loss; "
            "convert the float model, or pass --requantize or --dequantize"
        )
    if source_format and not may_round and (options.has_budget or options.adapter):
        flag = "--adapter" if options.adapter else "a size budget"
        raise OptionError(f"{flag} rounds a {source_format} source again; pass --requantize")
    if options.distill and not opened.task.distills:
        raise OptionError("--distill compares logits, and this model gives none")
    if source_format is None and options.dequantize and not opened.source.is_encoded:
        raise OptionError(f"{opened.folder} is not quantized, so there is nothing to --dequantize")
    for scheme in filter(None, [options.scheme, *(rule.scheme for rule in options.rules)]):
        opened.task.check_scheme(scheme)
    if rules := [rule for rule in options.rules if not is_for_draft(rule)]:
        # Whether there is a head of its own may depend on the tensors.
        paths = sorted({*weighted_layers(opened.architecture.build()), "lm_head"}, key=natural_key)
        for rule in rules:
            rule.matching(paths)


def repacks(opened: OpenModel, options: ConvertOptions) -> bool:
    is_foreign = opened.source.format not in (None, MLX) and not opened.runs_packed
    return is_foreign and not (options.has_budget or options.stays_float)


def narrows(job: Job) -> bool:
    """Whether the source has no 16-bit type of its own, so that one must be chosen."""
    asked = job.options.dtype or job.options.dequantize
    return not asked and stored_dtype(job.opened.model.tensors.values()) == mx.float32


def _request(job: Job) -> Request:
    options, model, scheme = job.options, job.opened.model, job.options.scheme
    dtype = FLOATS.get(dtype_name(options.dtype)) or stored_dtype(model.tensors.values())
    presets, repacking = {}, None
    if name := options.quant_predicate:
        mixed = mixed_schemes(name, model.module, model.layers, scheme.group_size)
        presets = {path: Advice(own, name * (own != scheme)) for path, own in mixed.items()}
    if repacks(job.opened, options):
        asked = scheme if options.recipe else options
        sizes = asked.bits, asked.group_size
        names_a_mode = bool(options.mode or options.recipe)
        repacking = Repacking(options.names_a_scheme, *sizes, options.requantize, names_a_mode)
    dtype = mx.float16 if narrows(job) else dtype
    return Request(
        None if options.stays_float else scheme, options.rules, dtype, presets, repacking
    )


def with_draft(job: Job, plan: Plan) -> Plan:
    if job.draft is None:
        return plan
    halves = stored_dtype(job.opened.model.tensors.values()) != mx.float32
    draft = plan_draft(job.draft, replace(_request(job), dtype=plan.dtype), halves)
    return replace(plan, draft=draft)


def _tell_of_costly_advice(job: Job, plan: Plan, request: Request) -> None:
    costly = [path for path, advice in job.inventory.advice.items() if advice.costly]
    if not costly or request.repacking or not (request.scheme and request.scheme.is_integer):
        return
    plain = make_plan(job.inventory.without_costly_advice(), request)
    size, least = (8 * Layout(each.stored()).nbytes / each.parameters for each in (plan, plain))
    if size > least + _NOTABLE_BITS:
        bits = request.scheme.bits
        kept = some_of([path for path in costly if plan.layers[path] != plain.layers[path]])
        job.progress.note(
            f"The architecture protects {kept}, as in mlx_lm.convert, so {bits} bits cost "
            f"{size:.2f} bits per weight. In place of --bits, --target-bpw {size:.2f} spends as "
            f"much where it measures the most need, and --target-bpw {least:.2f} is smaller."
        )


def plan_from_headers(job: Job) -> Plan:
    options, progress = job.options, job.progress
    request = _request(job)
    rules = [rule for rule in request.rules if not is_for_draft(rule)]
    plan = make_plan(job.inventory, request := replace(request, rules=rules))
    _tell_of_costly_advice(job, plan, request)
    plan = with_draft(job, plan)
    if plan.draft:
        progress.note(f"Keeping the draft head in {job.draft_folder}, for mlx-vlm's --draft-model.")
    if dropped := job.dropped:
        progress.note(f"Dropping tensors that the model does not use: {some_of(dropped)}.")
    if options.bits and options.stays_float and job.opened.source.format:
        progress.warn("The source is quantized, and 16 bits do not bring back what it has lost.")
    if not plan.solved and (options.method or options.calibration):
        progress.warn("The source's codes are kept, so no method has anything to solve.")
    if options.dry_run and narrows(job):
        progress.note("The source is float32: it becomes float16, or bfloat16 if it must.")
    return plan
