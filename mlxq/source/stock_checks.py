"""Comparing mlxq's tensors with those that a stock loader gets from the same files.

A check that reads a model through mlxq's own code cannot find bugs in that code.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.stock import Loader, loadable_path, stock_weights
from mlxq.quality.agreement import (
    Difference,
    NotLoadable,
    check_shapes,
    compare_with_stock,
    read_compared_values,
    stock_code,
)
from mlxq.runtime import Progress, QuantizationError, SourceError, cause_text, is_machine_failure
from mlxq.source.binding import BoundModel
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.source import CONFIG
from mlxq.storage.formats.text import json_bytes
from mlxq.tasks.task import Task
from mlxq.tensor.lazy import LazyTensor


@contextmanager
def as_stock_reads_it(opened: BoundModel) -> Iterator[Path]:
    """Give a folder with the files that mlxq reads, named as a stock loader expects."""
    source = opened.source
    links = {f"model-{n}.safetensors": file for n, file in enumerate(source.weight_files)}
    for file in [*source.code_files, *source.module_files, *opened.task.origin.dense_modules]:
        links[file] = file
    config = opened.architecture.config | (source.stock_settings() or {})
    with tempfile.TemporaryDirectory(dir=source.folder.scratch) as name:
        for link, file in links.items():
            Path(name, link).parent.mkdir(exist_ok=True)
            source.folder.put_stock_copy(file, Path(name, link))
        Path(name, CONFIG).write_bytes(json_bytes(config))
        with loadable_path(Path(name)) as folder:
            yield folder


def _read_by_rows(opened: BoundModel) -> dict[str, set[str]]:
    """Return the stored tensors that hold each parameter's rows, as the stock loader reads them.

    Raises:
        NotLoadable: The library cannot read these files.
    """
    source = opened.source
    is_foreign = source.is_encoded and source.format != MLX
    # mlx-vlm requantizes these formats, and may write to their files.
    if source.stock_settings() is None or (is_foreign and opened.task.library != "mlx-lm"):
        raise NotLoadable("its loader does not read this format faithfully")
    return {name: set() if is_foreign else x for name, x in opened.binding.streamed.items()}


def keep_compared_values(opened: BoundModel) -> None:
    """Have a streamed source keep the bytes that `verify_reading` compares.

    The loader gets only these bytes. If mlxq reads the wrong ones, the loader sees zeros.
    """
    with suppress(NotLoadable), opened.folder.keeping_reads():
        read_compared_values(opened.model.tensors, _read_by_rows(opened))


def verify_reading(opened: BoundModel, progress: Progress) -> int:
    """Return how many tensors the stock library reads with the same values as mlxq.

    Raises:
        NotLoadable: The library cannot read these files.
        SourceError: The library reads different values.
    """
    source = opened.source
    library = opened.task.library
    streamed = _read_by_rows(opened)
    if source.is_streamed:
        keep_compared_values(opened)
    with as_stock_reads_it(opened) as folder:
        try:
            return compare_with_stock(
                opened.task.load_stock,
                folder,
                opened.model.tensors,
                streamed,
                progress,
                exact=not source.is_encoded,
                fp8=source.has_fp8,
                is_remote=source.is_streamed,
                scratch=source.folder.scratch,
            )
        except Difference as error:
            raise SourceError(
                f"mlxq reads {opened.folder} differently from {library} ({error}), so it cannot "
                f"be trusted with this model; use {library} for it"
            ) from None


@contextmanager
def _refusing(architecture: Architecture) -> Iterator[None]:
    library = architecture.library
    kind = architecture.config.get("model_type")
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
    expected: Mapping[str, LazyTensor],
    progress: Progress,
) -> int:
    """Check that the library loads `folder` strictly, and gets the expected tensors."""
    streamed = {name: {name} for name in expected}
    for name, tensor in expected.items():
        if tensor.encoding:
            streamed[name] |= {name.replace(".weight", part) for part in (".scales", ".biases")}
    with _refusing(architecture), loadable_path(folder) as path:
        return compare_with_stock(load, path, expected, streamed, progress)


def verify_checkpoint(
    task: Task, folder: Path, expected: Mapping[str, LazyTensor], progress: Progress
) -> int:
    return verify_tensors(task.load_stock, task.architecture, folder, expected, progress)


@contextmanager
def _without_code(folder: Path) -> Iterator[Path]:
    """Link everything except the Python files, which some mlx-vlm processors run regardless."""
    with tempfile.TemporaryDirectory() as name:
        for entry in folder.iterdir():
            if entry.suffix != ".py":
                Path(name, entry.name).symlink_to(entry.absolute())
        yield Path(name)


def _cannot_open(task: Task, error: Exception, folder: Path, hides_code: bool) -> QuantizationError:
    source = task.origin.source.folder
    cause = cause_text(str(error).replace(str(folder), str(source)))
    remedy = "fix the source's config, tokenizer, processor or chat template"
    if isinstance(error, ImportError):
        remedy = "install what it lacks"
    elif hides_code or "trust_remote_code" in str(error):
        remedy = "if it needs the source's own code, read that and pass --trust-remote-code"
    return QuantizationError(
        f"{task.library} would not open the result of {source} ({type(error).__name__}: {cause}), "
        f"so nothing was published; {remedy}"
    )


def verify_opening(task: Task, folder: Path, progress: Progress) -> list[str]:
    """Open the result as a user would. Return the parts that opened in addition to the model."""
    if not task.can_be_opened:
        return []
    hides_code = not task.origin.trusted and any(folder.glob("*.py"))
    with _without_code(folder) if hides_code else loadable_path(folder) as shown:
        try:
            opened = task.open_as_user(shown)
        # transformers raises many kinds of error, including OSError for a bad file.
        except Exception as error:
            if is_machine_failure(error):
                raise
            raise _cannot_open(task, error, shown, hides_code) from error
    if opened.objection:
        progress.warn(f"{task.library} opens the result, but {opened.objection}.")
    if opened.lacks_processor:
        progress.note(f"{task.library}'s `load` needs a processor, which the source lacks too.")
    return opened.parts


def verify_layout(
    task: Task, folder: Path, expected: Mapping[str, LazyTensor], progress: Progress
) -> None:
    """Check a result's small files and headers, before any long work."""
    with _refusing(task.architecture), stock_code(), loadable_path(folder) as path:
        check_shapes(expected, stock_weights(task.load_stock, path, expected))
    verify_opening(task, folder, progress)
