"""Running a method on a plan, on one or several ranks. Layers that keep their grids go first."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxq.calibration.grids import on_their_grids
from mlxq.calibration.statistics import Statistics
from mlxq.methods.method import Method, Problem, QuantizedRows, SolveContext, by_rows
from mlxq.methods.special_tokens import SpecialTokenCorrection
from mlxq.model.engine.model import LazyModel
from mlxq.plan.plan import Plan
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import chunk_elements
from mlxq.tensor.checks import cast
from mlxq.tensor.dtypes import is_float, raw_bytes
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import block_of, kind_of, natural_key, parameter_name
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.solvers.given_grid import on_given_grid


def planned_tensors(model: LazyModel, plan: Plan) -> dict[str, LazyTensor]:
    """Return the model's parameters in the float types that the plan gives them."""
    tensors = {}
    for name, spec in plan.tensors.items():
        tensor = model.tensors[name]
        tensors[name] = cast(name, tensor, spec.dtype) if is_float(tensor.dtype) else tensor
    return tensors


def by_layer(tensors: Mapping[str, LazyTensor], plan: Plan) -> dict[str, LazyTensor]:
    """Return the weight of each quantized layer, by the layer's path."""
    return {path: tensors[parameter_name(path)] for path in plan.quantized}


def layers_by_rank(method: Method, count: int, ranks: Ranks) -> list[int]:
    """Return how many of `count` layers each rank solves, wholly or in part."""
    if method.sequential:
        return [count] * ranks.size
    return [len(range(rank, count, ranks.size)) for rank in range(ranks.size)]


def _to_bytes(runs: list[QuantizedTensor], plan: Plan, path: str) -> np.ndarray:
    arrays = join_rows(runs, plan.layers[path].shape).to_mlx()
    return np.concatenate([raw_bytes(array) for array in arrays.values()])


def _solve_to_bytes(method: Method, problem: Problem, plan: Plan, path: str) -> np.ndarray:
    one_layer = replace(problem, schemes={path: problem.schemes[path]})
    return _to_bytes([solved.rows for solved in method.solve(one_layer)], plan, path)


def _from_bytes(data: np.ndarray, plan: Plan, path: str) -> QuantizedRows:
    layer = plan.layers[path]
    assert layer.scheme
    arrays = {}
    start = 0
    for part, spec in layer.specs(plan.dtype_of(path)).items():
        rows = data[start : start + spec.nbytes].reshape(-1, spec.row_bytes)
        arrays[part] = mx.array(rows).view(spec.dtype)
        start += spec.nbytes
    return QuantizedRows(path, 0, QuantizedTensor.from_mlx(layer.scheme, **arrays))


def _in_dealing_order(paths: Collection[str], plan: Plan, count: int) -> list[str]:
    """Order the layers so that each round has the same layer of `count` consecutive blocks.

    No rank then waits long for another, and each streams only its own blocks.
    """
    blocks = sorted({block_of(path) for path in paths if block_of(path) != path}, key=natural_key)
    numbers = {block: number for number, block in enumerate(blocks)}

    def key(path: str) -> tuple[int, int, str, int]:
        number = numbers.get(block_of(path), len(blocks) + count)
        return number // count, -plan.tensors[parameter_name(path)].nbytes, kind_of(path), number

    return sorted(paths, key=key)


def _solve_across_ranks(method: Method, problem: Problem, plan: Plan) -> Iterator[QuantizedRows]:
    """Solve in rounds. In each round, every rank solves one layer and receives the others."""
    ranks = problem.context.ranks
    paths = _in_dealing_order(problem.schemes, plan, ranks.size)
    for start in range(0, len(paths), ranks.size):
        dealt = paths[start : start + ranks.size]
        data = np.empty(0, np.uint8)
        if ranks.rank < len(dealt):
            data = _solve_to_bytes(method, problem, plan, dealt[ranks.rank])
        for path, received in zip(dealt, ranks.gather_bytes(data), strict=False):
            yield _from_bytes(received, plan, path)


def solve_on_leader(
    solve: Callable[[], QuantizedTensor], plan: Plan, path: str, ranks: Ranks
) -> QuantizedRows:
    """Solve one layer on the leader, and give it to every rank."""
    data = _to_bytes([solve()], plan, path) if ranks.leads else np.empty(0, np.uint8)
    return _from_bytes(ranks.gather_bytes(data)[0], plan, path)


def _keep_grids(problem: Problem) -> Iterator[QuantizedRows]:
    def keep(path: str, start: int, rows: mx.array) -> QuantizedTensor:
        return on_given_grid(rows, problem.schemes[path])

    values = sum(problem.weights[path].size for path in problem.schemes)
    problem.context.progress.stage("Finding the grids", values)
    return by_rows(problem, keep, chunk_elements())


def _solve_sequentially(method: Method, problem: Problem) -> Iterator[QuantizedRows]:
    rest = dict(problem.schemes)
    for solved in method.solve(problem):
        rest.pop(solved.path, None)
        yield solved
    if method.solve_rest:
        yield from method.solve_rest(replace(problem, schemes=rest))


def solve_plan(
    model: LazyModel,
    plan: Plan,
    method: Method,
    statistics: Statistics,
    context: SolveContext,
    finished: Mapping[str, LazyTensor] | None = None,
    correction: SpecialTokenCorrection | None = None,
) -> Generator[QuantizedRows, None, None]:
    """Yield the rows of the layers in `plan.solved` that are not `finished`, on every rank."""
    finished = finished or {}
    weights = by_layer(planned_tensors(model, plan), plan)
    repacked = {path: weights[path] for path, layer in plan.layers.items() if layer.keeps_codes}
    unsolved = {path: scheme for path, scheme in plan.solved.items() if path not in finished}
    gridded = set(on_their_grids(plan, statistics.grids))
    problem = Problem(
        model=model,
        weights=weights,
        schemes={path: scheme for path, scheme in unsolved.items() if path not in gridded},
        statistics=statistics,
        context=context,
        finished={**repacked, **finished},
        resumed={k: x for k, x in plan.solved.items() if k in finished and k not in gridded},
        tied_heads=set(plan.copies.values()),
        correction=correction,
    )
    if lossless := {path: scheme for path, scheme in unsolved.items() if path in gridded}:
        yield from _keep_grids(replace(problem, schemes=lossless))
    if method.sequential:  # It announces its own stages.
        if problem.schemes:
            yield from _solve_sequentially(method, problem)
        return
    if context.ranks.size == 1:
        yield from method.solve(problem)
    else:
        yield from _solve_across_ranks(method, problem, plan)
