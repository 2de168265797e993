"""A model in memory, ready to run."""

from typing import Any

import mlx.nn as nn

from mlxq.arch.tokenizer import load_stock_tokenizer
from mlxq.formats.source import CONFIG, LAYERS
from mlxq.hub.download import locate
from mlxq.nn._loading import load_weights
from mlxq.passes.materialize import materialize
from mlxq.pipeline.opening import OpenModel
from mlxq.pipeline.options import PathLike
from mlxq.pipeline.saving import restore_saved
from mlxq.runtime.errors import SourceError
from mlxq.runtime.progress import Progress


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
    folder, tokenizer = locate(path_or_repo, revision), None
    if LAYERS in folder.names and CONFIG not in folder.names:
        if model is None:
            raise SourceError(f"{folder} has no {CONFIG}; build the model, and pass it as model=")
        return restore_saved(model, folder), None
    opened = OpenModel(folder, Progress(), trust_remote_code).download()
    if LAYERS in folder.names:
        model = restore_saved(opened.architecture.build() if model is None else model, folder)
    elif model is not None:
        model = load_weights(model, folder.root)
    else:
        model = materialize(opened.bind().model)
    if opened.source.has_tokenizer:
        tokenizer = load_stock_tokenizer(opened.source, opened.architecture, trust_remote_code)
    in_repo = f"{folder}/{folder.chosen or ''}"
    where = in_repo if folder.repo_id else str(opened.source.location)
    vars(model)["_origin"] = {
        "where": where,
        "revision": folder.commit,
        "trust_remote_code": trust_remote_code,
    }
    return model, tokenizer
