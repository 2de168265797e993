"""Filling a checkpoint's shards according to a plan."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from mlxq.formats.mlx_checkpoint import read_mlx
from mlxq.formats.tensor_files import read_header
from mlxq.formats.writer import ShardWriter
from mlxq.nn._lazy_model import LazyModel
from mlxq.passes.rounding import Piece
from mlxq.plan.plan import Plan
from mlxq.runtime.progress import Progress
from mlxq.runtime.streams import chunk_elements
from mlxq.tensor.checks import cast
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor, stored_codes


def planned_tensors(model: LazyModel, plan: Plan) -> dict[str, LazyTensor]:
    """The parameters in the float types that the plan gives them."""
    return {
        name: cast(name, tensor, plan.tensors[name].dtype) if is_float(tensor.dtype) else tensor
        for name, tensor in model.tensors.items()
    }


def by_layer(tensors: Mapping[str, LazyTensor], plan: Plan) -> dict[str, LazyTensor]:
    return {path: tensors[f"{path}.weight"] for path in plan.quantized}


def written_layers(folder: Path, plan: Plan) -> dict[str, LazyTensor]:
    """The quantized layers as the shards in `folder` have them."""
    headers = map(read_header, folder.glob("*.safetensors"))
    tensors = {name: entry.lazy() for header in headers for name, entry in header.items()}
    return by_layer(read_mlx(tensors, plan.config_entries().get("quantization", {})), plan)


def _repacked(weights: Mapping[str, LazyTensor]) -> Iterator[Piece]:
    for path, weight in weights.items():
        for start, stop in weight.spans(16 * chunk_elements()):
            yield Piece(path, start, stored_codes(weight, start, stop))


def write_tensors(
    writer: ShardWriter,
    plan: Plan,
    tensors: Mapping[str, LazyTensor],
    solved: Iterator[Piece],
    finished: Callable[[str], None],
    progress: Progress,
) -> None:
    """Write `tensors`, taking the layers that need a solver from `solved`."""
    paths = {name: name.removesuffix(".weight") for name in tensors}
    quantized = plan.quantized
    progress.stage("Quantizing" if quantized else "Writing", sum(t.size for t in tensors.values()))
    for name, tensor in tensors.items():
        if paths[name] not in quantized:
            read = tensor.open() if tensor.size else None
            for start, stop in tensor.spans(16 * chunk_elements()):
                assert read
                writer.write(name, start, read(start, stop))
            progress.advance(tensor.size)
            finished(name)
    kept = {
        p: tensors[n] for n, p in paths.items() if p in quantized and plan.layers[p].keeps_codes
    }
    for piece in chain(_repacked(kept), solved):
        writer.write_layer(piece.path, piece.start, piece.rows)
        rows, width = piece.rows.shape
        progress.advance(rows * width)
        if piece.start + rows == tensors[f"{piece.path}.weight"].rows:
            finished(f"{piece.path}.weight")
