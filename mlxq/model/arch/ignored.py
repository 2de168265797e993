"""Settings of a language model that transformers applies and the stock code ignores.

No architecture is named here. The model is built and traced on weights that take no memory: with
the setting, with another value, and with one that fails in any arithmetic. If all three give the
same graph, its code does not follow that setting.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch import config as configs
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.config import Config
from mlxq.model.arch.graph import operation_counts
from mlxq.model.arch.transformers_view import default_of, sliding_window
from mlxq.runtime import SourceError, blaming

_TRACED_TOKENS = 8
_NOT_A_NUMBER = "unusable"
# transformers reads these for some architecture whose MLX code always assumes the default.
_ARITHMETIC = (
    *("hidden_act", "hidden_activation", "activation_function", "clip_qkv", "norm_topk_prob"),
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "rope_interleave"),
)


@dataclass(frozen=True)
class IgnoredSetting:
    """A `setting`, and the context in `tokens` up to which the model is right without it."""

    setting: str
    tokens: int

    def limit_text(self, library: str | None) -> str:
        """Describe the limit, as a phrase that follows "it is"."""
        return (
            f"right only up to a context of {self.tokens:,} tokens, since {library} ignores its "
            f"{self.setting}"
        )


def _constants(value: Any, seen: set[int]) -> Iterator[object]:
    """Yield the classes, floats and constant arrays that a model holds, outside its config."""
    if isinstance(value, float):
        yield value
    elif isinstance(value, mx.array):
        yield value.tolist() if value.ndim < 2 else value.shape
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _constants(each, seen)
    elif id(value) not in seen and not is_dataclass(value):
        is_module = isinstance(value, nn.Module)
        if not (is_module or type(value).__module__.startswith(("mlx_lm.", "mlx_vlm."))):
            return
        seen.add(id(value))
        yield type(value).__name__
        parts = dict(getattr(value, "__dict__", {}))
        if is_module:  # Its public arrays are parameters.
            parts |= {k: x for k, x in value.items() if k[0] == "_" or not isinstance(x, mx.array)}
        yield from _constants(list(parts.values()), seen)


def _computation(architecture: Architecture, change: Callable[[Config], None]) -> object:
    """Return a value that differs if the model computes something else with a changed config."""
    config = copy.deepcopy(architecture.config)
    for section in configs.sections(config):
        change(section)
    twin = architecture.with_config(config)
    module = twin.build_blank(mx.float32)
    constants = list(_constants(module, set()))
    tokens = mx.zeros((1, _TRACED_TOKENS), mx.int32)
    return constants, operation_counts(twin.logits(module, tokens, twin.make_cache(module)))


def _is_ignored(architecture: Architecture, *changes: Callable[[Config], None]) -> bool:
    """Whether no change alters the model. One that makes it fail shows that the setting is used."""
    with suppress(SourceError), blaming(SourceError, "the model does not run"):
        unchanged = _computation(architecture, lambda _: None)
        return all(_computation(architecture, change) == unchanged for change in changes)
    return False


def _set(key: str, value: Any, section: Config) -> None:
    if key in section:
        section[key] = value


def _ignores(architecture: Architecture, key: str, other: Any) -> bool:
    return _is_ignored(architecture, *(partial(_set, key, x) for x in (_NOT_A_NUMBER, other)))


def _spoil_rope_scaling(section: Config) -> None:
    for scaling in configs.rope_scalings(section):
        scaling["factor"] = _NOT_A_NUMBER


def _remove_rope_scaling(section: Config) -> None:
    for scaling in configs.rope_scalings(section):
        scaling |= {"type": "default", "rope_type": "default", "factor": 1.0}
    if not configs.has_rope_by_layer(section) and "rope_scaling" in section:
        section["rope_scaling"] = None


def _meaning(value: Any) -> Any:
    """Merge the names of one activation function, and of its approximations."""
    if not isinstance(value, str):
        return value or None
    # "vision" lets only the tokens of an image attend both ways, which does not affect text.
    return None if value == "vision" else re.sub(".*gelu.*", "gelu", value).replace("swish", "silu")


def _rope_limit(scaling: Config, section: Config, longest: int) -> int:
    """Return the context that the model had before this scaling extended it."""
    kind = configs.rope_type(scaling)
    if kind == "dynamic":  # It takes effect only beyond the model's own context.
        return longest
    if kind == "linear":  # It changes every position.
        return longest if scaling.get("factor", 1) == 1 else 0
    key = "original_max_position_embeddings"
    return int(scaling.get(key) or section.get(key) or longest)


def _ignored_settings(architecture: Architecture) -> Iterator[IgnoredSetting]:
    section = configs.sections(architecture.config)[-1]
    longest = architecture.context_length
    for key in (key for key in _ARITHMETIC if section.get(key) is not None):
        if key == "use_bidirectional_attention" and section is not architecture.config:
            continue  # A multimodal model makes the masks for its language model itself.
        default = default_of(section, key)
        is_usual = _meaning(section[key]) == _meaning(default)
        if not is_usual and _ignores(architecture, key, default):
            yield IgnoredSetting(f"{key} = {section[key]}", 0)
    window = sliding_window(section)
    if window and _ignores(architecture, "sliding_window", _TRACED_TOKENS // 4):
        yield IgnoredSetting("sliding_window", window)
    if scalings := configs.rope_scalings(section):
        scaling = scalings[0]
        limit = _rope_limit(scaling, section, longest)
        # The usual way to turn YaRN on leaves `max_position_embeddings` as it was.
        extends = limit < longest or configs.rope_type(scaling) == "yarn"
        if extends and _is_ignored(architecture, _spoil_rope_scaling, _remove_rope_scaling):
            yield IgnoredSetting(f"rope_scaling ({configs.rope_type(scaling)})", limit)


def ignored_setting(architecture: Architecture) -> IgnoredSetting | None:
    """Return the ignored setting that makes the model wrong soonest, if there is one."""
    return min(_ignored_settings(architecture), key=lambda ignored: ignored.tokens, default=None)
