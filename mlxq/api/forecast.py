"""How long a conversion's stages usually take. Only their proportions matter for long."""

from collections.abc import Sequence

from mlxq.api.job import Job
from mlxq.plan.plan import Plan
from mlxq.runtime.clock import Expected
from mlxq.tasks.text.base import FEW_TOKENS, many_tokens

# Seconds for a billion weights on two CPU cores: to read them, and to take one token through them.
_READ, _TOKEN = 2.0, 0.012
_BUILT_IN_TOKENS, _SENSITIVITY_TOKENS, _CHECK_TOKENS, _SCORED_TOKENS = 512, 1024, 192, 4096


def forecast(planned: Sequence[tuple[Job, Plan]]) -> list[Expected]:
    job, plan = max(planned, key=lambda pair: len(pair[1].solved))
    options, method, billions = job.options, job.method, plan.parameters / 1e9
    samples = options.calibration is None and job.opened.task.distills

    def passes(name: str, count: float, tokens: int) -> list[Expected]:
        return [Expected(name, count * billions * (_READ + _TOKEN * tokens))] if count else []

    few = _BUILT_IN_TOKENS if options.calibration is None or method.sequential else FEW_TOKENS
    tuning = options._tuning_tokens or 0
    many = many_tokens(options.calibration_tokens, tuning) * ("batches" in method.needs)
    stages = passes("Calibrating", options.calibrates or options.must_run_the_model, few)
    stages += passes("Sampling text", 1.5 * samples * bool(many), many)
    stages += passes("Measuring sensitivity", 6 * options.has_budget, _SENSITIVITY_TOKENS)
    stages += passes("Measuring correlations", 0.5 * options.has_budget * bool(many), many)
    stages += [Expected("Trying widths", len(plan.solved) / 60)] * options.has_budget
    sizes = [sum(job.opened.model.weight(path).size for path in own.solved) for _, own in planned]
    is_tied = any(path in plan.solved for path in job.opened.model.embeddings) and not any(
        path.endswith("lm_head") for path in plan.layers
    )
    for size in sizes if method.sequential else [sum(sizes)]:
        stages += passes("Observing inputs", is_tied * bool(many), many)
        seconds = size / 1e9 * (method.seconds + 4 * _TOKEN * many)
        stages += [Expected("Quantizing", seconds, size)] * bool(size)
    stages += passes("Sampling text", 1.5 * samples * options.distill, tuning)
    stages += passes("Distilling", 7 * options.distill, tuning) * len(planned)
    if options.has_smoke_check(len(planned)):
        stages += passes("Comparing predictions", 1 + len(planned), _CHECK_TOKENS)
    scored = (1 + 2 * len(planned)) * bool(options.upload_repo and options.check is not False)
    return stages + passes("Comparing predictions", scored, _SCORED_TOKENS)
