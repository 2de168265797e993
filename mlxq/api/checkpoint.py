"""Filling a checkpoint's shards according to a plan."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mlxq.engine.model import LazyModel
from mlxq.formats.mlx_checkpoint import read_mlx
from mlxq.formats.tensor_files import read_header
from mlxq.methods.method import Piece
from mlxq.output.shards import ShardWriter, shards_in
from mlxq.plan.plan import Plan
from mlxq.runtime.progress import Progress
from mlxq.runtime.streams import bulk_elements
from mlxq.tensor.checks import cast
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor, stored_codes


def planned_tensors(model: LazyModel, plan: Plan) -> dict[str, LazyTensor]:
    """The parameters in the float types that the plan gives them."""
    tensors = {name: model.tensors[name] for name in plan.tensors}
    return {
        k: cast(k, t, plan.tensors[k].dtype) if is_float(t.dtype) else t for k, t in tensors.items()
    }


def by_layer(tensors: Mapping[str, LazyTensor], plan: Plan) -> dict[str, LazyTensor]:
    return {path: tensors[f"{path}.weight"] for path in plan.quantized}


def written_layers(folder: Path, plan: Plan) -> dict[str, LazyTensor]:
    """The quantized layers as the shards in `folder` have them."""
    headers = map(read_header, shards_in(folder))
    tensors = {name: entry.lazy() for header in headers for name, entry in header.items()}
    return by_layer(read_mlx(tensors, plan.config_entries().get("quantization", {})), plan)


def samples_of(model: LazyModel) -> list[object]:
    """A few values of a few tensors, which tell two sources of the same shape apart."""
    tensors = [tensor for tensor in model.tensors.values() if tensor.size]
    return [t.open()(0, 1)[0, :16].tolist() for t in tensors[:: max(1, len(tensors) // 16)]]


def copy_unsolved(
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
        for path in (piece.path, *(k for k, v in plan.copies.items() if v == piece.path)):
            writer.write_layer(path, piece.start, piece.rows)
        rows, width = piece.rows.shape
        progress.advance(rows * width)
        if piece.start + rows == math.prod(plan.layers[piece.path].shape[:-1]):
            finished(f"{piece.path}.weight")
