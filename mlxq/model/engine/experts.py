"""Running a large stack of experts, a few whole experts at a time.

Splitting it by rows would need a piece of every expert in each run, which takes time quadratic in
the number of experts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxq.model.engine.hooks import LayerCall
from mlxq.runtime.streams import bulk_elements, evaluated, paced
from mlxq.tensor.lazy import LazyTensor, Span


@dataclass(frozen=True)
class ExpertRun:
    """Some `experts` of a stack, their `arrays`, and the `calls` restricted to their `tokens`."""

    experts: slice
    arrays: dict[str, mx.array]
    calls: list[LayerCall]
    tokens: list[slice]


def sorted_routes(calls: Sequence[LayerCall], weight: LazyTensor) -> list[np.ndarray]:
    """Return each call's expert indices if the stack is large and they are sorted, otherwise []."""
    if weight.size <= bulk_elements() or not all(call.is_sorted and call.x.size for call in calls):
        return []
    routes = [np.array(x).astype(int) for x in evaluated([call.args[1] for call in calls])]
    is_valid = all(
        x[0] >= 0 and x[-1] < weight.shape[0] and np.diff(x).min(initial=0) >= 0 for x in routes
    )
    return routes if is_valid else []


def expert_runs(
    calls: Sequence[LayerCall], routes: Sequence[np.ndarray], weight: LazyTensor
) -> Iterator[ExpertRun]:
    """Read a few experts at a time, in float32. Those that get no token are not read."""
    count, height, width = weight.shape
    step = max(1, bulk_elements() // (height * width))
    starts = (np.unique(np.concatenate(routes) // step) * step).tolist()

    spans = [(start * height, min(start + step, count) * height) for start in starts]

    def load(_: Span, rows: mx.array) -> dict[str, mx.array]:
        return paced({"weight": rows.reshape(-1, height, width).astype(mx.float32)})

    for start, arrays in zip(starts, weight.map_spans(load, spans), strict=True):
        experts = slice(start, start + step)
        if "bias" in calls[0].layer:
            arrays["bias"] = calls[0].layer["bias"][experts]
        tokens = [slice(*np.searchsorted(x, [start, start + step]).tolist()) for x in routes]
        cut_calls = [
            replace(call, args=(call.x[at], mx.array(route[at] - start, mx.uint32)))
            for call, route, at in zip(calls, routes, tokens, strict=True)
        ]
        yield ExpertRun(experts, arrays, cut_calls, tokens)
