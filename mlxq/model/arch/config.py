"""Repairing a config so that the MLX libraries interpret it as transformers does."""

import copy
import math
import re
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.tensor.dtypes import dtype_name

Config = dict[str, Any]
# mlx-lm's name -> the name that transformers 5 writes.
_ALIASES = {
    "n_ctx": "n_positions",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# The settings that a multimodal model's config repeats from its language model's config.
_REPEATED = (
    *("architectures", "vocab_size", "tie_word_embeddings", "dtype", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
# Modules are built from these counts before any tensor is available to check them.
_LIMITS = {
    re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|^(\w+_)?(layers|depths?)$"): 2_000,
    re.compile(r"experts$"): 20_000,
}
_DRAFT_LAYERS = re.compile(r"(num_)?(mtp|nextn)_(\w+_)?(layers|modules)|use_mtp")


def check_limits(section: Config) -> None:
    for key, value in section.items():
        if isinstance(value, dict):
            check_limits(value)
        counts = [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)]
        most = max(counts, default=0)
        for pattern, limit in _LIMITS.items():
            if pattern.search(key) and most > limit:
                raise SourceError(f"config.json has {key} {most}, over the limit of {limit}")


def sections(config: Config) -> list[Config]:
    """List the config, and its language model's section if that is separate."""
    return [each for each in (config, config.get("text_config")) if isinstance(each, dict)]


def setting(config: Config, *keys: str) -> Any:
    """Return the first of `keys` that is set, in the language model's section first."""
    values = (section.get(key) for section in reversed(sections(config)) for key in keys)
    return next((value for value in values if value is not None), None)


def field_names(arguments: type | None) -> set[str]:
    return {f.name for f in fields(arguments)} if is_dataclass(arguments) else set()


def has_rope_by_layer(section: Config) -> bool:
    """Whether `rope_parameters` has separate settings for each kind of layer."""
    rope = section.get("rope_parameters")
    return isinstance(rope, dict) and isinstance(rope.get("full_attention"), dict)


def add_rope_settings(section: Config) -> None:
    """Also write `rope_parameters` in the older form. Otherwise mlx-lm assumes a theta of 10000.

    transformers reads the result too, and prefers `rope_scaling` to `rope_parameters`. So per-layer
    settings are written in the older form only for code that needs them.
    """
    rope = section.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    older = {}
    if has_rope_by_layer(section):
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope["full_attention"]
        if rope.get("rope_type") == "proportional":  # It has no older spelling.
            return
    older |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default":
        scaling = {key: value for key, value in rope.items() if key not in older}
        older["rope_scaling"] = scaling | {"type": kind, "rope_type": kind}
    section |= {k: v for k, v in older.items() if v is not None and section.get(k) is None}


def rope_scalings(section: Config) -> list[Config]:
    """List the scaling of the rotary embedding, in each spelling and for each kind of layer."""
    stated = [section.get(key) for key in ("rope_scaling", "rope_parameters")]
    stated += [x for each in stated if isinstance(each, dict) for x in each.values()]
    return [x for x in stated if isinstance(x, dict) and rope_type(x) not in ("default", "mrope")]


def rope_type(scaling: Config) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def add_scaling_to_rope_parameters(section: Config) -> None:
    """Copy a `rope_scaling` that a user has added, for code that reads only `rope_parameters`."""
    scaling = section.get("rope_scaling") or {}
    is_flat = isinstance(section.get("rope_parameters"), dict) and not has_rope_by_layer(section)
    if is_flat and rope_scalings(section) == [scaling]:
        kind = rope_type(scaling)
        section["rope_parameters"] |= scaling | {"type": kind, "rope_type": kind}


def add_yarn_settings(section: Config) -> None:
    """Spell out the settings of YaRN that the MLX libraries skip, or default differently."""
    for yarn in (x for x in rope_scalings(section) if rope_type(x) == "yarn"):
        if longest := section.get("max_position_embeddings"):
            original = section.get("original_max_position_embeddings") or longest
            yarn.setdefault("original_max_position_embeddings", original)
        wanted = yarn.get("attention_factor")
        slope = 0.1 * math.log(max(yarn.get("factor") or 1, 1))
        if not (wanted and slope):
            continue
        # They scale by (1 + slope * mscale) / (1 + slope * mscale_all_dim). transformers ignores
        # `mscale` beside an `attention_factor`.
        mscale = (wanted * (1 + slope * (yarn.get("mscale_all_dim") or 0)) - 1) / slope
        if not math.isclose(mscale, yarn.get("mscale", 1), abs_tol=1e-4):
            yarn["mscale"] = mscale


def add_window_pattern(section: Config, arguments: type | None) -> None:
    """Add Gemma 3's full-attention period, if the config only has `layer_types`."""
    kinds = section.get("layer_types")
    known = field_names(arguments)
    lacks_period = "sliding_window_pattern" in known - section.keys() and "layer_types" not in known
    if lacks_period and "full_attention" in (kinds or ()):
        section["sliding_window_pattern"] = section["layer_types"].index("full_attention") + 1


def add_global_heads(section: Config, known: set[str]) -> None:
    """Add the full-attention layers' head settings, if only `per_layer_config` has them."""
    by_layer = section.get("per_layer_config")
    if not by_layer or "global_head_dim" not in known or "per_layer_config" in known:
        return
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    kinds = section.get("layer_types") or []
    full = [number for number, kind in enumerate(kinds) if kind == "full_attention"]
    first, *others = by_layer.values()
    is_regular = sorted(map(int, by_layer)) == full and all(other == first for other in others)
    if not is_regular or first.keys() - names:
        raise SourceError(
            "the per_layer_config of config.json sets more than the full-attention layers' heads, "
            "which no MLX library supports"
        )
    section.setdefault("global_head_dim", first.get("head_dim", section.get("head_dim")))
    section |= {names[key]: value for key, value in first.items()}


def add_expert_count(section: Config, known: set[str]) -> None:
    """Add the expert count under the name in `known`. transformers 5 may save another name."""
    names = [key for key in _EXPERT_COUNTS if key in known]
    if not names and "num_local_experts" in section:
        names = ["num_experts"]
    stated = [section[key] for key in _EXPERT_COUNTS if section.get(key)]
    if stated and not any(map(section.get, names)):
        section |= dict.fromkeys(names, stated[0])


def add_feed_forward_width(section: Config, known: set[str]) -> None:
    """Add LFM2's own name for it, which transformers 5 drops and mlx-lm 0.31.3 requires."""
    if "block_ff_dim" in known and section.get("intermediate_size"):
        section.setdefault("block_ff_dim", section["intermediate_size"])


def nested(config: Config, model_type: str) -> Config:
    """Turn a language model's config into that of a multimodal model without its towers."""
    text = {key: value for key, value in config.items() if not key.endswith("_config")}
    repeated = {key: config[key] for key in _REPEATED if key in config}
    return {"model_type": model_type, **repeated, "text_config": text}


def default_tower(model_type: str) -> Config:
    """Return a tower's default config. mlx-vlm builds a tower even if it has no tensors for it."""
    from transformers import CONFIG_MAPPING

    defaults = CONFIG_MAPPING[model_type]().to_dict() if model_type in CONFIG_MAPPING else {}
    return {"vision_config": defaults.get("vision_config", {})}


def add_required(config: Config, arguments: type) -> None:
    """Fill in the keys that mlx-lm requires, if transformers has another name or a default."""
    if not is_dataclass(arguments):
        return
    required = [f.name for f in fields(arguments) if MISSING is f.default is f.default_factory]
    # Some architectures accept a flat config.
    required = [name for name in required if name != "text_config"]
    for name in required:
        if name not in config and _ALIASES.get(name) in config:
            config[name] = config[_ALIASES[name]]
    if "head_dim" in required and config.get("head_dim") is None:
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if missing := [name for name in required if name not in config]:
        from transformers import CONFIG_MAPPING

        if config["model_type"] in CONFIG_MAPPING:
            known = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
            config |= {name: getattr(known, name) for name in missing if hasattr(known, name)}


def without(key: str, config: Config) -> Config:
    return {name: value for name, value in config.items() if name != key}


def without_draft_layers(config: Config) -> Config:
    """Turn off the settings that make runtimes look for a draft head's tensors."""
    config = copy.deepcopy(config)
    for section in sections(config):
        for key, value in section.items():
            if _DRAFT_LAYERS.fullmatch(key) and isinstance(value, int):
                section[key] = type(value)(0)
    return config


def for_output(config: Config, dtype: mx.Dtype) -> Config:
    config = copy.deepcopy(config)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in section}
    return config
