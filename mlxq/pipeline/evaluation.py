"""Scoring checkpoints against their source."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxq.pipeline.opening import OpenModel
from mlxq.pipeline.options import PathLike
from mlxq.pipeline.texts import evaluation_text
from mlxq.quality.divergence import divergences, spread_windows
from mlxq.quality.similarity import similarities
from mlxq.runtime.errors import OptionError, SourceError
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import some_of

# (windows, tokens in each)
_USUAL, _USUAL_FOR_EMBEDDINGS = (8, 512), (64, 32)


@dataclass(frozen=True)
class Evaluation:
    """One checkpoint's scores.

    Attributes:
        bytes: Of its weight files. `bpw` is their bits over the source's parameter count.
        kl: Mean KL(source ‖ checkpoint) in nats a token.
        kl_stderr: Its standard error over windows. None for a single window.
        kl_p99: Its 99th percentile over tokens.
        top1: The share of positions where both models put the same token first.
        cosine: For an embedding model, in place of those: the mean cosine with the source's.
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


def compare(
    source: OpenModel,
    checkpoints: Sequence[OpenModel],
    text: str,
    windows: int | None,
    length: int | None,
    progress: Progress,
) -> list[dict[str, Any]]:
    """Where `windows` or `length` is None, it shrinks to what the text and the model allow."""
    tokenizer, context = source.tokenizer, source.architecture.context_length
    generates = source.architecture.writes_text
    if other := next((c for c in checkpoints if c.architecture.writes_text != generates), None):
        raise SourceError(f"{other.folder} is another kind of model than {source.folder}")
    # An encoder takes each window as a sentence of its own, between its special tokens.
    tokens = tokenizer.encode(text, special=generates)
    opening, closing = ([], []) if generates else (tokenizer.opening, tokenizer.closing)
    context -= len(opening + closing)
    if length is not None and length > context:
        raise OptionError(f"--length {length} is more than the model's context of {context}")
    usual_windows, usual_length = _USUAL if generates else _USUAL_FOR_EMBEDDINGS
    length = length or max(2, min(usual_length, context, len(tokens) // (windows or 1)))
    windows = windows or max(1, min(usual_windows, len(tokens) // length))
    if len(tokens) < windows * length:
        raise SourceError(
            f"the text has {len(tokens)} tokens, fewer than {windows} windows of {length}; give a "
            "longer --text, or lower --windows or --length"
        )
    models = [checkpoint.model for checkpoint in checkpoints]
    spread = np.array(
        [[*opening, *window, *closing] for window in spread_windows(tokens, windows, length)],
        np.int32,
    )
    measure: Any = divergences if generates else similarities
    return [asdict(result) for result in measure(source.model, models, spread, progress)]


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
) -> list[Evaluation]:
    """Compare MLX checkpoints with their source in float32, one layer in memory at a time.

    Args:
        source, checkpoints: Folders or Hub ids. `revision` is the source's.
        text: A UTF-8 file. By default, built-in text that calibration never sees.
        windows, length: By default 8 of 512 tokens (for embeddings, 64 of 32), spread
            evenly over the text.
    """
    progress = progress or Progress()
    if (windows is not None and windows < 1) or (length is not None and length < 2):
        raise OptionError("--windows must be at least 1, and --length at least 2")
    content = evaluation_text(None if text is None else Path(text).expanduser())
    names = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    reference = OpenModel(source, progress, trust_remote_code, revision)
    others = [OpenModel(name, progress, trust_remote_code) for name in names]
    for opened in (reference, *others):
        opened.download()
    for other in others:
        if unused := [name for name in other.binding.dropped if other.source.format]:
            progress.warn(f"{other.folder} has tensors that are not used: {some_of(unused)}")
    parameters = sum(tensor.size for tensor in reference.model.tensors.values())
    scores = compare(reference, others, content, windows, length, progress)
    return [
        Evaluation(o.source.name, o.source.nbytes, 8 * o.source.nbytes / parameters, **figures)
        for o, figures in zip(others, scores, strict=True)
    ]
