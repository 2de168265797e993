"""How long a conversion's stages usually take. Only their proportions matter for long."""

from collections.abc import Iterator, Sequence

from mlxq.pipeline.open_model import OpenModel
from mlxq.pipeline.options import ConvertOptions
from mlxq.plan.plan import Plan
from mlxq.runtime.clock import StageEstimate
from mlxq.tasks.text import SHORT_TOKENS, full_tokens

# Seconds for a billion weights on two CPU cores: to read them, and to take one token through them.
_READ_SECONDS = 2.0
_TOKEN_SECONDS = 0.012
_LAYERS_TRIED_A_SECOND = 60
# The tokens of each kind of pass.
_BUILT_IN_TOKENS = 512
_SENSITIVITY_TOKENS = 1024
_CHECK_TOKENS = 192
_SCORED_TOKENS = 4096


def _has_tied_embedding(opened: OpenModel, plan: Plan) -> bool:
    has_head = any(path.endswith("lm_head") for path in plan.layers)
    return not has_head and any(path in plan.solved for path in opened.model.embeddings)


def _stages(
    opened: OpenModel, plans: Sequence[Plan], options: ConvertOptions
) -> Iterator[StageEstimate]:
    fullest = max(plans, key=lambda plan: len(plan.solved))
    method = options.chosen_method
    samples_text = options.calibration is None and opened.task.distills
    distill_tokens = options.tokens_to_distill or 0
    hessian_tokens = 0
    if "batches" in method.needs:
        hessian_tokens = full_tokens(options.calibration_tokens, distill_tokens)

    def passes(name: str, count: float, tokens: int) -> StageEstimate:
        """Estimate a stage that costs as much as `count` forward passes over so many tokens."""
        billions = fullest.parameters / 1e9
        return StageEstimate(name, count * billions * (_READ_SECONDS + _TOKEN_SECONDS * tokens))

    if options.calibrates or options.must_run_the_model:
        is_short = options.calibration is None or method.sequential
        yield passes("Calibrating", 1, _BUILT_IN_TOKENS if is_short else SHORT_TOKENS)
    if samples_text and hessian_tokens:
        yield passes("Sampling text", 1.5, hessian_tokens)
    if options.has_budget:
        yield passes("Measuring sensitivity", 6, _SENSITIVITY_TOKENS)
        if hessian_tokens:
            yield passes("Measuring correlations", 0.5, hessian_tokens)
        yield StageEstimate("Trying widths", len(fullest.solved) / _LAYERS_TRIED_A_SECOND)

    sizes = [sum(opened.model.weight(path).size for path in plan.solved) for plan in plans]
    if not method.sequential:  # All the plans share one pass.
        sizes = [sum(sizes)]
    for size in sizes:
        if hessian_tokens and _has_tied_embedding(opened, fullest):
            yield passes("Observing inputs", 1, hessian_tokens)
        if size:
            seconds = size / 1e9 * (method.seconds + 4 * _TOKEN_SECONDS * hessian_tokens)
            yield StageEstimate("Quantizing", seconds, size)

    if options.distill:
        if samples_text:
            yield passes("Sampling text", 1.5, distill_tokens)
        for _ in plans:
            yield passes("Distilling", 7, distill_tokens)
    if options.has_smoke_check(len(plans)):
        yield passes("Comparing predictions", 1 + len(plans), _CHECK_TOKENS)
    if options.upload_repo and options.check is not False:
        yield passes("Comparing predictions", 1 + 2 * len(plans), _SCORED_TOKENS)


def forecast(
    opened: OpenModel, plans: Sequence[Plan], options: ConvertOptions
) -> list[StageEstimate]:
    """Return the stages that the conversion will announce, in their order."""
    return list(_stages(opened, plans, options))
