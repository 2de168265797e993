"""A model in memory, ready to run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.api.load_quantized import load_cast, load_quantized, loading_options
from mlxq.api.open_model import OpenModel, Provenance
from mlxq.api.options import PathLike
from mlxq.api.save import restore_saved
from mlxq.arch.tokenizer import load_stock_tokenizer
from mlxq.engine.materialize import materialize
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.formats.source import CONFIG, LAYERS
from mlxq.hub.download import locate
from mlxq.nn._loading import load_weights
from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.runtime.limits import MOST_TOKENS, check_range
from mlxq.runtime.long_work import long_work
from mlxq.runtime.streams import evaluated


@long_work()
def load(
    path_or_repo: PathLike,
    model: nn.Module | None = None,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> tuple[nn.Module, Any]:
    """The model and the tokenizer of a float or quantized checkpoint, as `mlx_lm.load` gives them.

    The model is in evaluation mode. The tokenizer is None if the checkpoint has none.

    Args:
        model: A freshly built model to load into, where the architecture is your own.
        options: Those of `convert_model` that choose schemes and a method. With a size, such as
            `bits=4`, the source is quantized as it is read, and is never held as floats. Without
            one, only `dtype`, `text_only` and `drop` are taken, and nothing is quantized.
    """
    progress, asked = progress or Progress(), loading_options(options)
    changes = asked.names_a_size or asked.dtype is not None
    if changes and model is not None:
        raise OptionError("with model=, load the floats and then call mlxq.quantize_model")
    folder = locate(path_or_repo, revision)
    if changes and LAYERS in folder.names:
        raise OptionError(f"{folder} is from mlxq.save; load it, and then call mlxq.quantize_model")
    if LAYERS in folder.names and CONFIG not in folder.names:
        if model is None:
            raise SourceError(f"{folder} has no {CONFIG}; build the model, and pass it as model=")
        return restore_saved(model, folder).eval(), None
    # What a program's own model lacks of the source is the program's business.
    omissions = replace(asked._omissions, tolerated=model is not None)
    opened = OpenModel(folder, progress, trust_remote_code, omissions=omissions)
    if not changes:
        return _load(opened, model), opened.task.preprocessor()
    model = (load_quantized if asked.names_a_size else load_cast)(opened, asked, progress)
    opened.task.make_ready(model)
    vars(model)[Provenance.KEY] = Provenance.of(opened)
    return model.eval(), opened.task.preprocessor()


def _weights_for(model: nn.Module, opened: OpenModel) -> dict[str, mx.array]:
    """From the source's own files, through the model's `sanitize`, as a stock loader does it."""
    source = opened.source
    tensors = source.stored_tensors() if source.format == MLX else source.tensors()
    arrays = {name: evaluated(t.read().astype(t.dtype)) for name, t in tensors.items()}
    if isinstance(model, opened.architecture.model_class):
        return opened.architecture.sanitize(model, arrays)
    return model.sanitize(arrays) if hasattr(model, "sanitize") else arrays


def _load(opened: OpenModel, model: nn.Module | None) -> nn.Module:
    folder = opened.download().folder
    if LAYERS in folder.names:
        model = restore_saved(opened.architecture.build() if model is None else model, folder)
    elif model is not None:
        model = load_weights(model, _weights_for(model, opened))
    else:
        opened.task.make_ready(model := materialize(opened.model))
    vars(model)[Provenance.KEY] = Provenance.of(opened)
    return model.eval()


def generate_text(
    checkpoint: PathLike, prompt: str, revision: str | None, trust_remote_code: bool, **asked: Any
) -> Iterator[str]:
    check_range("--max-tokens", asked["max_tokens"], 1, MOST_TOKENS)
    check_range("--temperature", asked["temperature"], 0, 100)
    opened = OpenModel(checkpoint, Progress(), trust_remote_code, revision)
    writer = opened.task.writer(partial(_load, opened, None))
    tokenizer = load_stock_tokenizer(opened.task.origin, opened.architecture)
    return writer.stream(tokenizer, prompt, **asked)
