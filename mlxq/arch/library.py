"""Importing the libraries of architectures, which is slow and so waits until one is needed."""

import contextlib
import importlib.util
import logging
import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxq.runtime import replaced

INSTALL_VLM, INSTALL_AUDIO = (f"`pip install 'mlxq[{extra}]'`" for extra in ("vlm", "audio"))


@cache
def mlx_lm() -> ModuleType:
    set_limit = resource.setrlimit

    def set_limit_if_allowed(kind: int, limits: tuple[int, int]) -> None:
        with contextlib.suppress(ValueError, OSError):
            set_limit(kind, limits)

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # mlx-lm raises the limit on open files as it loads, which fails under `ulimit -n 1024`.
    with replaced(resource, "setrlimit", set_limit_if_allowed):
        import mlx_lm.utils
    return mlx_lm


@cache
def mlx_vlm() -> Any:
    """None without the `vlm` extra."""
    if importlib.util.find_spec("mlx_vlm") is None:
        return None
    mlx_lm()
    import mlx_vlm.embedding_loader
    import mlx_vlm.models.cache
    import mlx_vlm.reranker_loader
    import mlx_vlm.utils

    # The library logs an error for each model_type that it is asked about and lacks.
    logging.getLogger().addFilter(lambda record: record.funcName != "get_model_and_args")
    return mlx_vlm


@cache
def mlx_audio() -> Any:
    """Its speech recognition. None without the `audio` extra."""
    if importlib.util.find_spec("mlx_audio") is None:
        return None
    mlx_lm()
    import mlx_audio.stt.models.whisper.audio
    import mlx_audio.stt.utils

    return mlx_audio.stt


def auto_tokenizer(folder: Path, trusted: bool) -> Any:
    """transformers' own tokenizer object."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """transformers would complain to the user of arguments that mlx-vlm passes to it."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
