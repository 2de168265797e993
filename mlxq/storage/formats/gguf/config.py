"""Building a config.json from GGUF metadata."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlxq.runtime import SourceError, choices
from mlxq.storage.formats.gguf.header import StoredTensor

_MODEL_TYPES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen2moe": ("qwen2_moe", "Qwen2MoeForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "qwen35": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
}
# GGUF has no key for Gemma's attention scale. Like llama.cpp, we recognise the 27B models by these
# depths. Their scale depends on the model's width.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def _llama3_scaling(factors: np.ndarray, theta: float) -> dict[str, Any]:
    """Infer the scaling settings from the per-frequency divisors that GGUF stores."""
    waves = 2 * math.pi * theta ** (np.arange(len(factors)) / len(factors))
    factor = factors.max()
    context = 8192
    low = 1.0
    high = 4.0
    smooth = np.clip((context / waves - low) / (high - low), 0, 1)
    if not np.allclose(1 / ((1 - smooth) / factor + smooth), factors, rtol=1e-3):
        raise SourceError("the GGUF file's rope_freqs are not Llama 3's, so no config gives them")
    return {
        "rope_type": "llama3",
        "factor": round(float(factor), 3),
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }


def _rope(stated: dict[str, Any], factors: np.ndarray | None) -> dict[str, Any]:
    theta = stated.get("rope.freq_base", 10_000.0)
    kind = stated.get("rope.scaling.type", "linear" if "rope.scale_linear" in stated else "none")
    if factors is not None and factors.max() > 1:
        return {"rope_theta": theta, "rope_scaling": _llama3_scaling(factors, theta)}
    if kind == "none":
        return {"rope_theta": theta}
    if kind not in ("linear", "yarn"):
        raise SourceError(f"the GGUF file scales its rope by {kind}, which mlxq cannot translate")
    scaling = {
        "type": kind,
        "factor": stated.get("rope.scale_linear") or stated["rope.scaling.factor"],
    }
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = stated["rope.scaling.original_context_length"]
    return {"rope_theta": theta, "rope_scaling": scaling}


def _experts(
    stated: dict[str, Any], tensors: Mapping[str, StoredTensor], family: str
) -> dict[str, Any]:
    if not stated.get("expert_count"):
        return {}
    config = {"num_experts_per_tok": stated["expert_used_count"]}
    if family == "llama":
        names = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        return config | names | {"num_local_experts": stated["expert_count"]}
    if shared := tensors.get("blk.0.ffn_up_shexp.weight"):
        config["shared_expert_intermediate_size"] = shared.shape[0]
    return config | {
        "num_experts": stated["expert_count"],
        "moe_intermediate_size": tensors["blk.0.ffn_down_exps.weight"].shape[2],
        "norm_topk_prob": family != "qwen2moe",
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _gemma(stated: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    is_largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS[config["model_type"]]
    width = config["hidden_size"] // config["num_attention_heads"]
    settings = {
        "query_pre_attn_scalar": width if is_largest else config["head_dim"],
        "sliding_window": stated["attention.sliding_window"],
    }
    if config["model_type"] == "gemma2":
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        return settings | {key: stated[key] for key in caps}
    period = stated.get("attention.sliding_window_pattern", 6)
    if stated.get("final_logit_softcapping") or not isinstance(period, int):
        raise SourceError("the GGUF file caps its logits or lists its windows, as Gemma 3 does not")
    local = stated.get("rope.freq_base_swa", 10_000.0)
    return settings | {"sliding_window_pattern": period, "rope_local_base_freq": local}


def _by_layer(value: Any, depth: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * depth


def _gemma4(
    stated: dict[str, Any], tensors: Mapping[str, StoredTensor], factors: np.ndarray | None
) -> dict[str, Any]:
    """Return Gemma 4's settings. GGUF lists several of them per layer."""
    depth = stated["block_count"]
    slides = stated["attention.sliding_window_pattern"]
    first_sliding = slides.index(True)
    first_full = slides.index(False)
    heads = _by_layer(stated["attention.head_count_kv"], depth)
    widths = _by_layer(stated["feed_forward_length"], depth)
    head_dim = stated["attention.key_length_swa"]
    # The frequencies that the full-attention layers leave unrotated have a huge divisor.
    rotated = 1.0 if factors is None else float(np.mean(factors == 1))
    rope = {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": rotated,
            "rope_theta": stated["rope.freq_base"],
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": stated["rope.freq_base_swa"]},
    }
    if stated.get("rope.dimension_count_swa", head_dim) != head_dim:
        raise SourceError("the GGUF file rotates only part of each head, which Gemma 4 does not")
    config = {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "head_dim": head_dim,
        "global_head_dim": stated["attention.key_length"],
        "num_key_value_heads": heads[first_sliding],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": stated.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": stated.get("embedding_length_per_layer_input", 0),
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "sliding_window": stated["attention.sliding_window"],
        "final_logit_softcapping": stated.get("final_logit_softcapping"),
        "rope_parameters": rope,
    }
    if config["attention_k_eq_v"]:
        config["num_global_key_value_heads"] = heads[first_full]
    if table := tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    if stated.get("expert_count"):
        config["enable_moe_block"] = True
        config["num_experts"] = stated["expert_count"]
        config["top_k_experts"] = stated["expert_used_count"]
        config["moe_intermediate_size"] = tensors["blk.0.ffn_down_exps.weight"].shape[2]
    return config


