"""GPTQ over a whole model: each layer in the order of the forward pass, on its true inputs."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.methods.gptq.error_feedback import NORMAL_EFFORT, THOROUGH_EFFORT
from mlxq.methods.gptq.hessian_files import HessianFiles
from mlxq.methods.gptq.layer_solver import LayerSolver
from mlxq.methods.gptq.paired_run import PairedRun
from mlxq.methods.method import Problem, QuantizedRows
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.model.engine.passes import activation_bytes, groups_within
from mlxq.runtime import Progress
from mlxq.runtime.memory import total_memory, usable_memory
from mlxq.runtime.streams import chunk_elements, stream_count
from mlxq.tensor.observers.hessian import hessian_bytes
from mlxq.tensor.scheme import Scheme

_RUNS_OF_A_BATCH = 2
# The square matrices, and the chunks of a search, that are in memory at the same time.
_FORMS_OF_A_HESSIAN = 3
_SEARCH_CHUNKS = 32
# Activations get an eighth of the memory, so that the result seldom depends on other programs.
_SHARE_OF_MEMORY = 8
# Enough tokens for the Hessian of a layer that needs its own pass.
_TOKENS_PER_COLUMN = 14
# The damping in units of the Hessian's sampling noise, for a model of at least
# `_FULLY_DAMPED_BITS`.
_DAMPING = 2.0
_FULLY_DAMPED_BITS = 4


def _passes(model: LazyModel, batches: Sequence[Any]) -> list[list[Any]]:
    """Split the batches into as few passes as memory allows."""
    room = min(usable_memory(), total_memory() // _SHARE_OF_MEMORY)
    return groups_within(batches, activation_bytes(model, batches), room // _RUNS_OF_A_BATCH)


def _with_inputs(schemes: Mapping[str, Scheme], schedule: Schedule) -> set[str]:
    """Return the layers that multiply an input, and so have a Hessian."""
    return {path for path in schemes if schedule.inputs[path]}


def _kept_on_disk(paths: set[str], schedule: Schedule, passes: int) -> set[str]:
    """Return the layers whose inputs are collected in advance, by float passes.

    With several passes, that is every layer. A tied embedding is always included, because its codes
    are needed at the start of the model, while its inputs as the head come at the end.
    """
    return {path for path in paths if passes > 1 or schedule.uses[path] > 1}


def _hessian_owners(model: LazyModel, paths: set[str], schedule: Schedule) -> dict[str, str]:
    """Map each layer to the first layer with the same Hessian, such as `k_proj` to `q_proj`."""

    def stack_shape(path: str) -> tuple[int, ...]:
        return model.weight(path).shape[:-2]

    return {path: schedule.alike(path, paths, stack_shape)[0] for path in paths}


def _disk_bytes(model: LazyModel, paths: set[str], schedule: Schedule, passes: int) -> int:
    owners = _hessian_owners(model, _kept_on_disk(paths, schedule, passes), schedule)
    weights = [model.weight(path) for path in set(owners.values())]
    return sum(hessian_bytes(x.width) * (x.rows // x.shape[-2]) for x in weights)


def scratch_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """Return the disk space that `solve` would need for these batches, given the free memory."""
    schedule = model.schedule(batches[:1])
    passes = len(_passes(model, batches))
    return _disk_bytes(model, _with_inputs(schemes, schedule), schedule, passes)


def memory_bytes(model: LazyModel, schemes: Mapping[str, Scheme], batches: Sequence[Any]) -> int:
    """Estimate the memory for the activations, the widest Hessian and the search."""
    activations = _RUNS_OF_A_BATCH * sum(activation_bytes(model, _passes(model, batches)[0]))
    widest = max(model.weight(path).width for path in schemes)
    values = _FORMS_OF_A_HESSIAN * widest**2 + _SEARCH_CHUNKS * stream_count() * chunk_elements()
    return activations + mx.float32.size * values


def _enough_for(width: int, batches: list[Any]) -> list[Any]:
    """Return an evenly spread subset of the batches that is enough for a tied head's Hessian."""
    tokens = sum(batch.size for batch in batches if isinstance(batch, mx.array))
    return batches[:: max(1, tokens // (_TOKENS_PER_COLUMN * width))]


def _collect_beforehand(
    files: HessianFiles,
    model: LazyModel,
    passes: list[list[Any]],
    paths: set[str],
    schedule: Schedule,
    progress: Progress,
) -> None:
    """Run the float passes. The first pass's batches run again while the layers are solved."""
    if len(passes) > 1:
        progress.note(f"The activations do not fit in memory: taking {len(passes)} passes.")
    # A pass that is only for these layers can be short.
    elif tied := _kept_on_disk(paths, schedule, 1):
        passes = [_enough_for(max(model.weight(path).width for path in tied), passes[0])]
    for number, batches in enumerate(passes, 1):
        if wanted := _kept_on_disk(paths, schedule, number):
            files.observe(model, batches, wanted, progress)


def _damping(problem: Problem) -> float:
    """Choose the damping that keeps the layers from overfitting the calibration text.

    With coarser codes, more of the drift is the same on every text, and so is worth fitting. The
    damping is therefore halved for each bit by which the average width is below 4.
    """
    schemes = {**problem.resumed, **problem.schemes}
    sizes = {path: problem.weights[path].size for path in schemes}
    total_bits = sum(sizes[path] * scheme.bits for path, scheme in schemes.items())
    mean_bits = total_bits / max(sum(sizes.values()), 1)
    return _DAMPING / 2 ** max(_FULLY_DAMPED_BITS - mean_bits, 0)


def _report_experts(starved: Mapping[str, Sequence[bool]], progress: Progress) -> None:
    """Count each expert once, although it has several matrices."""
    experts: dict[tuple[str, int], bool] = defaultdict(bool)
    for path, flags in starved.items():
        for number, flag in enumerate(flags):
            experts[path.rpartition(".")[0], number] |= flag
    if experts:
        progress.note(
            f"{sum(experts.values())} of {len(experts)} experts saw fewer tokens than they have "
            "input columns. Such an expert borrows statistics from the others of its layer."
        )


@contextmanager
def start_run(problem: Problem, held_out: Sequence[Any] = ()) -> Iterator[PairedRun]:
    """Collect the Hessians that are needed in advance, and give a run that is ready to start.

    Each rank runs its share of the batches, and every rank gets every solved layer.

    Args:
        held_out: Batches that run alongside the calibration set, but that no layer is fitted to.
    """
    model = problem.model
    context = problem.context
    batches = context.ranks.share(problem.statistics.batches) or problem.statistics.batches[:1]
    schedule = model.schedule(batches)
    passes = _passes(model, batches)
    # Fitting a tied head to its own outputs would spoil the embedding that has the same codes.
    paths = _with_inputs(problem.schemes, schedule).difference(problem.tied_heads)
    context.check_space(_disk_bytes(model, paths, schedule, len(passes)))

    with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
        files = HessianFiles(Path(folder), _hessian_owners(model, paths, schedule))
        _collect_beforehand(files, model, passes, paths, schedule, context.progress)
        effort = THOROUGH_EFFORT if context.thorough else NORMAL_EFFORT
        solver = LayerSolver(files, context.ranks, schedule, effort, _damping(problem))
        yield PairedRun(problem, paths, schedule, solver, passes[0], held_out)
    _report_experts(solver.starved, context.progress)


def solve(problem: Problem) -> Iterator[QuantizedRows]:
    """Yield each layer that has inputs to be fitted to, in the order of the forward pass."""
    with start_run(problem) as run:
        with run.walk() as stops:
            for calls in stops:
                path = calls[0].path
                if path in run.unsolved:
                    yield run.accept(path, run.solve(calls))
                if not run.unsolved:
                    break
                run.advance(calls)
        yield from run.solve_unreached()
