"""Computing the Hessians of the layer that a lockstep run has reached, from its waiting calls."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import on_streams
from mlxq.runtime.streams import chunk_elements, evaluated, even_runs, paced, streams
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.observers.hessian import Hessian

# Each stream sums into its own matrix, as long as their total size stays below this.
_PARTIAL_SUM_ELEMENTS = 1 << 27
# A limit on the values in the Hessians of the experts that are handled at once: 256 MB on a GPU.
_CHUNKS_OF_HESSIANS = 4
# A token has "jumped" if the energy of its drift is over this many times the typical energy.
_JUMP = 4.0
# A cap on the ratio of the median drift energy to the tenth percentile. Without jumps, the ratio is
# about 2.
_MOST_MEDIAN_OVER_LOW = 16.0


# Stands in for the runs of a weight that is not a stack.
ONE_MATRIX: Sequence[slice | None] = [None]


class _Samples(NamedTuple):
    """The arguments of `Hessian.update`, from one batch."""

    x: mx.array
    float_x: mx.array | None = None
    missing: mx.array | None = None
    special: mx.array | None = None


def _accumulate(batches: Sequence[_Samples], width: int, weight: mx.array | None = None) -> Hessian:
    count = max(1, min(len(batches), len(streams()), _PARTIAL_SUM_ELEMENTS // width**2))
    partial_sums = [Hessian(width, weight, streams()[number::count]) for number in range(count)]
    for start in range(0, len(batches), count):
        for hessian, stream, samples in zip(partial_sums, streams(), batches[start:], strict=False):
            with mx.stream(stream):
                hessian.update(*samples)
        paced([hessian.arrays for hessian in partial_sums])
    total, *others = partial_sums
    for other in others:
        total.add(other)
    return total


def _are_same_tokens(x: mx.array, float_x: mx.array) -> mx.array:
    """Data-dependent routing can give the two models different tokens, even if the counts match."""
    if x.shape != float_x.shape:
        return mx.array(False)
    step = max(1, len(x) // 64)
    return mx.square(x[::step] - float_x[::step]).sum() < mx.square(x[::step]).sum()


def _paired(
    calls: Sequence[LayerCall],
    inputs: Sequence[mx.array],
    float_calls: Mapping[LayerCall, LayerCall | None],
) -> list[_Samples]:
    """Pair each call's inputs with the float model's, if both had the same tokens."""
    twins = [float_calls.get(call) for call in calls]
    twins = [twin if twin and twin.x.size else None for twin in twins]
    float_inputs = [twin.samples()[0] if twin else mx.zeros(0) for twin in twins]
    matches = evaluated(list(map(_are_same_tokens, inputs, float_inputs)))
    paired = []
    for call, twin, x, float_x, match in zip(
        calls, twins, inputs, float_inputs, matches, strict=True
    ):
        if not (twin and match):
            paired.append(_Samples(x))
        elif call.residual is None or twin.residual is None:
            paired.append(_Samples(x, float_x))
        else:
            missing = (twin.residual - call.residual).reshape(len(x), -1)
            paired.append(_Samples(x, float_x, missing, call.special))
    return paired


def _zero_jumps(drift: mx.array) -> mx.array:
    """Zero the rows of [samples, width] that are far larger than rounding alone would make them.

    If fewer than half of the tokens have jumped, the median is the typical size. But attention
    spreads a jump to later tokens, and the typical size is then estimated from the tenth
    percentile.
    """
    energy = (drift * drift).sum(-1)
    ranked = mx.sort(energy)
    median = ranked[len(ranked) // 2]
    low = ranked[len(ranked) // 10]
    typical = mx.where(low > 0, mx.minimum(median, _MOST_MEDIAN_OVER_LOW * low), median)
    return drift * ((energy <= _JUMP * typical) | (typical == 0))[:, None]


def _without_jumps(samples: _Samples) -> _Samples:
    """Ignore the drift of tokens that reached a different expert or attended to different tokens.

    Their drift is very large, and fitting it would make the weights worse for all other tokens.
    """
    x, float_x, missing, special = samples
    if float_x is None or special is not None:  # No token has reached an expert before that layer.
        return samples
    missing = None if missing is None else _zero_jumps(missing)
    return _Samples(x, x + _zero_jumps(float_x - x), missing)


def _hessians_of_stack(
    samples: Sequence[tuple[mx.array, mx.array | None]], width: int, runs: Sequence[slice]
) -> Iterator[Hessian]:
    """Yield the Hessians of each run of matrices. A sample without a route is for all of them."""
    count = runs[-1].stop
    none = np.zeros(0, np.int64)
    rows, matrices = [none], [none]
    top = 0
    for x, matrix_of in evaluated(samples):
        own = np.arange(top, top + len(x))
        top += len(x)
        rows.append(np.tile(own, count) if matrix_of is None else own)
        matrices.append(
            np.arange(count).repeat(len(x)) if matrix_of is None else np.array(matrix_of)
        )
    matrix_of_row = np.concatenate(matrices).astype(np.int64)
    by_matrix = np.concatenate(rows)[np.argsort(matrix_of_row, kind="stable")]
    counts = np.bincount(matrix_of_row, minlength=count)
    joined = mx.concatenate([mx.zeros((0, width)), *(x for x, _ in samples)])
    del samples
    for run in runs:
        ours = by_matrix[counts[: run.start].sum() : counts[: run.stop].sum()]
        yield Hessian.of_experts(joined[mx.array(ours)] if top else joined, counts[run])


def runs_of_matrices(weight: LazyTensor, most: int | None = None) -> list[slice] | None:
    """Split a stack into the matrices that are handled at once. A single matrix gives None."""
    if len(weight.shape) == 2:
        return None
    count = weight.shape[0]
    at_once = max(1, min(most or count, _CHUNKS_OF_HESSIANS * chunk_elements() // weight.width**2))
    return even_runs(count, math.ceil(count / at_once))


def hessians_of(
    calls: Sequence[LayerCall],
    float_calls: Sequence[LayerCall | None],
    width: int,
    runs: Sequence[slice] | None = None,
    weight: mx.array | None = None,
    model_routes: bool = False,
) -> Iterator[Hessian]:
    """Yield the Hessian of a matrix, or else those of each of the `runs` of a stack's matrices.

    Args:
        float_calls: For each call, the float model's call for the same batch. It may be empty.
        weight: See `Hessian`.
        model_routes: The model has experts, so ignore the drift of tokens that have jumped.
    """
    twins = dict(zip(calls, float_calls, strict=False))
    calls = [call for call in calls if call.multiplies_rows and call.x.size]
    samples = list(on_streams(calls, LayerCall.samples))
    if runs:
        of_stack = _hessians_of_stack(samples, width, runs)
        del samples
        yield from of_stack
        return
    # Evaluate the float inputs in parallel too.
    list(on_streams([twin for twin in float_calls if twin], lambda twin: twin.x))
    batches = _paired(calls, [x for x, _ in samples], twins)
    if model_routes:
        batches = [_without_jumps(batch) for batch in batches]
    yield _accumulate(batches, width, weight)
