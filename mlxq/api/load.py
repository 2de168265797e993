"""A model in memory, ready to run."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.api.open_model import OpenModel
from mlxq.api.options import PathLike
from mlxq.api.save import restore_saved
from mlxq.arch.generation import TextModel
from mlxq.engine.materialize import materialize
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.formats.source import CONFIG, LAYERS
from mlxq.hub.download import locate
from mlxq.nn._loading import load_weights
from mlxq.runtime.errors import OptionError, SourceError
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.progress import Progress
from mlxq.runtime.streams import evaluated


@bounded_cache()
def load(
    path_or_repo: PathLike,
    model: nn.Module | None = None,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[nn.Module, Any]:
    """The model and the tokenizer of a float or quantized checkpoint, as `mlx_lm.load` gives them.

    The tokenizer is None if the checkpoint has none.

    Args:
        model: A freshly built model to load into, where the architecture is your own.
    """
    folder = locate(path_or_repo, revision)
    if LAYERS in folder.names and CONFIG not in folder.names:
        if model is None:
            raise SourceError(f"{folder} has no {CONFIG}; build the model, and pass it as model=")
        return restore_saved(model, folder), None
    return _load(OpenModel(folder, Progress(), trust_remote_code), model)


def _weights_for(model: nn.Module, opened: OpenModel) -> dict[str, mx.array]:
    """From the source's own files, through the model's `sanitize`, as a stock loader does it."""
    source = opened.source
    tensors = source.stored_tensors() if source.format == MLX else source.tensors()
    arrays = {
        name: evaluated(tensor.read().astype(tensor.dtype)) for name, tensor in tensors.items()
    }
    if opened.architecture.is_own(model):
        return opened.architecture.sanitize(model, arrays)
    return model.sanitize(arrays) if hasattr(model, "sanitize") else arrays


def _load(opened: OpenModel, model: nn.Module | None) -> tuple[nn.Module, Any]:
    folder, source, trusted = opened.download().folder, opened.source, opened.trust_remote_code
    if LAYERS in folder.names:
        model = restore_saved(opened.architecture.build() if model is None else model, folder)
    elif model is not None:
        model = load_weights(model, _weights_for(model, opened))
    else:
        model = materialize(opened.model)
    # For `save`, which takes the config and the tokenizer from there.
    where = f"{folder}/{folder.chosen or ''}" if folder.repo_id else str(source.location)
    vars(model)["_origin"] = {
        "where": where,
        "revision": folder.commit,
        "trust_remote_code": trusted,
    }
    if not source.has_tokenizer:
        return model, None
    return model, opened.stock_tokenizer()


def load_for_text(
    where: PathLike, revision: str | None, trust_remote_code: bool
) -> tuple[TextModel, Any]:
    opened = OpenModel(where, Progress(), trust_remote_code, revision)
    if not opened.architecture.writes_text:
        raise OptionError(f"{where} writes no text; its README.md shows how to use it")
    if not opened.source.has_tokenizer:
        raise SourceError(f"{where} has no tokenizer")
    module, tokenizer = _load(opened, None)
    return TextModel(opened.architecture, module), tokenizer
