"""What a method is, what it is given, and what it gives."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from operator import call
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.engine.model import LazyModel
from mlxq.methods.statistics import Statistics
from mlxq.runtime import Progress
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import paced, parallel_map
from mlxq.tensor.lazy import LazyTensor, RowReader
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.shared import Once


@dataclass(frozen=True)
class Piece:
    """Solved rows of a layer, from row `start` on. A layer's pieces come in order."""

    path: str
    start: int
    rows: QuantizedTensor


@dataclass(frozen=True)
class Workplace:
    """What a run has at hand.

    Attributes:
        check_space: It is told how many bytes will go into `scratch`.
        once: Gives the arrays that a function makes. Runs that go in step make them once for a key.
        has_time: Far longer work follows, so a method may take a few times as long.
    """

    progress: Progress
    ranks: Ranks = ALONE
    scratch: Path | None = None
    check_space: Callable[[int], None] = lambda _: None
    once: Once = lambda _, make: make()
    has_time: bool = False


@dataclass(frozen=True)
class Problem:
    """The layers to solve, by their `schemes`.

    Attributes:
        weights: In the float type that the scales are to have.
        finished: Layers that are quantized already.
        shared: Heads whose codes an embedding will have too.
    """

    model: LazyModel
    weights: Mapping[str, LazyTensor]
    schemes: Mapping[str, Scheme]
    statistics: Statistics
    place: Workplace
    finished: Mapping[str, LazyTensor]
    shared: Collection[str]


@dataclass(frozen=True)
class Method:
    """A row of `METHODS`.

    Attributes:
        needs: The fields of `Statistics` that it reads: `importance`, `batches`, both or neither.
        sequential: Each layer builds on those before it. Ranks then share each layer's rows.
            Otherwise they are dealt whole layers.
        seconds: About what solving a billion weights takes on two CPU cores.
        loss_db: What it may give up in the weights' own SQNR, for a better output.
        may_be_worse_than_rounding: It moves weights by more than a step. The smoke check then
            scores rounding too.
        scratch: The bytes that it keeps on disk for these schemes and batches of these shapes.
        error_left: The share of the weighted search's error that it leaves in each of these layers.
    """

    name: str
    solve: Callable[[Problem], Iterator[Piece]]
    needs: Collection[str] = ()
    sequential: bool = False
    seconds: float = 12
    loss_db: float = 0
    scratch: Callable[[LazyModel, Mapping[str, Scheme], Sequence[Any]], int] | None = None
    error_left: (
        Callable[[LazyModel, Collection[str], Statistics, Progress], Mapping[str, float]] | None
    ) = None
    may_be_worse_than_rounding: bool = False


def by_rows(
    problem: Problem, solve: Callable[[str, int, mx.array], QuantizedTensor], elements: int
) -> Iterator[Piece]:
    """`solve(path, first row, rows)` on every core, for runs of about `elements` weights."""

    def piece(path: str, read: RowReader, start: int, stop: int) -> Piece:
        rows = solve(path, start, read(start, stop))
        paced((rows.codes, rows.scales, rows.biases))
        return Piece(path, start, rows)

    def jobs() -> Iterator[Callable[[], Piece]]:
        for path in problem.schemes:
            read = problem.weights[path].open()
            for span in problem.weights[path].spans(elements):
                yield partial(piece, path, read, *span)

    # One piece late, so that a GPU has the next to work on while this one is written.
    pieces = chain(parallel_map(call, jobs()), [None])
    return (piece for piece, _ in pairwise(pieces) if piece)
