"""Scoring checkpoints against their source."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.api.open_model import OpenModel
from mlxq.api.options import PathLike
from mlxq.api.verification import NotLoadable, verify_reading
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.quality.divergence import divergences, spread_windows
from mlxq.quality.similarity import similarities
from mlxq.runtime.errors import OptionError, SourceError, blaming
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import some_of
from mlxq.tasks.text.windows import evaluation_text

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
    open_each: bool = False,
) -> list[dict[str, Any]]:
    """Where `windows` or `length` is None, it shrinks to what the text and the model allow.

    With `open_each`, every window starts as a sequence does: some models fail without that.
    """
    if source.architecture.output is None:
        raise SourceError(
            f"{source.folder} neither writes nor embeds text, so mlxq cannot score it"
        )
    tokenizer, context = source.tokenizer, source.architecture.context_length
    generates = source.architecture.writes_text
    if other := next((c for c in checkpoints if c.architecture.writes_text != generates), None):
        raise SourceError(f"{other.folder} is another kind of model than {source.folder}")
    # An encoder takes each window as a sentence of its own, between its special tokens.
    tokens = tokenizer.encode(text, special=generates and not open_each)
    opening = tokenizer.opening if open_each or not generates else []
    closing = [] if generates else tokenizer.closing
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


def parts_of(paths: Collection[str], among: Iterable[str]) -> list[str]:
    """The largest modules that hold these layers and none of the others."""

    def holders(path: str) -> list[str]:
        return list(accumulate(re.sub(r"\d+(?=\.)", "*", path).split("."), "{}.{}".format))

    shared = {holder for path in among if path not in paths for holder in holders(path)}
    return sorted(
        {own[0] for path in paths if (own := [h for h in holders(path) if h not in shared])}
    )


def unreached_parts(checkpoint: OpenModel, length: int) -> list[str]:
    """Those with quantized layers that so much text does not pass through, such as a tower."""
    model = checkpoint.model
    reached = model.schedule([mx.zeros((1, length), mx.int32)]).order
    return parts_of({p for p in model.layers.keys() - reached if model.weight(p).encoding}, reached)


def _verify(opened: OpenModel, progress: Progress) -> None:
    try:
        verify_reading(opened)
    except NotLoadable as error:
        if opened.source.format == MLX:
            progress.warn(
                f"{opened.folder} is of no use to {opened.architecture.library}: {error}."
            )


@bounded_cache()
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
    others = [OpenModel(name, progress, trust_remote_code, as_stock=True) for name in names]
    for opened in (reference, *others):
        _verify(opened.download(), progress)
    parameters = sum(tensor.size for tensor in reference.model.tensors.values())
    with blaming(SourceError, "cannot run the models"):
        scores = compare(reference, others, content, windows, length, progress)
        for other in others:
            if parts := unreached_parts(other, scores[0]["length"]):
                progress.warn(
                    f"The figures of {other.folder} come from text alone, which does not reach its "
                    f"quantized {some_of(parts)}."
                    + " No image or sound was tried."
                    * (other.architecture.library == "mlx-vlm")
                )
    return [
        Evaluation(o.source.name, o.source.nbytes, 8 * o.source.nbytes / parameters, **figures)
        for o, figures in zip(others, scores, strict=True)
    ]
