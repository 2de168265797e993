"""Scoring checkpoints against their source."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from mlxq.api.open_model import OpenModel
from mlxq.api.options import PathLike
from mlxq.api.verification import verify_reading
from mlxq.engine.layers import unreached_parts
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.formats.text import read_text
from mlxq.quality.agreement import NotLoadable
from mlxq.quality.measures import inputs_of
from mlxq.runtime import OptionError, Progress, SourceError, blaming, some_of
from mlxq.runtime.limits import MOST_TOKENS, check_range
from mlxq.runtime.long_work import long_work
from mlxq.tasks.task import Scoring, Task

_MOST_WINDOWS = 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """One checkpoint's scores.

    Attributes:
        bytes: Of its weight files. `bpw` is their bits over the source's parameter count.
        kl: Mean KL(source ‖ checkpoint) in nats a token.
        kl_stderr: Its standard error over windows. None for a single window.
        kl_p99: Its 99th percentile over tokens.
        top1: The share of positions where both models put the same token first.
        by_domain: The KL on each kind of built-in text. None for any other text.
        by_position: The KL in each quarter of the window, by its tokens, as `"1-128"`.
        cosine: For an embedding model, in place of those: the mean cosine with the source's.
        figures: All that was measured for this kind of model, the chief figure first.
    """

    checkpoint: str
    bytes: int
    bpw: float
    windows: int
    length: int
    kl: float | None = None
    kl_stderr: float | None = None
    kl_p99: float | None = None
    top1: float | None = None
    ppl: float | None = None
    source_ppl: float | None = None
    cosine: float | None = None
    cosine_stderr: float | None = None
    cosine_min: float | None = None
    figures: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    by_domain: dict[str, float] | None = field(default=None, hash=False)
    by_position: dict[str, float] | None = field(default=None, hash=False)


def scoring_data(text: PathLike | None, data: PathLike | None) -> Path | None:
    """Return the path of `--text` or `--data`, after refusing what can be refused at once."""
    if text is not None and data is not None:
        raise OptionError("--text cannot be combined with --data")
    given = next((Path(path).expanduser() for path in (text, data) if path is not None), None)
    if given and not given.exists():
        raise SourceError(f"cannot read {given}: there is no such file")
    if given and text is not None and given.is_file() and not read_text(given).strip():
        raise SourceError(f"{given} has no text")
    return given


def _verify(opened: OpenModel, progress: Progress) -> None:
    try:
        verify_reading(opened, progress)
    except NotLoadable as error:
        if opened.source.format == MLX:
            progress.warn(f"{opened.folder} is of no use to {opened.task.library}: {error}.")


def open_checkpoints(
    source: OpenModel, names: Sequence[PathLike], progress: Progress
) -> list[OpenModel]:
    others = [OpenModel(name, progress, source.trust_remote_code, as_stock=True) for name in names]
    for other in others:
        if not source.task.shared_with(other.task):
            raise SourceError(f"{other.folder} is another kind of model than {source.folder}")
    for other in others:
        _verify(other.download(), progress)
    return others


def _shared_task(source: OpenModel, others: list[OpenModel], progress: Progress) -> Task:
    """One for all, so that their figures can be compared."""
    for other in others:
        if (task := source.task.shared_with(other.task)) and task is not source.task:
            progress.warn(f"{other.folder} lacks its source's tower, so only text can be scored.")
            return task
    return source.task


def _parameters(source: OpenModel, other: OpenModel) -> int:
    is_whole = source.task.shared_with(other.task) is source.task
    return sum(tensor.size for tensor in (source if is_whole else other).model.tensors.values())


@long_work()
def evaluate_models(
    source: PathLike,
    checkpoints: PathLike | Sequence[PathLike],
    *,
    text: PathLike | None = None,
    windows: int | None = None,
    length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    data: PathLike | None = None,
) -> list[Evaluation]:
    """Compare MLX checkpoints with their source in float32, one layer in memory at a time.

    Args:
        source, checkpoints: Folders or Hub ids. `revision` is the source's.
        text: A UTF-8 file. By default, built-in text that calibration never sees.
        data: In its place, what else the model takes: a folder of pictures or of recordings, or
            a file of queries with passages.
        windows, length: By default 8 of 512 tokens (for embeddings, 64 of 32), spread
            evenly over the text.
    """
    progress = progress or Progress()
    check_range("--windows", windows, 1, _MOST_WINDOWS)
    check_range("--length", length, 2, MOST_TOKENS)
    given = scoring_data(text, data)
    names = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    reference = OpenModel(source, progress, trust_remote_code, revision)
    others = open_checkpoints(reference, names, progress)
    task, results = _shared_task(reference, others, progress), []
    _verify(reference.download(), progress)
    with blaming(SourceError, "cannot run the models"):
        models = [other.model for other in others]
        scores = task.evaluate(reference.model, models, Scoring(progress, given, windows, length))
        for other, figures in zip(others, scores, strict=True):
            if parts := unreached_parts(other.model, task.examples(figures)):
                untried = other.task.library == "mlx-vlm" and "pictures" not in figures
                progress.warn(
                    f"The figures of {other.folder} come from {inputs_of(figures)}, which does not "
                    f"reach its quantized {some_of(parts)}."
                    + " No image or sound was tried."
                    * untried
                )
            known = {f.name: figures[f.name] for f in fields(Evaluation) if f.name in figures}
            name, size = other.source.name, other.source.nbytes
            bpw = 8 * size / _parameters(reference, other)
            results.append(Evaluation(name, size, bpw, **known, figures=figures))
    return results
