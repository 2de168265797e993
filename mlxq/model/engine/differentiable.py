"""Finding a stream on which a model has a gradient.

On Metal, some architectures call custom kernels that have no gradient, even in training mode. On
the CPU, they compute the same result with ordinary operations.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx

from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.tape import float_arrays, replace_floats
from mlxq.runtime.streams import differentiating

# Each call gives a context in which to run the model.
StreamChoice = Callable[[], AbstractContextManager[Any]]
_CPU_STREAM = mx.new_thread_local_stream(mx.cpu)


def _on_the_cpu() -> AbstractContextManager[Any]:
    return mx.stream(_CPU_STREAM)


def _trace_gradient(model: LazyModel, batch: Any) -> None:
    """Build the gradient's graph for the operations between layers, without evaluating it."""

    def forward(anchor: mx.array) -> list[mx.array]:
        def stand_in(call: LayerCall) -> Any:
            link = sum((x.sum() for x in float_arrays((call.args, call.kwargs))), anchor)
            result = model.traced(call)
            return replace_floats(
                result, [mx.stop_gradient(x) + link for x in float_arrays(result)]
            )

        with hooked(model.layers, stand_in):
            return [sum(x.sum() for x in float_arrays(model.forward(model.module, batch)))]

    with differentiating():
        mx.vjp(forward, [mx.zeros(())], [mx.ones(())])


def stream_with_gradients(model: LazyModel, batch: Any) -> StreamChoice:
    """Choose the current stream if the model has a gradient there, and a CPU stream otherwise."""
    try:
        _trace_gradient(model, batch)
    except ValueError:  # MLX's "[Primitive::vjp] Not implemented".
        return _on_the_cpu
    return nullcontext


def gradient_on_any_stream(loss: Callable[..., mx.array], *arguments: Any) -> Any:
    """Take `mx.grad`, on the CPU if the current stream has no gradient."""
    try:
        return mx.grad(loss)(*arguments)
    except ValueError:
        with _on_the_cpu():
            return mx.grad(loss)(*arguments)
