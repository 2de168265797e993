"""What quantizing each layer alone costs the model's output."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxq.engine.lockstep import answer, lockstep
from mlxq.engine.model import LazyModel
from mlxq.quality.layers import importance_of_rows, read_spans, sample_spans
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.solvers.search import weighted_search
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme

# The float model's output -> a function that scores another output against it.
Scorer = Callable[[Any], Callable[[Any], mx.array]]
_OUTPUTS_AT_ONCE = 1 << 28


def _trial_outputs(
    model: LazyModel, trials: Mapping[str, LazyTensor], batches: Sequence[Any]
) -> list[Any]:
    """The float model's outputs, then those with each trial layer in turn."""
    count, trial_of = len(batches), [None, *trials]
    diverged = set(range(count))
    with lockstep(model, [*batches] * len(trial_of)) as run:
        for calls in run:
            path, by_lane = calls[0].path, {call.lane: call for call in calls}
            tried = [call for call in calls if trial_of[call.lane // count] == path]
            diverged |= {call.lane for call in tried}
            if rest := [call for call in calls if call.lane in diverged and call not in tried]:
                answer(rest, model.weight(path))
            if tried:
                answer(tried, trials[path])
            # Until its own layer comes, a trial is the float model, and needs nothing computed.
            for call in calls:
                if call.lane not in diverged:
                    call.result = by_lane[call.lane % count].result
        return evaluated(run.outputs)


def layer_losses(
    model: LazyModel,
    trials: Mapping[str, LazyTensor],
    batches: Sequence[Any],
    scorer: Scorer,
    progress: Progress,
) -> dict[str, float]:
    """The mean loss with each layer of `trials` as the only one that is changed."""
    order = [path for path in model.schedule(batches).order if path in trials]
    output_size = sum(model.forward(model.module, batch).size for batch in batches)
    step, count = min(32, max(2, _OUTPUTS_AT_ONCE // output_size)), len(batches)
    losses = dict.fromkeys(trials, 0.0)
    progress.stage("Measuring sensitivity", len(order))
    for start in range(0, len(order), step):
        paths = order[start : start + step]
        outputs = _trial_outputs(model, {path: trials[path] for path in paths}, batches)
        scores = [scorer(output) for output in outputs[:count]]
        jobs = zip(scores * len(paths), outputs[count:], strict=True)
        results = list(parallel_map(lambda job: job[0](job[1]).item(), jobs))
        for number, path in enumerate(paths):
            losses[path] = max(0.0, sum(results[number * count : (number + 1) * count]) / count)
        progress.advance(len(paths))
    return losses


def rounding_errors(
    weight: LazyTensor, schemes: Sequence[Scheme], importance: mx.array | None
) -> list[float]:
    """The weighted squared error that each scheme leaves in a sample of the rows."""
    spans = sample_spans(weight)
    rows = evaluated(read_spans(weight.open(), spans))
    columns = None if importance is None else evaluated(importance.mean(0))
    weights = (
        1.0 if importance is None else evaluated(importance_of_rows(importance, weight, spans))
    )

    def error(scheme: Scheme) -> float:
        gaps = weighted_search(rows, scheme, columns).dequantize() - rows
        return float((weights * gaps * gaps).sum())

    return list(parallel_map(error, schemes))
