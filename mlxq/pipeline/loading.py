"""A model in memory, ready to run."""

from typing import Any

import mlx.nn as nn

from mlxq.arch.tokenizer import load_stock_tokenizer
from mlxq.passes.materialize import materialize
from mlxq.pipeline.opening import OpenModel
from mlxq.pipeline.options import PathLike
from mlxq.runtime.progress import Progress


def load(
    path_or_repo: PathLike, *, revision: str | None = None, trust_remote_code: bool = False
) -> tuple[nn.Module, Any]:
    """The model and the tokenizer of a float or quantized checkpoint, as `mlx_lm.load` gives them.

    The tokenizer is None if the checkpoint has none.
    """
    opened = OpenModel(path_or_repo, Progress(), trust_remote_code, revision).download()
    model, tokenizer = materialize(opened.bind().model), None
    if opened.source.has_tokenizer:
        tokenizer = load_stock_tokenizer(opened.source, opened.architecture, trust_remote_code)
    return model, tokenizer
