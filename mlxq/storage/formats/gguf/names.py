"""Giving GGUF tensors their Hugging Face names, and undoing llama.cpp's changes to them."""

import re
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.views import taking_rows, with_column_blocks

_OUTER_NAMES = dict(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
_OUTER_NAMES |= {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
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
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_out": "linear_attn.out_proj",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
}
_BARE_NAMES = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_GEMMA4_NAMES = {
    "inp_gate.weight": "per_layer_input_gate.weight",
    "proj.weight": "per_layer_projection.weight",
    "post_norm.weight": "post_per_layer_input_norm.weight",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    "post_ffw_norm_1.weight": "post_feedforward_layernorm_1.weight",
    "post_ffw_norm_2.weight": "post_feedforward_layernorm_2.weight",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}


def tensor_name(name: str, model_type: str) -> str:
    """Translate a tensor name.

    An unknown name is kept, and the tensor is later listed as dropped.
    """
    stem, _, part = name.rpartition(".")
    match = re.fullmatch(r"blk\.(\d+)\.((\w+).*)", name)
    if not match:
        return f"{_OUTER_NAMES[stem]}.{part}" if stem in _OUTER_NAMES else name
    whole_names = _GEMMA4_NAMES if model_type == "gemma4_text" else _BARE_NAMES
    if match[2] in whole_names:
        return f"model.layers.{match[1]}.{whole_names[match[2]]}"
    layer = _BLOCK_NAMES.get(match[3])
    if layer is None:
        return name
    if model_type == "mixtral":
        layer = layer.replace("mlp.", "block_sparse_moe.", 1)
    elif model_type.startswith("gemma") and match[3] == "ffn_norm":
        layer = "pre_feedforward_layernorm"
    return f"model.layers.{match[1]}.{layer}.{part}"


def _in_order(tensor: LazyTensor, order: np.ndarray) -> LazyTensor:
    """Reorder a tensor along its first axis."""
    if len(tensor.shape) == 1:
        return with_column_blocks(tensor, order)
    return taking_rows(tensor, order)


def _regrouped(count: int, tiles: int, size: int = 1) -> np.ndarray:
    """Return the order that interleaves `tiles` runs, each with `count` items of `size`."""
    return np.arange(count * size).reshape(tiles, -1, size).swapaxes(0, 1).ravel()


def _linear_attention(part: str, tensor: LazyTensor, config: dict[str, Any]) -> LazyTensor:
    """Regroup the value heads by key head. GGUF stores them tiled."""
    keys = config["linear_num_key_heads"]
    heads = config["linear_num_value_heads"]
    by_head = _regrouped(heads, heads // keys)
    by_channel = _regrouped(heads, heads // keys, config["linear_value_head_dim"])
    if part in ("in_proj_qkv", "conv1d", "in_proj_z"):
        before = tensor.shape[0] - len(by_channel)
        tensor = _in_order(tensor, np.concatenate([np.arange(before), before + by_channel]))
    elif part == "out_proj":
        tensor = with_column_blocks(tensor, by_head)
    elif part != "norm":
        tensor = _in_order(tensor, by_head)
    # Use MLX's layout, which tells `sanitize` that 1 has already been added to the norms.
    if part == "conv1d":
        return LazyTensor.computed(
            (*tensor.shape, 1), tensor.dtype, lambda: tensor.read()[..., None]
        )
    # Before the download it reads as zeros.
    return tensor.map(lambda x, _: mx.log(mx.maximum(-x, 1e-30))) if part == "A_log" else tensor


def restored(name: str, tensor: LazyTensor, config: dict[str, Any]) -> LazyTensor:
    """Undo what llama.cpp's converter did to the tensor of this Hugging Face name."""
    kind = config["model_type"]
    if kind in ("llama", "mixtral") and re.search(r"self_attn\.[qk]_proj", name):
        # GGUF interleaves the two halves of each head.
        rows = np.arange(tensor.shape[0]).reshape(-1, config["head_dim"] // 2, 2)
        return _in_order(tensor, rows.swapaxes(1, 2).ravel())
    if "shared_expert_gate" in name and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if match := re.search(r"linear_attn\.(\w+)", name):
        return _linear_attention(match[1], tensor, config)
    if kind.startswith("gemma"):
        if name.endswith("norm.weight") and kind != "gemma4_text":  # GGUF adds 1 to these norms.
            tensor = tensor.map(lambda x, _: x - 1)
        return replace(tensor, dtype=mx.bfloat16)  # Its activations overflow float16.
    return tensor
