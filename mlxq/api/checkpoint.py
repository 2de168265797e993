"""A conversion's sink: staged shards, filled according to a plan."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from mlxq.api.job import Job
from mlxq.api.reports import model_files
from mlxq.api.verification import verify_layout
from mlxq.formats.mlx_checkpoint import read_mlx
from mlxq.formats.tensor_files import read_header
from mlxq.methods.driver import by_layer, layers_by_rank, planned_tensors, solve_plan
from mlxq.methods.method import Method, Piece, Workplace
from mlxq.methods.statistics import Statistics
from mlxq.output.files import write_files
from mlxq.output.journal import journal
from mlxq.output.shards import Layout, ShardWriter, open_shards, shards_in
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.runtime.errors import SourceError, blaming
from mlxq.runtime.progress import Progress
from mlxq.runtime.streams import bulk_elements
from mlxq.tensor.lazy import LazyTensor, stored_codes


def written_layers(folder: Path, plan: Plan) -> dict[str, LazyTensor]:
    """The quantized layers as the shards in `folder` have them."""
    headers = map(read_header, shards_in(folder))
    tensors = {name: entry.lazy() for header in headers for name, entry in header.items()}
    return by_layer(read_mlx(tensors, plan.config_entries()), plan)


def _copy_unsolved(
    writer: ShardWriter,
    plan: Plan,
    tensors: Mapping[str, LazyTensor],
    finished: Callable[[str], None],
    progress: Progress,
) -> None:
    """Those of `tensors` that stay float, or that keep the source's codes."""
    quantized, solved = plan.quantized, plan.solved.keys() | plan.copies.keys()
    copied = {k: t for k, t in tensors.items() if k.removesuffix(".weight") not in solved}
    if (size := sum(tensor.size for tensor in copied.values())) > 0.1 * plan.parameters:
        progress.stage("Copying", size)
    for name, tensor in copied.items():
        path = name.removesuffix(".weight")
        read = tensor.open() if tensor.size and path not in quantized else None
        for start, stop in tensor.spans(bulk_elements()):
            if read:
                writer.write(name, start, read(start, stop))
            else:
                writer.write_layer(path, start, stored_codes(tensor, start, stop))
        progress.advance(tensor.size)
        finished(name)


def write_pieces(
    writer: ShardWriter,
    plan: Plan,
    pieces: Iterator[Piece],
    finished: Callable[[str], None],
    progress: Progress,
) -> None:
    for piece in pieces:
        for path in plan.sharing_codes(piece.path):
            writer.write_layer(path, piece.start, piece.rows)
        rows, width = piece.rows.shape
        progress.advance(rows * width)
        if piece.start + rows == math.prod(plan.layers[piece.path].shape[:-1]):
            finished(f"{piece.path}.weight")


def _bytes_on_disk(job: Job, plan: Plan) -> int:
    """The other files count roughly, which is much quicker than making them."""
    others = sum(map(len, job.opened.task.origin.companions().values())) + 1000 * len(plan.tensors)
    return (Layout(plan.stored()).nbytes + others) * job.keeps_files


def check_disk(job: Job, plan: Plan, stage: Stage) -> None:
    scratch, method = 0, job.options._method
    # Earlier work may leave little to solve. The method itself asks again when it knows.
    if method.scratch_bytes and plan.solved and not stage.earlier_work():
        with blaming(SourceError, "cannot run the model on the calibration text"):
            batches = job.samples.shaped_like_many()
            scratch = method.scratch_bytes(
                job.opened.model, plan.solved, job.ranks.share(batches) or batches[:1]
            )
    stage.check_space(_bytes_on_disk(job, plan), scratch)


def write_checkpoint(
    job: Job, plan: Plan, method: Method, statistics: Statistics, stage: Stage
) -> list[int]:
    """Goes on from the journal. Returns how many layers each rank solved."""
    model, ranks, progress, layout = (
        job.opened.model,
        job.ranks,
        job.progress,
        Layout(plan.stored()),
    )
    # Other ranks would lack the finished layers, which these build on.
    resumable = ranks.size == 1 or not (method.sequential or job.options.distill)
    place = Workplace(
        progress, ranks, stage.scratch, partial(stage.check_space, _bytes_on_disk(job, plan))
    )
    with (
        journal(stage, job.identity(plan, method), layout.sizes, progress, resumable) as record,
        open_shards(stage.checkpoint, layout) as writer,
    ):
        place.check_space(0)
        write_files(stage.checkpoint, model_files(job, plan))
        if ranks.leads and method.needs:
            verify_layout(job.opened.task, stage.checkpoint, model.tensors)
        done = set(ranks.from_leader(sorted(record.done)))
        written = written_layers(stage.checkpoint, plan) if done else {}
        finished = {path: layer for path, layer in written.items() if f"{path}.weight" in done}
        if job.keeps_files:
            left = {k: t for k, t in planned_tensors(model, plan).items() if k not in done}
            _copy_unsolved(writer, plan, left, record.add, progress)
        pieces = solve_plan(model, plan, method, statistics, place, finished)
        if job.keeps_files:
            write_pieces(writer, plan, pieces, record.add, progress)
        for piece in pieces:
            progress.advance(math.prod(piece.rows.shape))
    return layers_by_rank(method, len(plan.solved.keys() - finished), ranks)
