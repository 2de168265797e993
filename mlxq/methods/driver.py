"""Layers that do not depend on each other, dealt out to the ranks."""

from collections.abc import Callable, Iterator, Mapping

import mlx.core as mx
import numpy as np

from mlxq.methods.method import Piece
from mlxq.plan.plan import Plan
from mlxq.runtime.ranks import Ranks
from mlxq.tensor.dtypes import raw_bytes
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme

Solve = Callable[[Mapping[str, Scheme]], Iterator[Piece]]


def _received(data: np.ndarray, path: str, plan: Plan) -> Piece:
    layer, arrays = plan.layers[path], {}
    for part, spec in layer.specs(plan.dtype_of(path)).items():
        rows, data = data[: spec.nbytes].reshape(-1, spec.row_bytes), data[spec.nbytes :]
        arrays[part] = mx.array(rows).view(spec.dtype)
    assert layer.scheme
    return Piece(path, 0, QuantizedTensor.from_mlx(layer.scheme, **arrays))


def shared_layers(
    solve: Solve, plan: Plan, schemes: Mapping[str, Scheme], ranks: Ranks
) -> Iterator[Piece]:
    """In each round every rank solves one layer, and then all ranks have all of them."""
    if ranks.size == 1:
        yield from solve(schemes)
        return
    # By size, so that no rank waits long for another.
    paths = sorted(schemes, key=lambda path: -plan.tensors[f"{path}.weight"].nbytes)
    for start in range(0, len(paths), ranks.size):
        dealt, data = paths[start : start + ranks.size], np.empty(0, np.uint8)
        for path in ranks.share(dealt):
            pieces = [piece.rows for piece in solve({path: schemes[path]})]
            arrays = join_rows(pieces, plan.layers[path].shape).to_mlx()
            data = np.concatenate([raw_bytes(array) for array in arrays.values()])
        for path, received in zip(dealt, ranks.gather_bytes(data), strict=False):
            yield _received(received, path, plan)
