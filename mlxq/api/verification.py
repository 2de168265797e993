"""Comparing mlxq's tensors with those that a stock loader gets from the same files.

A check that reads a model through mlxq's own code cannot see that code's faults.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlxq.api.open_model import OpenModel
from mlxq.arch.architecture import Architecture
from mlxq.arch.stock import Loader, stock_weights
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.formats.source import CONFIG
from mlxq.formats.text import json_bytes
from mlxq.quality.agreement import (
    Difference,
    NotLoadable,
    check_shapes,
    compare_with_stock,
    stock_code,
)
from mlxq.runtime import Progress, QuantizationError, SourceError
from mlxq.tasks.task import Task
from mlxq.tensor.lazy import LazyTensor


@contextmanager
def _for_stock(opened: OpenModel, settings: dict[str, object]) -> Iterator[Path]:
    """Just the files that mlxq reads, under the names that the loaders look for."""
    source = opened.source
    with tempfile.TemporaryDirectory() as name:
        links = {f"model-{i}.safetensors": file for i, file in enumerate(source.weight_files)}
        others = [*source.code_files, *source.module_files, *opened.task.origin.dense_modules]
        for link, file in (links | {file: file for file in others}).items():
            Path(name, link).parent.mkdir(exist_ok=True)
            Path(name, link).symlink_to(source.folder.path(file).absolute())
        Path(name, CONFIG).write_bytes(json_bytes(opened.architecture.config | settings))
        yield Path(name)


def verify_reading(opened: OpenModel, progress: Progress) -> int:
    """How many tensors agree. Raises NotLoadable where the library cannot judge these files."""
    source, library, binding = opened.source, opened.task.library, opened.binding
    settings, foreign = source.stock_settings(), source.is_encoded and source.format != MLX
    # mlx-vlm rounds such formats again, and may write to their files.
    if settings is None or (foreign and library != "mlx-lm"):
        raise NotLoadable("its loader does not read this format faithfully")
    streamed = {name: set() if foreign else parts for name, parts in binding.streamed.items()}
    load, own, exact = opened.task.load_stock, binding.model.tensors, not source.is_encoded
    with _for_stock(opened, settings) as folder:
        try:
            return compare_with_stock(load, folder, own, streamed, progress, exact, source.has_fp8)
        except Difference as error:
            raise SourceError(
                f"mlxq reads {opened.folder} otherwise than {library} does ({error}), so it cannot "
                f"be trusted with this model; use {library} for it"
            ) from None


def verify_source(opened: OpenModel, progress: Progress) -> int | None:
    """Without its adapter. None, with a note, where the library cannot judge."""
    try:
        return verify_reading(opened.base, progress)
    except NotLoadable as error:
        library = opened.task.library
        progress.note(f"The source is not compared with {library}'s view of it: {error}.")
        return None


@contextmanager
def _refusing(architecture: Architecture) -> Iterator[None]:
    library, kind = architecture.library, architecture.config.get("model_type")
    try:
        yield
    except (NotLoadable, Difference) as error:
        what = "get another model from" if isinstance(error, Difference) else "not load"
        raise QuantizationError(
            f"{library} would {what} this {kind} once it is converted: {error}; "
            "nothing was published"
        ) from error


def verify_tensors(
    load: Loader,
    architecture: Architecture,
    folder: Path,
    meant: Mapping[str, LazyTensor],
    progress: Progress,
) -> int:
    """The library must load `folder` strictly, and get the tensors that were meant from it."""
    streamed = {name: {name} for name in meant}
    for name in (name for name, tensor in meant.items() if tensor.encoding):
        streamed[name] |= {name.replace(".weight", part) for part in (".scales", ".biases")}
    with _refusing(architecture):
        return compare_with_stock(load, folder, meant, streamed, progress)


def verify_result(
    task: Task, folder: Path, meant: Mapping[str, LazyTensor], progress: Progress
) -> int:
    return verify_tensors(task.load_stock, task.architecture, folder, meant, progress)


def verify_layout(task: Task, folder: Path, meant: Mapping[str, LazyTensor]) -> None:
    """What can be said of a result from its config and headers, before any long work."""
    with _refusing(task.architecture), stock_code():
        check_shapes(meant, stock_weights(task.load_stock, folder, meant))
