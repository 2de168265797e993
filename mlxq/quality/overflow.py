"""Testing whether a model's activations fit in float16, by running it in that type.

The operations between layers run in the model's own code and types. Each layer multiplies in
float32 and rounds its output, as Metal's kernels do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import lockstep, run_streamed, with_role
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.tape import float_arrays, replace_floats
from mlxq.nn.module_tree import norms
from mlxq.quality.divergence import map_positions
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated

# The relative error above which an output is wrong. Normal float16 rounding causes about a
# hundredth of it.
_MOST_ERROR = 0.3


@dataclass(frozen=True)
class Float16Trial:
    """The result of a test run in float16.

    Attributes:
        peak: The largest float16 value that went into a layer or a norm, or came out of one.
        failure: How the model fails in float16, if it does.
    """

    peak: float
    failure: str = ""


def _peak(tree: Any) -> float:
    """Return the largest float16 value.

    NaN is ignored, because some models produce it in padding.
    """
    halves = [x for x in float_arrays(tree) if x.dtype == mx.float16 and x.size]
    sizes = (np.abs(np.asarray(x), dtype=np.float32) for x in evaluated(halves))
    return max((float(np.fmax.reduce(x, None, initial=0)) for x in sizes), default=0.0)


def _typed_result(call: LayerCall, weight_type: mx.Dtype) -> Any:
    """Return the call's result in the type that its layer would give it."""
    dtype = mx.result_type(weight_type, *float_arrays(call.x))
    return replace_floats(call.result, [x.astype(dtype) for x in float_arrays(call.result)])


def _is_finite_or_masked(output: mx.array) -> bool:
    """Whether an output is finite, apart from the minus infinity that some models mask with."""
    return bool((output < mx.inf).all())


def _relative_errors(expected: mx.array, actual: mx.array) -> mx.array:
    expected, actual = (mx.where(mx.isfinite(expected), x, 0) for x in (expected, actual))
    error = mx.square(actual - expected).sum(-1, keepdims=True)
    energy = mx.square(expected).sum(-1, keepdims=True)
    return mx.sqrt(error / mx.maximum(energy, 1e-30))


def _differs(expected: mx.array, actual: mx.array) -> bool:
    """Whether an output is wrong.

    That can be the only sign of an overflow, such as inside a norm.
    """
    if expected.shape[-1] == 1:  # A single score may well be close to zero.
        return False
    return not np.median(np.array(map_positions(_relative_errors, expected, actual))) < _MOST_ERROR


def try_float16(
    model: LazyModel, batches: Sequence[Any], progress: Progress, compare: bool = False
) -> Float16Trial:
    """Run the batches through a model whose tensors are float16, one layer in memory at a time.

    Args:
        compare: Run them in float32 too, in the same pass, and compare the outputs.
    """
    peak = 0.0
    peak_path = ""

    def observe(call: LayerCall) -> None:
        nonlocal peak, peak_path
        largest = _peak([call.x, call.result])
        if largest > peak:
            peak = largest
            peak_path = call.path

    def run_norm(call: LayerCall) -> Any:
        call.result = call.run()
        observe(call)
        return call.result

    lanes = {mx.float16: batches, mx.float32: batches if compare else []}
    with lockstep(model, lanes, as_stored=True) as run, hooked(norms(model.module), run_norm):
        progress.stage("Trying float16", len(run.schedule.order))
        for calls in run:
            weight = model.weight(calls[0].path)
            run_layer(calls, weight)
            for call in with_role(calls, mx.float16):
                call.result = _typed_result(call, weight.dtype)
                observe(call)
            progress.advance()
            if math.isinf(peak):
                break
        actual, expected = evaluated([run.outputs(dtype) for dtype in lanes])
    if math.isinf(peak):
        return Float16Trial(peak, f"its activations overflow at {peak_path}")
    if not all(map(_is_finite_or_masked, actual)):
        return Float16Trial(peak, "its activations overflow, and its output is not finite")
    if not any(map(_differs, expected, actual)):
        return Float16Trial(peak)
    # A diffusion model is random, so even two float32 runs differ.
    is_random = any(map(_differs, expected, run_streamed(model, batches)))
    if not is_random:
        return Float16Trial(peak, "its activations overflow or vanish, and its output is wrong")
    return Float16Trial(peak)
