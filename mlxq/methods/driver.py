"""The one driver: a method solves a plan's layers, for a checkpoint or for a module in memory."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxq.engine.model import LazyModel
from mlxq.methods.grids import on_their_grids
from mlxq.methods.method import Method, Piece, Problem, Workplace, by_rows
from mlxq.methods.statistics import Statistics
from mlxq.plan.plan import Plan
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import chunk_elements
from mlxq.solvers.given_grid import on_own_grid
from mlxq.tensor.checks import cast
from mlxq.tensor.dtypes import is_float, raw_bytes
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor, join_rows


def _received(data: np.ndarray, path: str, plan: Plan) -> Piece:
    layer, arrays = plan.layers[path], {}
    for part, spec in layer.specs(plan.dtype_of(path)).items():
        rows, data = data[: spec.nbytes].reshape(-1, spec.row_bytes), data[spec.nbytes :]
        arrays[part] = mx.array(rows).view(spec.dtype)
    assert layer.scheme
    return Piece(path, 0, QuantizedTensor.from_mlx(layer.scheme, **arrays))


def _dealt(method: Method, problem: Problem, plan: Plan) -> Iterator[Piece]:
    """In each round every rank solves one layer, and then all ranks have all of them."""
    schemes, ranks = problem.schemes, problem.place.ranks
    # By size, so that no rank waits long for another.
    paths = sorted(schemes, key=lambda path: -plan.tensors[f"{path}.weight"].nbytes)
    for start in range(0, len(paths), ranks.size):
        dealt, data = paths[start : start + ranks.size], np.empty(0, np.uint8)
        for path in ranks.share(dealt):
            pieces = method.solve(replace(problem, schemes={path: schemes[path]}))
            arrays = join_rows([piece.rows for piece in pieces], plan.layers[path].shape).to_mlx()
            data = np.concatenate([raw_bytes(array) for array in arrays.values()])
        for path, received in zip(dealt, ranks.gather_bytes(data), strict=False):
            yield _received(received, path, plan)


def planned_tensors(model: LazyModel, plan: Plan) -> dict[str, LazyTensor]:
    """The parameters in the float types that the plan gives them."""
    tensors = {name: model.tensors[name] for name in plan.tensors}
    floats = {name: tensor for name, tensor in tensors.items() if is_float(tensor.dtype)}
    return tensors | {name: cast(name, t, plan.tensors[name].dtype) for name, t in floats.items()}


def by_layer(tensors: Mapping[str, LazyTensor], plan: Plan) -> dict[str, LazyTensor]:
    return {path: tensors[parameter_name(path)] for path in plan.quantized}


def layers_by_rank(method: Method, count: int, ranks: Ranks) -> list[int]:
    """How many of `count` layers each rank solves, or solves rows of."""
    dealt = [len(range(rank, count, ranks.size)) for rank in range(ranks.size)]
    return [count] * ranks.size if method.sequential else dealt


def solve_plan(
    model: LazyModel,
    plan: Plan,
    method: Method,
    statistics: Statistics,
    place: Workplace,
    finished: Mapping[str, LazyTensor] | None = None,
) -> Generator[Piece, None, None]:
    """The layers of `plan.solved` that are not `finished`. Every rank gets all the pieces."""
    weights, finished = by_layer(planned_tensors(model, plan), plan), finished or {}
    schemes = {path: scheme for path, scheme in plan.solved.items() if path not in finished}
    kept = {path: weights[path] for path, layer in plan.layers.items() if layer.keeps_codes}
    shared, given = set(plan.copies.values()), {**kept, **finished}
    problem = Problem(model, weights, schemes, statistics, place, given, shared)
    gridded = {p: schemes[p] for p in on_their_grids(plan, statistics.grids) if p in schemes}
    if gridded:
        place.progress.stage("Finding the grids", sum(weights[path].size for path in gridded))
        yield from by_rows(
            replace(problem, schemes=gridded),
            lambda path, _, rows: on_own_grid(rows, gridded[path]),
            chunk_elements(),
        )
        schemes = {path: scheme for path, scheme in schemes.items() if path not in gridded}
        problem = replace(problem, schemes=schemes)
    if method.sequential:
        yield from method.solve(problem) if schemes else ()
        return
    place.progress.stage("Quantizing", sum(weights[path].size for path in schemes))
    yield from method.solve(problem) if place.ranks.size == 1 else _dealt(method, problem, plan)
