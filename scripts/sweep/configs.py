"""Tiny configs for any architecture, from the names of its settings."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, get_args

from scripts.sweep.special import Config, special_settings

VOCABULARY, LAYERS = 320, 4

# The first pattern that matches a setting's whole name gives its size.
_SIZES = {
    r"(unpadded_|org_|text_|backbone_)?vocab_size(_per_layer_input)?|num_vocab|embedding_size": 320,
    r"num_kv_shared_layers|num_kv_reuse_layers|first_k_dense_replace|num_dense_layers": 1,
    r"\w*(_per_tok|_per_token|topk|top_k)|moe_k|sliding_window_pattern": 2,
    r"\w*shared_experts?|n_groups?|topk_group|mamba_n_groups": 1,
    r"\w*experts|zero_expert_num": 4,
    r"\w*(num|n)_(\w+_)?(layers?|blocks)|(\w+coder_)?layers|depth|max_window_layers": LAYERS,
    r"mamba_(num|n)_heads": 8,
    r"\w*(key_value|kv|key)_heads|num_attention_groups": 2,
    r"\w*(heads|n_head|nheads)": 4,
    r"qk_nope_head_dim|\w*lora_rank|\w*low_rank_dim|hidden_size_per_layer_input": 64,
    r"qk_head_dim": 96,
    r"\w*(head_dim|d_head|per_head|kv_channels|query_pre_attn_scalar)|rope_dim": 32,
    r"rotary_dim|\w*state_size|mamba_d_state|time_step_rank|laurel_rank": 16,
    r"(moe|shared|share|expert)_\w*(size|dim)": 64,
    r"\w*(intermediate|ffn|_ff_|inner|mlp_(dim|hidden)|feedforward|inter_dim|d_ssm)\w*": 256,
    r"\w*(hidden_(size|dim)|embed_dim|embedding_dim|d_model|model_dim|_dim_out)": 128,
    r"n_embd|n_embed|width|dim|(block|conv|projection|text|vision|llm|input|output)_dim": 128,
    r"\w*(image|img)_size": 56,
    r"\w*position_embeddings|n_positions|n_ctx|model_max_length": 1024,
    r"sliding_window(_size)?|attention_(window|chunk)_size": 16,
    r"\w*vocab_size(_base)?": 640,
}
# For settings that have no default.
_VALUES = {
    r"\w*eps(ilon)?": 1e-5,
    r"\w*(theta|_base|base_freq)": 10_000.0,
    r"\w*(conv_kernel(_dim)?|d_conv|conv1d_width|conv_L_cache)": 4,
    r"\w*(_period|_pattern|_every_n_layers|_expand|_share_factor|_window|layer_group_size)": 2,
    r"partial_rotary_factor|rotary_pct": 0.5,
    r"mla_scale_\w+": True,
    r"\w*soft_?cap(ping)?|gegelu_limit|altup_coef_clip": 30.0,
    r"block_multiple_of|ffn_dim_divisor|block_size": 64,
    r"patch_size": 14,
    r"num_channels": 3,
    r"topk_method": "noaux_tc",
    r"scoring_func": "sigmoid",
    r"hidden_act": "silu",
    r"zero_expert_type": "identity",
    r"attention_method": "MLA",
    r"time_step_limit": [0.0, 100.0],
    r"altup_num_inputs": 2,
    r"layer_types": ["sliding_attention", "full_attention"] * 2,
    r"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    r"rope_scaling": None,
}
_BY_TYPE = {"bool": False, "int": 1, "float": 1.0, "list": [], "dict": {}, "str": ""}
_MROPE = {"type": "default", "rope_type": "default", "mrope_section": [4, 6, 6]}
_WITH_THETA = _MROPE | {"rope_theta": 1e4, "partial_rotary_factor": 1.0}
# Each is tried on every section that has such settings.
_VARIANTS: list[Config] = [
    {},
    {"num_key_value_heads": 4},
    {"rope_scaling": _MROPE, "rope_parameters": _WITH_THETA},
    {"layer_types": ["linear_attention", "full_attention"] * 2},
    {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    {"layer_types": ["mamba", "attention"] * 2, "hybrid_override_pattern": list("M*E-")},
    {"hybrid_layer_pattern": [0, 1] * 2, "moe_layer_freq": [0, 1] * 2, "is_moe_layer": [0, 1] * 2},
    {"num_heads": 8, "expand": 2},
    {"text_config.model_type": "llama", "vision_config.model_type": "siglip_vision_model"},
    {"text_config.model_type": "qwen2", "vision_config.model_type": "siglip_vision_model"},
    {
        "linear_attn_config": {
            **{"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4},
            **{"kda_layers": [1, 3], "full_attn_layers": [2, 4]},
        }
    },
]


def _looked_up(table: Config, name: str) -> Any:
    return next((value for key, value in table.items() if re.fullmatch(key, name)), MISSING)


def _default(field: Field) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _nested_class(field: Field, package: ModuleType, default: Any) -> type | None:
    if is_dataclass(default):
        return type(default)
    for kind in (field.type, *get_args(field.type)):
        if isinstance(kind, type) and is_dataclass(kind):
            return kind
    stem = field.name.removesuffix("_config").title().replace("_", "")
    names = [*re.findall(r"\w+(?:Config|Args)\b", str(field.type)), f"{stem}Config", f"{stem}Args"]
    homes = [package, getattr(package, "config", None)]
    classes = (getattr(home, name, None) for name in names for home in homes)
    found = next((cls for cls in classes if isinstance(cls, type) and is_dataclass(cls)), None)
    return found if field.name.endswith("_config") or default is MISSING else None


def _value(field: Field, default: Any, fill: bool) -> Any:
    """MISSING leaves the setting out."""
    size, kind = _looked_up(_SIZES, field.name), str(field.type).lower()
    if re.search(r"token_(id|index)$|_id$", field.name) and type(default) is int:
        return VOCABULARY - 2 - len(field.name) if default >= VOCABULARY else MISSING
    if size is not MISSING and "int" in kind and "bool" not in kind:
        is_list = isinstance(default, list | tuple) or ("list" in kind and "union" not in kind)
        if is_list and default is MISSING:
            return [size] * LAYERS
        if default is MISSING or (default is None and fill and not is_list):
            return size
        if type(default) is int and default > 0:
            return size if default > 2 or size > 4 else MISSING
    if isinstance(default, list | tuple) and len(default) > 2 * LAYERS:
        return list(default[:LAYERS])
    if default is not MISSING:
        return MISSING
    if (value := _looked_up(_VALUES, field.name)) is not MISSING:
        return value
    return next(
        (_BY_TYPE[k] for k in ("list", "dict", "bool", "int", "float", "str") if k in kind), None
    )


def _section(cls: Any, package: ModuleType, name: str, given: Config, fill: bool) -> Config:
    """`given` has values for any section, and as `SECTION.KEY` for one."""
    config: Config = {}
    for field in filter(lambda field: field.init, fields(cls)):
        default, prefix = _default(field), f"{field.name}."
        nested = _nested_class(field, package, default)
        if nested is None and (path := given.get(f"{prefix}class")):
            home, _, key = f"{package.__name__.partition('.')[0]}.models.{path}".rpartition(".")
            with suppress(AttributeError):  # It is the other library's.
                nested = getattr(import_module(home), key)
        if field.name in given:
            config[field.name] = given[field.name]
        elif field.name == "model_type":
            config["model_type"] = default if isinstance(default, str) and default else name
        elif nested and nested is not cls:
            if default is not None or field.name in ("text_config", "vision_config") or not fill:
                own = given | {
                    k.removeprefix(prefix): v for k, v in given.items() if k.startswith(prefix)
                }
                own[field.name] = None  # Some classes hold themselves.
                config[field.name] = _section(nested, package, name, own, fill)
        elif (value := _value(field, default, fill)) is not MISSING:
            config[field.name] = value
    return config


def _inner_text_configs(package: ModuleType, given: Config) -> Iterator[Config]:
    """Where the text model's settings are a plain dict, it is one of the imported modules'."""
    for module in (package, *vars(package).values()):
        for key, cls in vars(module).items() if isinstance(module, ModuleType) else ():
            if key.endswith("Args") and is_dataclass(cls) and len(fields(cls)) > 9:
                yield _section(cls, module, cls.__module__.rpartition(".")[2], given, True)


def tiny_configs(name: str, package: ModuleType) -> Iterator[Config]:
    """Candidates, of which the first that the library can run is taken."""
    cls, seen = getattr(package, "ModelConfig", None) or package.ModelArgs, []
    own = special_settings(name)
    for variant in _VARIANTS if is_dataclass(cls) else ():
        for fill in (True, False):
            config: Config = _section(cls, package, name, variant | own, fill) | {
                "model_type": name
            }
            config |= {key[1:]: value for key, value in own.items() if key.startswith("+")}
            text = config.get("text_config")
            is_plain = "text_config" in {field.name for field in fields(cls)} and not text
            inner = _inner_text_configs(package, variant | own) if is_plain else ()
            flat = isinstance(text, dict) and text | config
            for each in (*(config | {"text_config": x} for x in inner), config, flat):
                if each and each not in seen:
                    seen.append(each)
                    yield each