def _qwen3_5(stated: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    rope = {
        "rope_type": "default",
        "rope_theta": config.pop("rope_theta"),
        "partial_rotary_factor": stated["rope.dimension_count"] / config["head_dim"],
        "mrope_section": stated["rope.dimension_sections"][:3],
        "mrope_interleaved": True,
    }
    if scaling := config.pop("rope_scaling", None):
        rope |= {"rope_type": scaling.pop("type"), **scaling}
    return {
        "rope_parameters": rope,
        "full_attention_interval": stated.get("full_attention_interval", 4),
        "linear_conv_kernel_dim": stated["ssm.conv_kernel"],
        "linear_num_key_heads": stated["ssm.group_count"],
        "linear_key_head_dim": stated["ssm.state_size"],
        "linear_num_value_heads": stated["ssm.time_step_rank"],
        "linear_value_head_dim": stated["ssm.inner_size"] // stated["ssm.time_step_rank"],
    }


def rebuild_config(
    metadata: dict[str, Any], tensors: Mapping[str, StoredTensor], rope_factors: np.ndarray | None
) -> dict[str, Any]:
    family = str(metadata.get("general.architecture"))
    if family not in _MODEL_TYPES:
        raise SourceError(
            f"mlxq cannot read GGUF files of architecture {family}, only {choices(_MODEL_TYPES)}; "
            "convert the model's safetensors"
        )
    stated = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    try:
        width = stated["embedding_length"]
        heads = stated["attention.head_count"]
        head_dim = stated.get("attention.key_length", width // heads)
        if stated.get("rope.dimension_count", head_dim) != head_dim and "qwen35" not in family:
            raise SourceError("the GGUF file rotates only part of each head, which Llama does not")
        config = {
            "model_type": _MODEL_TYPES[family][0],
            "architectures": [_MODEL_TYPES[family][1]],
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "intermediate_size": stated.get("feed_forward_length")
            or stated["expert_feed_forward_length"],
            "num_hidden_layers": stated["block_count"] - stated.get("nextn_predict_layers", 0),
            "num_attention_heads": heads,
            "num_key_value_heads": stated.get("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": stated["context_length"],
            "rms_norm_eps": float(f"{stated['attention.layer_norm_rms_epsilon']:.6g}"),
            "tie_word_embeddings": "output.weight" not in tensors,
        }
        if family == "gemma4":
            return config | _gemma4(stated, tensors, rope_factors)
        config |= _rope(stated, rope_factors) | _experts(stated, tensors, family)
        if family.startswith("gemma"):
            config |= _gemma(stated, config)
        elif family.startswith("qwen35"):
            config |= _qwen3_5(stated, config)
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise SourceError(f"the GGUF file lacks a valid {error}") from None
    if family == "llama":
        config["attention_bias"] = "blk.0.attn_q.bias" in tensors
        config["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    return config
