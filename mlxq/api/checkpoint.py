"""A conversion's sink: staged shards, filled according to a plan."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlxq.api.job import Job
from mlxq.api.reports import model_files
from mlxq.api.verification import verify_layout
from mlxq.formats.mlx_checkpoint import read_mlx
from mlxq.formats.tensor_files import read_header
from mlxq.methods.driver import by_layer, layers_by_rank, planned_tensors, solve_plan
from mlxq.methods.method import Piece, Workplace
from mlxq.output.files import write_files
from mlxq.output.journal import journal
from mlxq.output.shards import Layout, ShardWriter, open_shards, shards_in
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress, SourceError, blaming
from mlxq.runtime.streams import bulk_elements
from mlxq.tensor.lazy import LazyTensor, stored_codes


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

    def copy(self, tensors: Mapping[str, LazyTensor]) -> None:
        """Those of `tensors` that stay float, or that keep the source's codes."""
        quantized, solved = self.plan.quantized, self.plan.solved.keys() | self.plan.copies.keys()
        copied = {k: t for k, t in tensors.items() if k.removesuffix(".weight") not in solved}
        if (size := sum(tensor.size for tensor in copied.values())) > 0.1 * self.plan.parameters:
            self.progress.stage("Copying", size)
        for name, tensor in copied.items():
            path = name.removesuffix(".weight")
            read = tensor.open() if tensor.size and path not in quantized else None
            for start, stop in tensor.spans(bulk_elements()):
                if read:
                    self.writer.write(name, start, read(start, stop))
                else:
                    self.writer.write_layer(path, start, stored_codes(tensor, start, stop))
            self.progress.advance(tensor.size)
            self.finished(name)

    def write(self, pieces: Iterator[Piece]) -> None:
        for piece in pieces:
            for path in self.plan.sharing_codes(piece.path):
                self.writer.write_layer(path, piece.start, piece.rows)
            rows, width = piece.rows.shape
            self.progress.advance(rows * width)
            if piece.start + rows == math.prod(self.plan.layers[piece.path].shape[:-1]):
                self.finished(f"{piece.path}.weight")


def _bytes_on_disk(job: Job, plan: Plan) -> int:
    """The other files count roughly, which is much quicker than making them."""
    others = sum(map(len, job.opened.task.origin.companions().values())) + 1000 * len(plan.tensors)
    return (Layout(plan.stored()).nbytes + others) * job.keeps_files


def check_disk(job: Job, plan: Plan, stage: Stage, later: int) -> None:
    """`later` is what the stages after the method keep on disk."""
    scratch, method = 0, job.method
    # Earlier work may leave little to solve. The method itself asks again when it knows.
    if method.scratch and plan.solved and not stage.earlier_work():
        with blaming(SourceError, "cannot run the model on the calibration data"):
            batches = job.samples.shaped_like_many()
            own = job.ranks.share(batches) or batches[:1]
            scratch = method.scratch(job.opened.model, plan.solved, own)
    stage.check_space(_bytes_on_disk(job, plan), max(scratch, later))


def write_checkpoint(job: Job, plan: Plan, stage: Stage) -> list[int]:
    """Goes on from the journal. Returns how many layers each rank solved."""
    model, ranks, progress = job.opened.model, job.ranks, job.progress
    layout, needed = Layout(plan.stored()), _bytes_on_disk(job, plan)
    # Other ranks would lack the finished layers, which these build on.
    resumable = ranks.size == 1 or not (job.method.sequential or job.options.distill)
    place = Workplace(progress, ranks, stage.scratch, partial(stage.check_space, needed))
    with (
        journal(stage, job.identity(plan), layout.sizes, progress, resumable) as record,
        open_shards(stage.checkpoint, layout) as writer,
    ):
        place.check_space(0)
        write_files(stage.checkpoint, model_files(job, plan))
        if ranks.leads and job.method.needs:
            verify_layout(job.opened.task, stage.checkpoint, model.tensors)
        done = set(ranks.from_leader(sorted(record.done)))
        written = written_layers(stage.checkpoint, plan) if done else {}
        finished = {path: layer for path, layer in written.items() if f"{path}.weight" in done}
        sink = Sink(writer, plan, progress, record.add)
        if job.keeps_files:
            sink.copy({k: t for k, t in planned_tensors(model, plan).items() if k not in done})
        pieces = solve_plan(model, plan, job.method, job.statistics, place, finished)
        if job.keeps_files:
            sink.write(pieces)
        for piece in pieces:
            progress.advance(math.prod(piece.rows.shape))
    return layers_by_rank(job.method, len(plan.solved.keys() - finished), ranks)
