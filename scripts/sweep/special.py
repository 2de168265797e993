"""Settings that some architectures need beyond those that their names suggest.

A key applies to every section that has it, `SECTION.KEY` to one, and `+KEY` is added at the top.
`SECTION.class` names the class of a section that is a plain dict.
"""

import re
from typing import Any

Config = dict[str, Any]

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_YARN = {
    **{"type": "yarn", "rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0},
    **{"original_max_position_embeddings": 512, "llama_4_scaling_beta": 0.1},
    **{"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_WINDOWS = ["sliding_attention", "full_attention"] * 2
_ROPES = dict.fromkeys(_WINDOWS, _ROPE | {"partial_rotary_factor": 1.0})
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
_SPECIAL: dict[str, Config] = {
    "clef": {
        "head_config": {"hidden_size": 128, "width": 64, "feedforward": 64}
        | {"routing_layers": 1, "layers": 1, "heads": 2}
    },
    "colidefics3|llava_next": {"text_config.model_type": "llama"},
    "colidefics3": {"vision_config.model_type": "siglip_vision_model"},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
    },
    "deepseek_v2": {"rope_scaling": _YARN, "topk_method": "greedy"},
    "deepseek_v41?|ernie5_5_moe": {"o_groups": 2},
    "deepseek_v41": {"engram_layer_ids": [], "engram_num_embeddings": []},
    "deepseek_vl_v2|deepseekocr|unlimited_(ocr|svg)": {"vision_config.model_type": "vision"},
    "embedding_gemma2|gemma3n|gemma4": {"audio_config.hidden_size": 64},
    "ernie4_5_moe_vl": {
        "+hidden_size": 128,
        "moe_num_experts": [4, 4],
        "rope_scaling": {"mrope_section": [6, 6, 4]},
        "rope_parameters": {"mrope_section": [6, 6, 4]},
    },
    "exaone4": {"sliding_window_pattern": "LG", "+layer_types": _WINDOWS},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n": {
        **{"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "layer_types": _WINDOWS},
        **{"num_kv_shared_layers": 2, "altup_active_idx": 0},
        "text_config.intermediate_size": [256] * 4,
    },
    "glm4v": {"eos_token_id": [2], "text_config.eos_token_id": [2]},
    "glm5_next": {**_ATTENTION, "index_topk": 8, "index_kpool": 2, "qk_rope_head_dim": 0},
    "granitemoehybrid": {
        **{"layer_types": ["mamba", "attention"] * 2, "mamba_d_conv": 4, "mamba_n_groups": 1},
        **{"mamba_proj_bias": False, "mamba_conv_bias": True},
    },
    "hunyuan": {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}},
    "hunyuan_vl": {
        "rope_scaling": {
            "type": "xdrope",
            "alpha": 1000.0,
            "factor": 1.0,
            "xdrope_section": [4] * 4,
        }
    },
    "internvl|llama_nemotron_vl_embedding": {"text_config.class": "qwen2.ModelConfig"},
    "kimi_k25": {"num_key_value_heads": 4},
    "(d1_)?lfm3_(vl|omni)": {
        "vision_config.layer_types": ["full_attention"] * 4,
        "text_config.layer_types": ["conv", "full_attention"] * 2,
        "text_config.class": "lfm3.ModelConfig",
        "d1_attention": "set",
    },
    "limite": {"rope_n_pairs": 8},
    "llama4(_text)?": {"num_experts_per_tok": 1, "no_rope_layers": [1, 1, 1, 0]},
    "llava_next": {"vision_config.model_type": "clip_vision_model"},
    "longcat_flash_sparse": {"index_n_heads": 4},
    "embedding_gemma2": {"text_config.rope_parameters": _ROPES, "layer_types": _WINDOWS},
    "mellum|spark2_5": {"rope_parameters": _ROPES, "layer_types": _WINDOWS},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"dim_model_base": 64},
    "mimo_v2": {"audio_config": {}},
    "ministral3|mistral4": {"rope_parameters": _YARN},
    "mistral3": {"text_config.rope_theta": 1e4},
    "molmo3": {"additional_vocab_size": 128},
    "multi_modality": {
        "vision_config.params": {},
        "vision_config.model_type": "vision",
        "text_config.model_type": "llama",
    },
    "muse_spark": {"layer_rope_theta": [1e4] * 4},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 3.0}}] * 4
    },
    "nemotron_h_nano_omni": {"hybrid_override_pattern": list("M*-M")},
    "openelm": {
        **{"num_query_heads": [4] * 4, "num_kv_heads": [2] * 4, "ffn_multipliers": [2.0] * 4},
        "ffn_dim_divisor": 64,
    },
    "paddleocr_vl": {**_ATTENTION, "+head_dim": 32},
    "phi3small": {"vocab_size": 100_352},  # It writes to the logits of fixed tokens.
    "plamo": {"n_shared_head": 2},
    "qwen3_5_moe": {"text_config.class": "qwen3_5.TextModelArgs"},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
}


def special_settings(name: str) -> Config:
    return {
        k: v for key, own in _SPECIAL.items() if re.fullmatch(key, name) for k, v in own.items()
    }
