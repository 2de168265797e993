"""What a config means to transformers, whose config classes need no PyTorch."""

import copy
import warnings
from contextlib import suppress
from typing import Any

from mlxq.model.arch.config import Config
from mlxq.runtime import SourceError, blaming


def resolved(section: Config) -> Config | None:
    """Return the settings that transformers has for this model type, with its defaults filled in.

    Keys that its config class lacks are left out. None means that it does not know the model.
    """
    from transformers import CONFIG_MAPPING

    kind = section.get("model_type")
    if kind not in CONFIG_MAPPING:
        return None
    with (
        suppress(SourceError),
        blaming(SourceError, "transformers rejects the config"),
        warnings.catch_warnings(action="ignore"),  # It remarks on older spellings.
    ):
        known = CONFIG_MAPPING[kind]().to_dict()
        given = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(section)).to_dict()
        return {key: given.get(key) for key in known}
    return None


def default_of(section: Config, key: str) -> Any:
    """Return transformers' default for a setting, or the given value if it has no such key."""
    defaults = resolved({"model_type": section.get("model_type")}) or {}
    return defaults.get(key, section[key])


def sliding_window(section: Config) -> int | None:
    """Return the window that transformers gives some layer, if the context can exceed it."""
    window = section.get("sliding_window")
    if not isinstance(window, int) or section.get("use_sliding_window") is False:
        return None
    if not 0 < window < (section.get("max_position_embeddings") or window + 1):
        return None
    settings = resolved(section) or {}
    kinds = settings.get("layer_types") or ["sliding_attention"]
    return window if settings.get("sliding_window") and "sliding_attention" in kinds else None


def add_layer_types(section: Config, known: set[str]) -> None:
    """List which layers have a sliding window, where transformers derives that from other keys."""
    derives_them = "sliding_window_pattern" in known
    is_missing = "layer_types" in known and not (derives_them or section.get("layer_types"))
    if is_missing and sliding_window(section):
        kinds = (resolved(section) or {}).get("layer_types") or []
        if set(kinds) == {"full_attention", "sliding_attention"}:
            section["layer_types"] = kinds
