"""The child process that runs `--tasks`. It imports MLX only after it has chosen the BLAS."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from mlxq.runtime.children import serve_parent
from mlxq.runtime.cpu.process import tune_cpu


def _load_source(where: str, adapter: str | None, trusted: bool) -> tuple[Any, Any]:
    """Load the source as a conversion reads it. Stock mlx-lm misreads many configs and formats."""
    from mlxq.model.arch.unused import Omissions
    from mlxq.model.engine.materialize import materialize
    from mlxq.runtime import Silence
    from mlxq.source.binding import download_and_bind
    from mlxq.source.opening import open_model

    omissions = Omissions(text_only=True, tolerated=True)
    opened = open_model(where, Silence(), trusted, None, adapter, omissions=omissions)
    bound = download_and_bind(opened, Silence())
    return materialize(bound.model).eval(), bound.task.preprocessor()


def _score(request: bytes) -> bytes:
    tune_cpu()
    from mlxq.model.arch.harness import load_checkpoint, score_models

    asked = json.loads(request)
    trusted = asked["trusted"]
    loaders = [partial(_load_source, asked["source"], asked["adapter"], trusted)]
    loaders += [partial(load_checkpoint, Path(x), trusted) for x in asked["checkpoints"]]
    return json.dumps(score_models(loaders, asked["tasks"], asked["limit"]), default=float).encode()


if __name__ == "__main__":
    serve_parent(_score)
