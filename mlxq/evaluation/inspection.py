"""Listing a checkpoint's contents from its headers."""

from dataclasses import dataclass

from mlxq.quality.report import Report
from mlxq.runtime import Progress
from mlxq.runtime.arguments import PathLike
from mlxq.storage.formats.detect import open_source
from mlxq.storage.formats.source import REPORT
from mlxq.storage.hub.addresses import locate
from mlxq.tensor.dtypes import dtype_name
from mlxq.tensor.names import natural_key


@dataclass(frozen=True)
class StoredTensor:
    """A parameter, with its scales if it has any. The SQNR is from the conversion's report."""

    name: str
    shape: tuple[int, ...]
    scheme: str
    parameters: int
    bytes: int
    sqnr_db: float | None


@dataclass(frozen=True)
class Inspection:
    name: str
    bytes: int
    tensors: list[StoredTensor]
    report: Report | None

    @property
    def parameters(self) -> int:
        return sum(tensor.parameters for tensor in self.tensors)


def inspect_checkpoint(where: PathLike, revision: str | None, progress: Progress) -> Inspection:
    source = open_source(locate(where, revision, progress), progress)
    folder = source.folder
    has_report = source.owns_folder and REPORT in folder.names
    report = Report.load(folder.path(REPORT).parent) if has_report else None
    sqnr = {layer.path: layer.sqnr_db for layer in report.layers} if report else {}
    tensors = source.tensors()
    rows = []
    sizes = source.stored_sizes(tensors)
    for name in sorted(tensors, key=natural_key):
        tensor = tensors[name]
        path = name.removesuffix(".weight")
        size = sizes[name]
        scheme = dtype_name(tensor.dtype)
        if encoding := tensor.encoding:
            scheme = str(encoding.scheme) if encoding.name == "MLX" else encoding.name
        rows.append(StoredTensor(path, tensor.shape, scheme, tensor.size, size, sqnr.get(path)))
    return Inspection(source.name, source.nbytes, rows, report)
