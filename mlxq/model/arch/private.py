"""Every private name of the stock libraries that mlxq uses. A test fails when one changes."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.library import mlx_lm
from mlxq.nn.module_tree import clone


def lm_classes(config: dict[str, Any]) -> tuple[type, type] | None:
    """Return mlx-lm's Model and ModelArgs, if it has them."""
    get_classes = mlx_lm().utils._get_classes
    try:
        return get_classes(config)
    except (ValueError, AttributeError, KeyError, TypeError):
        return None


def decode_floats(config: dict[str, Any]) -> dict[str, Any]:
    """Copy a config, decoding transformers' tags for infinite numbers."""
    return mlx_lm().utils._decode_tagged_floats(config)


def encode_floats(config: dict[str, Any]) -> dict[str, Any]:
    return mlx_lm().utils._encode_tagged_floats(config)


def _forget_positions(language_model: nn.Module) -> None:
    """Clear the positions that mlx-vlm's Qwen models would reuse from another batch."""
    if hasattr(language_model, "_position_ids"):
        language_model._position_ids = None


def continue_text(language_model: nn.Module, rows: int) -> None:
    """Make the model take positions from its cache, not from its last batch, which images shift."""
    _forget_positions(language_model)
    if hasattr(language_model, "_rope_deltas"):
        language_model._rope_deltas = mx.zeros((rows, 1), mx.int32)


def without_positions(module: nn.Module) -> nn.Module:
    """Make a shallow copy for one batch.

    Some models store a batch's positions in themselves, but we run several batches at once. Metal's
    kernel does not broadcast another batch's positions. It reads past their end instead.
    """
    if "language_model" not in module:
        return clone(module)
    language_model = clone(module.language_model)
    _forget_positions(language_model)
    return clone(module, language_model=language_model)


def whisper_processor(model: nn.Module) -> Any:
    """Return the processor that mlx-audio's loader gave the model, or None if it failed."""
    return model._processor
