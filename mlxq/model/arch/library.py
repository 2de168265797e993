"""Importing the architecture libraries. That is slow, so each is imported on first use."""

import importlib.util
import resource
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

INSTALL_VLM = "`pip install 'mlxq[vlm]'`"
INSTALL_AUDIO = "`pip install 'mlxq[audio]'`"
# With mistral-common installed, the default tokenizer would encode control tokens as plain text.
PLAIN_TOKENIZER = {"mistral_format": False}
# On import, mlx-lm sets the hard limit on open files to this.
_MLX_LM_OPEN_FILES = 4096


def _import_without_raising_limit() -> None:
    """Import mlx-lm under a lower hard limit (`ulimit -n`), which it would fail to raise."""
    set_limit = resource.setrlimit
    resource.setrlimit = lambda *_: None
    try:
        import_module("mlx_lm.utils")
    finally:
        resource.setrlimit = set_limit


@cache
def mlx_lm() -> ModuleType:
    """Return the library, with its `utils` imported."""
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < _MLX_LM_OPEN_FILES:
        _import_without_raising_limit()
    import mlx_lm.utils

    return mlx_lm


@cache
def mlx_vlm() -> Any:
    """Return the library, or None without the `vlm` extra."""
    if importlib.util.find_spec("mlx_vlm") is None:
        return None
    mlx_lm()
    import mlx_vlm.embedding_loader
    import mlx_vlm.models.cache
    import mlx_vlm.reranker_loader
    import mlx_vlm.utils

    return mlx_vlm


@cache
def mlx_audio() -> Any:
    """Return mlx-audio's speech recognition package, or None without the `audio` extra."""
    if importlib.util.find_spec("mlx_audio") is None:
        return None
    mlx_lm()
    import mlx_audio.stt.models.whisper.audio
    import mlx_audio.stt.utils

    return mlx_audio.stt


def auto_tokenizer(folder: Path, trusted: bool) -> Any:
    """Return transformers' own tokenizer object."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, **PLAIN_TOKENIZER)
