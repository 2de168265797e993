"""Loading a lazy model's weights into its module."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.nn.loading import load_weights
from mlxq.nn.module_tree import for_gradients
from mlxq.plan.planner import make_plan
from mlxq.plan.request import Inventory, Request
from mlxq.runtime import Progress, SourceError, size_text
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated, has_gpu, parallel_map, streams
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.matrix_scales import matrix_factors
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.search import weighted_search

# One step of generation, which calls the module and gives its logits.
Step = Callable[[], mx.array]


def materialize(
    model: LazyModel, dtype: mx.Dtype | None = None, packed: Collection[str] | None = None
) -> nn.Module:
    """Load the weights into the model's own module. It can no longer be used for streamed passes.

    Args:
        dtype: The type for all floats, instead of their stored types.
        packed: The layers that keep their codes, if MLX can run them. By default, all do.
    """

    def loaded(array: mx.array, stored: mx.Dtype) -> mx.array:
        return evaluated(array.astype(dtype or stored) if is_float(array.dtype) else array)

    arrays = {}
    factors = {}
    packed = model.layers if packed is None else packed
    for name, tensor in model.tensors.items():
        path = name.removesuffix(".weight")
        encoding = tensor.encoding
        # MLX applies an expert's per-matrix scale only on a GPU.
        runs_here = not (encoding and encoding.scaled_rows) or has_gpu()
        if path in packed and encoding and encoding.scheme and encoding.read and runs_here:
            rows = encoding.read(0, tensor.rows)
            if encoding.scaled_rows:
                factors[path] = evaluated(matrix_factors(rows, tensor.shape))
            for part, array in rows.to_mlx().items():
                shaped = array.reshape(*tensor.shape[:-1], -1)
                arrays[f"{path}.{part}"] = loaded(shaped, tensor.dtype)
        else:
            arrays[name] = loaded(tensor.read(), tensor.dtype)
    for head, table in model.ties.items():
        if model.weight(head) is model.weight(table):
            arrays[f"{head}.weight"] = arrays[f"{table}.weight"]
    module = load_weights(model.module, arrays, strict=False)
    if factors:
        assert model.attach_matrix_scales
        model.attach_matrix_scales(module, factors)
    return module


def _quantized_lazily(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    """Quantize with the range search on read, because stock rounding ruins some models."""

    def codes(*_: int) -> QuantizedTensor:
        read = weight.open()
        spans = weight.spans()
        pieces = parallel_map(lambda span: weighted_search(read(*span), scheme)._evaluated(), spans)
        return join_rows(list(pieces), (weight.rows, weight.width))

    return LazyTensor.of_codes(weight.shape, weight.dtype, "copy", scheme, codes)


def _stored_bytes(model: LazyModel) -> int:
    return sum(tensor.size * tensor.dtype.size for tensor in model.tensors.values())


def _fits_in_float32(model: LazyModel) -> bool:
    return 4 * sum(tensor.size for tensor in model.tensors.values()) < usable_memory()


def _fitting_copy(
    model: LazyModel, inventory: Callable[[], Inventory], progress: Progress
) -> nn.Module:
    """Load the most precise version of the weights that fits in memory into the model's module."""
    room = usable_memory()
    parameters = sum(tensor.size for tensor in model.tensors.values())
    if not has_gpu() and _fits_in_float32(model):
        return materialize(model, mx.float32, packed=())
    if _stored_bytes(model) < room:
        return materialize(model)
    for bits in (8, 6, 4, 3):
        if parameters * (bits + 1) / 8 < room:
            progress.note(f"The source does not fit in memory: sampling from a {bits}-bit copy.")
            schemes = make_plan(inventory(), Request(Scheme.for_mlx(bits))).quantized
            packed = {
                f"{p}.weight": _quantized_lazily(model.weight(p), s) for p, s in schemes.items()
            }
            return materialize(replace(model, tensors=model.tensors | packed))
    raise SourceError(
        f"not even a 3-bit copy fits in {size_text(room)} of memory to sample text from; "
        "give --calibration FILE"
    )


def sampling_bytes(model: LazyModel) -> int:
    """Return the most memory that the weights take while the model samples text."""
    if not has_gpu() and _fits_in_float32(model):
        return 4 * sum(tensor.size for tensor in model.tensors.values())
    return min(_stored_bytes(model), usable_memory())


def run_on_streams(steps: list[Step]) -> list[mx.array]:
    results = []
    for step, stream in zip(steps, cycle(streams())):
        with mx.stream(stream):
            results.append(step())
    return evaluated(results)


def prepare_generation(
    model: LazyModel,
    example: Any,
    inventory: Callable[[], Inventory],
    progress: Progress,
    streamed: bool,
) -> tuple[nn.Module, Callable[[list[Step]], list[mx.array]]]:
    """Return a module to generate with, and a function that runs steps which call it.

    Only float32 is fast on a CPU, so a model that does not fit in that type is read again for each
    step.
    """
    is_cheap_to_read = not model.is_remote and _stored_bytes(model) < usable_memory()
    if streamed or (not has_gpu() and is_cheap_to_read and not _fits_in_float32(model)):
        caller = replace(model, forward=lambda _, step: step())
        # Outside training mode, some models on Metal compile a whole step, including its layers.
        module = for_gradients(model.module) if streamed else model.module
        return module, partial(run_streamed, caller, schedule=model.schedule([example]))
    return _fitting_copy(model, inventory, progress), run_on_streams
