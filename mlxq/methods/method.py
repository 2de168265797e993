"""The interface of a quantization method: what it is given, and what it yields."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.calibration.statistics import Statistics
from mlxq.model.engine.model import LazyModel
from mlxq.runtime import Progress
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import paced, parallel_map
from mlxq.tensor.lazy import LazyTensor, RowReader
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
        check_space: Takes the bytes that will go into `scratch`, and raises if they do not fit.
        flush: Sees that a later run will find every layer that has been yielded.
        once: Takes a key and a function. The sizes of a run that go in step share its result.
        thorough: Far longer work follows, so the method may take a few times as long.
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
        weights: Of every quantized layer, in the float type that the scales are to have.
        schemes: Of the layers to solve.
        finished: The layers that are quantized already.
        resumed: The schemes of those among them that an interrupted run of this method solved.
        tied_heads: The heads whose codes an embedding will have too.
    """

    model: LazyModel
    weights: Mapping[str, LazyTensor]
    schemes: Mapping[str, Scheme]
    statistics: Statistics
    context: SolveContext
    finished: Mapping[str, LazyTensor]
    resumed: Mapping[str, Scheme]
    tied_heads: Collection[str]


ScratchBytes = Callable[[LazyModel, Mapping[str, Scheme], Sequence[Any]], int]
ErrorShares = Callable[[Statistics], Mapping[str, float]]


@dataclass(frozen=True)
class Method:
    """A row of the table of methods.

    Attributes:
        solve_rest: Solves the layers that a sequential `solve` does not yield, such as lookup
            tables and a tied head.
        needs: The fields of `Statistics` that it reads: `importance`, `hessians` or `batches`.
        sequential: Each layer builds on those before it. Ranks then share each layer's rows.
            Otherwise they are dealt whole layers.
        tokens: How many it takes for `batches`, where that is more than usual.
        loss_db: What it may give up in the weights' own SQNR, for a better output.
        scratch: Gives the bytes that it keeps on disk for some schemes and batches.
        error_left: Gives the share of the weighted search's error that it leaves, for the layers
            in which it gains more than in the rest.
        may_be_worse_than_rounding: It moves weights by more than a step. The smoke check then
            scores rounding too.
        keeps_grids: Weights that lie on a grid already keep it, and do not come to the method.
    """

    name: str
    solve: Callable[[Problem], Iterator[QuantizedRows]]
    needs: Collection[str] = ()
    sequential: bool = False
    solve_rest: Callable[[Problem], Iterator[QuantizedRows]] | None = None
    tokens: int = 0
    loss_db: float = 0
    scratch: ScratchBytes | None = None
    error_left: ErrorShares = lambda _: {}
    may_be_worse_than_rounding: bool = False
    keeps_grids: bool = True


def by_rows(
    problem: Problem, solve: Callable[[str, int, mx.array], QuantizedTensor], elements: int
) -> Iterator[QuantizedRows]:
    """Solve every layer in independent runs of rows, on all cores.

    Args:
        solve: Takes a layer's path, the number of the first row, and the rows.
        elements: About how many weights a run has.
    """

    def solve_run(path: str, read: RowReader, start: int, stop: int) -> QuantizedRows:
        rows = solve(path, start, read(start, stop))
        paced((rows.codes, rows.scales, rows.biases))
        return QuantizedRows(path, start, rows)

    def jobs() -> Iterator[Callable[[], QuantizedRows]]:
        for path in problem.schemes:
            weight = problem.weights[path]
            read = weight.open()
            for start, stop in weight.spans(elements):
                yield partial(solve_run, path, read, start, stop)

    # Each run is yielded one late, so that a GPU works on the next while this one is written.
    waiting = None
    for solved in parallel_map(lambda job: job(), jobs()):
        if waiting:
            yield waiting
        waiting = solved
    if waiting:
        yield waiting
