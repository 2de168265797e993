"""Every private name of the stock libraries that mlxq uses. A test fails when one changes."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.arch.library import mlx_lm


def lm_classes(config: dict[str, Any]) -> tuple[type, type] | None:
    """mlx-lm's Model and ModelArgs, if it has them."""
    get_classes = mlx_lm().utils._get_classes
    try:
        return get_classes(config)
    except (ValueError, AttributeError, KeyError, TypeError):
        return None


def decode_floats(config: dict[str, Any]) -> dict[str, Any]:
    """A copy, with the tags that transformers writes for infinite numbers as those numbers."""
    return mlx_lm().utils._decode_tagged_floats(config)


def encode_floats(config: dict[str, Any]) -> dict[str, Any]:
    return mlx_lm().utils._encode_tagged_floats(config)


def forget_positions(language_model: nn.Module) -> None:
    """mlx-vlm's Qwen models would reuse those of another batch."""
    if hasattr(language_model, "_position_ids"):
        language_model._position_ids = None


def share_positions(embedder: nn.Module, length: int) -> None:
    """Qwen3-VL's reuses those that it finds in mid-pass. Those of one long row suit any batch."""
    inner: Any = getattr(embedder, "language_model", None)
    if hasattr(inner, "_position_ids"):
        longest = max(length, 0 if inner._position_ids is None else inner._position_ids.shape[-1])
        inner._position_ids = inner.get_rope_index(mx.zeros((1, longest), mx.int32))[0]
