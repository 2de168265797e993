"""The interface of a quantization method: what it is given, and what it yields."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.calibration.statistics import Statistics
from mlxq.methods.special_tokens import SpecialTokenCorrection
from mlxq.model.engine.model import LazyModel
from mlxq.runtime import Progress
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import paced, pipelined
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.shared import Once


@dataclass(frozen=True)
class QuantizedRows:
    """Solved rows of the layer at `path`, from row `start` on. A layer's rows come in order."""

    path: str
    start: int
    rows: QuantizedTensor

    @property
    def stop(self) -> int:
        return self.start + self.rows.shape[0]


@dataclass(frozen=True)
class SolveContext:
    """The resources that a method may use.

    Attributes:
        scratch: A folder for temporary files.
        check_space: Takes the number of bytes to be written to `scratch`, and raises if they do not
            fit.
        flush: Makes sure that a resumed run will find every layer yielded so far.
        once: Takes a key and a function. Sizes that are solved together share the function's
            result.
        thorough: Much longer work follows, so the method may take a few times as long.
    """

    progress: Progress
    ranks: Ranks = ALONE
    scratch: Path | None = None
    check_space: Callable[[int], None] = lambda _: None
    flush: Callable[[], None] = lambda: None
    once: Once = lambda _, compute: compute()
    thorough: bool = False


@dataclass(frozen=True)
class Problem:
    """The layers that a method is to solve.

    Attributes:
        weights: The weight of every quantized layer, in the float type of the scales.
        schemes: The scheme of each layer to solve.
        finished: The layers that are quantized already.
        resumed: The schemes of the finished layers that an interrupted run of this method solved.
        tied_heads: The heads whose codes will also be used for an embedding.
        correction: The layer at which a sequential method is to cancel the special tokens' error.
    """

    model: LazyModel
    weights: Mapping[str, LazyTensor]
    schemes: Mapping[str, Scheme]
    statistics: Statistics
    context: SolveContext
    finished: Mapping[str, LazyTensor]
    resumed: Mapping[str, Scheme]
    tied_heads: Collection[str]
    correction: SpecialTokenCorrection | None = None


NeededBytes = Callable[[LazyModel, Mapping[str, Scheme], Sequence[Any]], int]
ErrorShares = Callable[[Statistics], Mapping[str, float]]


@dataclass(frozen=True)
class Method:
    """A row of the table of methods.

    Attributes:
        solve_rest: Solves the layers that a sequential `solve` does not yield, such as lookup
            tables and a tied head.
        needs: The fields of `Statistics` that it reads: `importance`, `hessians`, `conversations`
            or `batches`.
        sequential: Each layer depends on the earlier ones, so the ranks divide each layer's rows.
            Otherwise, each rank gets whole layers.
        tokens: The number of tokens that it needs in `batches`, if that is more than usual.
        loss_db: How much weight SQNR it may trade for a better output.
        scratch, memory: Return the disk space and the memory that it needs for the given schemes
            and batches, if that is more than a few runs of rows.
        error_left: Returns its error as a share of the weighted search's, for the layers where it
            gains more than elsewhere.
        may_be_worse_than_rounding: It can move weights by more than a step, so the smoke check also
            compares it with rounding.
        keeps_grids: Weights that are already on a grid keep it, and are not passed to the method.
    """

    name: str
    solve: Callable[[Problem], Iterator[QuantizedRows]]
    needs: Collection[str] = ()
    sequential: bool = False
    solve_rest: Callable[[Problem], Iterator[QuantizedRows]] | None = None
    tokens: int = 0
    loss_db: float = 0
    scratch: NeededBytes | None = None
    memory: NeededBytes | None = None
    error_left: ErrorShares = lambda _: {}
    may_be_worse_than_rounding: bool = False
    keeps_grids: bool = True


def by_rows(
    problem: Problem, solve: Callable[[str, int, mx.array], QuantizedTensor], elements: int
) -> Iterator[QuantizedRows]:
    """Solve every layer in independent runs of rows, on all cores.

    Args:
        solve: Takes a layer's path, the index of the first row, and the rows.
        elements: The approximate number of weights in a run.
    """

    def runs(paths: Iterable[str]) -> Iterator[tuple[str, int, Callable[[], mx.array]]]:
        for path in paths:
            weight = problem.weights[path]
            read = weight.open()
            for start, stop in weight.spans(elements):
                yield path, start, partial(read, start, stop)

    def solve_run(run: tuple[str, int, object], floats: mx.array) -> QuantizedRows:
        path, start, _ = run
        rows = solve(path, start, floats)
        paced((rows.codes, rows.scales, rows.biases))
        return QuantizedRows(path, start, rows)

    def solved_runs() -> Iterator[QuantizedRows]:
        for is_stored, paths in groupby(problem.schemes, lambda x: bool(problem.weights[x].stored)):
            yield from pipelined(lambda run: run[2](), solve_run, runs(paths), is_stored)

    # Yield each run one step late, so that a GPU works on the next while this one is written.
    waiting = None
    for solved in solved_runs():
        if waiting:
            yield waiting
        waiting = solved
    if waiting:
        yield waiting
