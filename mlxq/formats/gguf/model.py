"""From GGUF's names and metadata to those of Hugging Face."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlxq.formats.gguf.header import StoredTensor
from mlxq.runtime import SourceError, choices

_MODEL_TYPES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen2moe": ("qwen2_moe", "Qwen2MoeForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
_OUTER_NAMES = dict(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
_PROJECTIONS = ("gate", "up", "down")
_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_exps": f"mlp.switch_mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
}


def tensor_name(name: str, model_type: str) -> str:
    """A name that is not known stays, and is then listed as dropped."""
    stem, _, part = name.rpartition(".")
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) and match[2] in _BLOCK_NAMES:
        path = f"model.layers.{match[1]}.{_BLOCK_NAMES[match[2]]}.{part}"
        return path.replace(".mlp.", ".block_sparse_moe.") if model_type == "mixtral" else path
    return f"{_OUTER_NAMES[stem]}.{part}" if stem in _OUTER_NAMES else name


def interleaved_heads(name: str, config: dict[str, Any]) -> int | None:
    """The head size, if GGUF keeps the two halves of each of this tensor's heads interleaved."""
    permutes = config["model_type"] in ("llama", "mixtral") and re.search(r"\.attn_[qk]\.", name)
    return config["head_dim"] if permutes else None


def _llama3_scaling(factors: np.ndarray, theta: float) -> dict[str, Any]:
    """GGUF has only each frequency's divisor. These are the settings that give them."""
    waves, factor = 2 * math.pi * theta ** (np.arange(len(factors)) / len(factors)), factors.max()
    context, low, high = 8192, 1.0, 4.0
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


def _rope(own: dict[str, Any], factors: np.ndarray | None) -> dict[str, Any]:
    theta = own.get("rope.freq_base", 10_000.0)
    kind = own.get("rope.scaling.type", "linear" if "rope.scale_linear" in own else "none")
    if factors is not None and factors.max() > 1:
        return {"rope_theta": theta, "rope_scaling": _llama3_scaling(factors, theta)}
    if kind == "none":
        return {"rope_theta": theta}
    if kind not in ("linear", "yarn"):
        raise SourceError(f"the GGUF file scales its rope by {kind}, which mlxq cannot translate")
    scaling = {"type": kind, "factor": own.get("rope.scale_linear") or own["rope.scaling.factor"]}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
    return {"rope_theta": theta, "rope_scaling": scaling}


def _experts(
    own: dict[str, Any], tensors: Mapping[str, StoredTensor], family: str
) -> dict[str, Any]:
    if not own.get("expert_count"):
        return {}
    config = {"num_experts_per_tok": own["expert_used_count"]}
    if family == "llama":
        names = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        return config | names | {"num_local_experts": own["expert_count"]}
    if shared := tensors.get("blk.0.ffn_up_shexp.weight"):
        config["shared_expert_intermediate_size"] = shared.shape[0]
    return config | {
        "num_experts": own["expert_count"],
        "moe_intermediate_size": tensors["blk.0.ffn_up_exps.weight"].shape[1],
        "norm_topk_prob": family == "qwen3moe",
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def rebuild_config(
    metadata: dict[str, Any], tensors: Mapping[str, StoredTensor], rope_factors: np.ndarray | None
) -> dict[str, Any]:
    if (family := str(metadata.get("general.architecture"))) not in _MODEL_TYPES:
        raise SourceError(
            f"mlxq cannot read GGUF files of architecture {family}, only {choices(_MODEL_TYPES)}; "
            "convert the model's safetensors"
        )
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    try:
        width, heads = own["embedding_length"], own["attention.head_count"]
        head_dim = own.get("attention.key_length", width // heads)
        if own.get("rope.dimension_count", head_dim) != head_dim:
            raise SourceError("the GGUF file rotates only part of each head, which Llama does not")
        config = {
            "model_type": _MODEL_TYPES[family][0],
            "architectures": [_MODEL_TYPES[family][1]],
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "intermediate_size": own["feed_forward_length"],
            "num_hidden_layers": own["block_count"],
            "num_attention_heads": heads,
            "num_key_value_heads": own.get("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": own["context_length"],
            "rms_norm_eps": float(f"{own['attention.layer_norm_rms_epsilon']:.6g}"),
            "tie_word_embeddings": "output.weight" not in tensors,
            **_rope(own, rope_factors),
            **_experts(own, tensors, family),
        }
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise SourceError(f"the GGUF file lacks a valid {error}") from None
    if family == "llama":
        config["attention_bias"] = "blk.0.attn_q.bias" in tensors
        config["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    return config
