"""The most faithful copy of a model that fits in memory, for work that needs all its weights."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from mlxq.engine.materialize import materialize
from mlxq.engine.model import LazyModel
from mlxq.plan.planner import make_plan
from mlxq.plan.request import Inventory, Request
from mlxq.runtime.errors import SourceError
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.progress import Progress
from mlxq.runtime.streams import on_cpu, parallel_map
from mlxq.runtime.wording import size_text
from mlxq.solvers.search import weighted_search
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme


def _searched(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    def codes(*_: int) -> QuantizedTensor:
        read = weight.open()
        # The search, since stock rounding ruins some models.
        pieces = parallel_map(
            lambda span: weighted_search(read(*span), scheme)._evaluated(), weight.spans()
        )
        return join_rows(list(pieces), (weight.rows, weight.width))

    return LazyTensor.of_codes(weight.shape, weight.dtype, "copy", scheme, codes)


def fitting_copy(
    model: LazyModel, inventory: Callable[[], Inventory], progress: Progress
) -> nn.Module:
    """Fills the model's own module."""
    room, parameters = usable_memory(), sum(tensor.size for tensor in model.tensors.values())
    if on_cpu() and 4 * parameters < room:  # Only float32 is fast on a CPU.
        return materialize(model, mx.float32, packed=False)
    if sum(tensor.size * tensor.dtype.size for tensor in model.tensors.values()) < room:
        return materialize(model)
    for bits in (8, 6, 4, 3):
        if parameters * (bits + 1) / 8 < room:
            progress.note(f"The source does not fit in memory: sampling from a {bits}-bit copy.")
            schemes = make_plan(inventory(), Request(Scheme.for_mlx(bits))).quantized
            packed = {
                f"{path}.weight": _searched(model.weight(path), s) for path, s in schemes.items()
            }
            return materialize(replace(model, tensors=model.tensors | packed))
    raise SourceError(
        f"not even a 3-bit copy fits in {size_text(room)} of memory to sample text from; "
        "give --calibration FILE"
    )
