"""What a conversion's stages usually take: their time, and their passes over the source."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import mlx.core as mx

from mlxq.calibration.head import HEAD_TOKENS
from mlxq.calibration.statistics import PASS_TOKENS
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.planning import narrows
from mlxq.methods.gptq.sequential import tied_stride
from mlxq.plan.plan import Plan
from mlxq.runtime.clock import StageEstimate
from mlxq.source.open_model import OpenModel
from mlxq.tasks.text import SHORT_TOKENS, full_tokens

# Seconds for a billion weights on two CPU cores: to read them, and to take one token through them.
_READ_SECONDS = 2.0
_TOKEN_SECONDS = 0.012
# The same for the default's error feedback in an output head.
_HEAD_SECONDS = 140
_LAYERS_TRIED_A_SECOND = 60
# The tokens of each kind of pass.
_BUILT_IN_TOKENS = 512
_SENSITIVITY_TOKENS = 1024
_CHECK_TOKENS = 192
_SCORED_TOKENS = 4096
_PROBED_TOKENS = 6144
_DISTILL_STEP_TOKENS = 1024
# A backward pass reads a weight twice. A distillation validates five times, in two steps each.
_SENSITIVITY_PASSES = 4
_VALIDATION_PASSES = 10
_EVALUATION_GROUPS = 4


def _tied_width(opened: OpenModel, plan: Plan) -> int:
    """Return the width of a solved embedding that is the head too, or 0 if there is none."""
    if any(path.endswith("lm_head") for path in plan.layers):
        return 0
    tables = opened.model.embeddings & plan.solved.keys()
    return max((opened.model.weight(path).width for path in tables), default=0)


def _head_size(opened: OpenModel, plan: Plan) -> int:
    """Return about how many weights the output head has: as many as the largest embedding."""
    tables = opened.model.embeddings & plan.solved.keys() if opened.task.distills else ()
    return max((opened.model.weight(path).size for path in tables), default=0)


def _takes_one_pass(opened: OpenModel, options: ConvertOptions) -> bool:
    needs_all_first = options.has_budget or options.statistics or narrows(opened, options)
    return options.calibrates and not options.chosen_method.sequential and not needs_all_first


def source_passes(opened: OpenModel, plans: Sequence[Plan], options: ConvertOptions) -> int:
    """Return about how often a conversion reads its source."""
    method = options.chosen_method
    checks = options.has_smoke_check(len(plans))
    samples_text = options.calibration is None and opened.task.distills
    passes = len(plans) if method.sequential else 1
    if narrows(opened, options):
        passes += 2
    elif plans[0].dtype == mx.float16 and (checks or options.must_run_the_model or options.dtype):
        passes += 1
    if not method.sequential:
        passes += math.ceil((options.calibration_tokens or 1) / PASS_TOKENS) - 1
    if not _takes_one_pass(opened, options):
        passes += options.calibrates or options.must_run_the_model
        passes += checks
    if method.sequential:
        passes += samples_text
        passes += len(plans) if _tied_width(opened, plans[0]) else 0
        passes += len(plans) if checks and method.may_be_worse_than_rounding else 0
    if options.has_budget:
        passes += _SENSITIVITY_PASSES + method.sequential
    if options.tokens_to_distill:
        steps = math.ceil(options.tokens_to_distill / _DISTILL_STEP_TOKENS)
        passes += samples_text + len(plans) * (steps + _VALIDATION_PASSES)
    if options.exact_errors:
        passes += len(plans)
    if options.upload_repo and options.check is not False:
        passes += (_EVALUATION_GROUPS + opened.task.distills) * (1 + len(plans))
    return passes


def _stages(
    opened: OpenModel, plans: Sequence[Plan], options: ConvertOptions
) -> Iterator[StageEstimate]:
    fullest = max(plans, key=lambda plan: len(plan.solved))
    method = options.chosen_method
    samples_text = options.calibration is None and opened.task.distills
    distill_tokens = options.tokens_to_distill or 0
    hessian_tokens = 0
    if "batches" in method.needs:
        hessian_tokens = full_tokens(options.calibration_tokens, distill_tokens, method.tokens)

    def passes(name: str, count: float, tokens: int) -> StageEstimate:
        """Estimate a stage that costs as much as `count` forward passes over so many tokens."""
        billions = fullest.parameters / 1e9
        return StageEstimate(name, count * billions * (_READ_SECONDS + _TOKEN_SECONDS * tokens))

    along = 0.0  # The seconds of a float pass that goes along with the quantizing.
    if options.calibrates or options.must_run_the_model:
        is_short = options.calibration is None or method.sequential
        built_in = HEAD_TOKENS if "hessians" in method.needs else _BUILT_IN_TOKENS
        calibration = passes("Calibrating", 1, built_in if is_short else SHORT_TOKENS)
        if _takes_one_pass(opened, options):
            along = calibration.seconds
            calibration = replace(calibration, seconds=0)
        yield calibration
    if samples_text and hessian_tokens:
        yield passes("Sampling text", 1.5, hessian_tokens)
    if options.has_budget:
        yield passes("Measuring sensitivity", 6, _SENSITIVITY_TOKENS)
        yield StageEstimate("Trying widths", len(fullest.solved) / _LAYERS_TRIED_A_SECOND)

    sizes = [sum(opened.model.weight(path).size for path in plan.solved) for plan in plans]
    if not method.sequential:  # All the plans share one pass.
        sizes = [sum(sizes)]
    for size in sizes:
        if hessian_tokens and (width := _tied_width(opened, fullest)):
            observed_tokens = hessian_tokens // tied_stride(width, hessian_tokens)
            yield passes("Observing inputs", 1, observed_tokens)
        if size:
            seconds = size / 1e9 * (method.seconds + 4 * _TOKEN_SECONDS * hessian_tokens)
            if "hessians" in method.needs:
                seconds += len(plans) * _head_size(opened, fullest) / 1e9 * _HEAD_SECONDS
            yield StageEstimate("Quantizing", seconds + along, size)

    if options.distill:
        if samples_text:
            yield passes("Sampling text", 1.5, distill_tokens)
        for _ in plans:
            yield passes("Distilling", 7, distill_tokens)
    if options.has_smoke_check(len(plans)):
        yield passes("Comparing predictions", 1 + len(plans), _CHECK_TOKENS)
    if options.upload_repo and options.check is not False:
        yield passes("Comparing predictions", 1 + 2 * len(plans), _SCORED_TOKENS)
        if opened.task.distills:
            yield passes("Probing the source", 1, _PROBED_TOKENS)
            yield passes("Probing", 2 * len(plans), _PROBED_TOKENS)


def forecast(
    opened: OpenModel, plans: Sequence[Plan], options: ConvertOptions
) -> list[StageEstimate]:
    """Return the stages that the conversion will announce, in their order."""
    return list(_stages(opened, plans, options))
