"""A conversion's sink: staged shards, filled according to a plan."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from mlxq.api.catch_up import share_tensors
from mlxq.api.draft import draft_bytes
from mlxq.api.job import Job, Part
from mlxq.api.reports import model_files
from mlxq.api.study import calibrating
from mlxq.api.verification import verify_layout
from mlxq.engine.model import LazyModel
from mlxq.formats.mlx_checkpoint import read_mlx
from mlxq.formats.tensor_files import read_header
from mlxq.methods.driver import by_layer, layers_by_rank, planned_tensors, solve_plan
from mlxq.methods.method import Piece, Workplace
from mlxq.output.files import write_files
from mlxq.output.journal import journal
from mlxq.output.shards import Layout, ShardWriter, open_shards, shards_in
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.progress import WithinStage
from mlxq.runtime.streams import bulk_elements
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.shared import once_for, shared


def written_layers(folder: Path, plan: Plan) -> dict[str, LazyTensor]:
    """The quantized layers as the shards in `folder` have them."""
    headers = map(read_header, shards_in(folder))
    entries = ((name, entry) for header in headers for name, entry in header.items())
    tensors = {name: x.lazy() for name, x in entries if name.rpartition(".")[0] in plan.layers}
    return by_layer(read_mlx(tensors, plan.config_entries()), plan)


@dataclass(frozen=True)
class Sink:
    """`finished` is told the name of each tensor that is whole."""

    writer: ShardWriter
    plan: Plan
    progress: Progress
    finished: Callable[[str], None] = lambda _: None

    def copied(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Those of `tensors` that stay float, or that keep the source's codes."""
        solved = self.plan.solved.keys() | self.plan.copies.keys()
        return {k: t for k, t in tensors.items() if k.removesuffix(".weight") not in solved}

    def copy(self, tensors: Mapping[str, LazyTensor]) -> Iterator[int]:
        """As `write`, it yields the number of values after each run of rows."""
        quantized = self.plan.quantized
        if (size := sum(tensor.size for tensor in tensors.values())) > 0.1 * self.plan.parameters:
            self.progress.stage("Copying", size)
        for name, tensor in tensors.items():
            path = name.removesuffix(".weight")
            read = tensor.open() if tensor.size and path not in quantized else None
            for start, stop in tensor.spans(bulk_elements()):
                if read:
                    self.writer.write(name, start, read(start, stop))
                else:
                    self.writer.write_layer(path, start, stored_codes(tensor, start, stop))
                yield (stop - start) * tensor.width
            self.finished(name)

    def write(self, pieces: Iterator[Piece]) -> Iterator[int]:
        for piece in pieces:
            for path in self.plan.sharing_codes(piece.path):
                self.writer.write_layer(path, piece.start, piece.rows)
            rows, width = piece.rows.shape
            if piece.start + rows == math.prod(self.plan.layers[piece.path].shape[:-1]):
                self.finished(f"{piece.path}.weight")
            yield rows * width


def _bytes_on_disk(job: Job, plan: Plan) -> int:
    """The other files count roughly, which is much quicker than making them."""
    others = sum(map(len, job.opened.task.origin.companions().values())) + 1000 * len(plan.tensors)
    return (Layout(plan.stored()).nbytes + others) * job.keeps_files


def check_disk(parts: Sequence[Part], later: int) -> None:
    """`later` is what the stages after the method keep on disk."""
    first = max(parts, key=lambda part: len(part.plan.solved))
    job, plan, scratch = first.job, first.plan, 0
    # Earlier work may leave little to solve. The method itself asks again when it knows.
    if job.method.scratch and plan.solved and not first.stage.earlier_work():
        with calibrating(job.options):
            batches = job.samples.shaped_like_many()
            own = job.ranks.share(batches) or batches[:1]
            scratch = job.method.scratch(job.opened.model, plan.solved, own)
    others = sum(x.stage.missing(_bytes_on_disk(x.job, x.plan)) for x in parts if x is not first)
    others += sum(draft_bytes(part.plan) for part in parts if part.beside)
    first.stage.check_space(_bytes_on_disk(job, plan) + others, max(scratch, later))


@dataclass(eq=False)
class _Writing:
    """`steps` does the work, and yields how many of the values that are `left` each step took."""

    steps: Iterator[int]
    left: int
    layers_by_rank: list[int]


@contextmanager
def _writing(part: Part, model: LazyModel, place: Workplace) -> Iterator[_Writing]:
    """Goes on from the journal."""
    job, plan, stage, ranks = part.job, part.plan, part.stage, part.job.ranks
    layout, needed = Layout(plan.stored()), _bytes_on_disk(job, plan)
    progress, check_space = place.progress, partial(stage.check_space, needed)
    place = replace(place, ranks=ranks, scratch=stage.scratch, check_space=check_space)
    place = replace(place, has_time=job.options.distill)
    with (
        journal(stage, job.identity(plan), layout.sizes, progress) as record,
        open_shards(stage.checkpoint, layout) as writer,
    ):
        place.check_space(0)
        write_files(stage.checkpoint, model_files(job, plan))
        if ranks.leads and job.method.needs:
            verify_layout(job.opened.task, stage.checkpoint, model.tensors, progress)
        done = set(ranks.from_leader(sorted(record.done)))
        if job.method.sequential or job.options.distill:  # These build on the finished layers.
            names = (stored for name in sorted(done) for stored in plan.stored_as(name))
            share_tensors(ranks, writer, stage.checkpoint, names)
        written = written_layers(stage.checkpoint, plan) if done else {}
        finished = {path: layer for path, layer in written.items() if f"{path}.weight" in done}
        sink, unsolved = Sink(writer, plan, progress, record.add), plan.solved.keys() - finished
        copied = sink.copied(
            {k: t for k, t in planned_tensors(model, plan).items() if k not in done}
        )
        pieces = solve_plan(model, plan, job.method, job.statistics, place, finished)
        if job.keeps_files:
            steps: Iterator[int] = chain(sink.copy(copied), sink.write(pieces))
        else:  # The same steps, so that the ranks stay together.
            skipped = (
                t.width * (b - a) for t in copied.values() for a, b in t.spans(bulk_elements())
            )
            steps = chain(skipped, (math.prod(piece.rows.shape) for piece in pieces))
        left = sum(t.size for t in (*copied.values(), *map(model.weight, unsolved)))
        with closing(pieces):
            yield _Writing(steps, left, layers_by_rank(job.method, len(unsolved), ranks))


def _in_step(parts: Sequence[Part]) -> list[list[int]]:
    """The one that has the most left goes on, so all are at about the same rows of the source."""
    model, progress = parts[0].job.opened.model, parts[0].job.progress
    places = [Workplace(progress)]
    if parts[1:]:
        model = replace(model, tensors=shared(model.tensors, len(parts)))
        once = once_for(len(parts))
        places = [Workplace(WithinStage(part.job.progress), once=once) for part in parts]
    with ExitStack() as stack:
        writings = [
            stack.enter_context(_writing(x, model, p)) for x, p in zip(parts, places, strict=True)
        ]
        if parts[1:]:
            progress.stage("Quantizing", sum(writing.left for writing in writings))
        unfinished = [*writings]
        while unfinished:
            writing = max(unfinished, key=lambda writing: writing.left)
            if (taken := next(writing.steps, None)) is None:
                unfinished.remove(writing)
            else:
                writing.left -= taken
                progress.advance(taken)
    return [writing.layers_by_rank for writing in writings]


def write_checkpoints(parts: Sequence[Part]) -> list[list[int]]:
    """For each, how many layers each rank solved."""
    groups = [[part] for part in parts] if parts[0].job.method.sequential else [parts]
    return [counts for group in groups for counts in _in_step(group)]
