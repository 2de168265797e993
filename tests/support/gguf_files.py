"""A Hugging Face folder as a GGUF file, with the names of the `gguf` package's own tables."""

import json

import gguf
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from tests.support.models import config_of, stock_model

_FAMILIES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
_FAMILIES |= {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
Type = gguf.GGMLQuantizationType


def _add_tokenizer(writer, folder, size, splitting):
    saved = json.loads((folder / "tokenizer.json").read_text())
    special = {token["id"]: token["content"] for token in saved["added_tokens"]}
    words = {number: word for word, number in saved["model"]["vocab"].items()} | special
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([words.get(i, f"[PAD{i}]") for i in range(size)])
    writer.add_token_types([3 if i in special else 1 if i in words else 5 for i in range(size)])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]]
    )
    writer.add_eos_token_id(config_of(folder).get("eos_token_id", 261))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(
        settings.get("chat_template") or (folder / "chat_template.jinja").read_text()
    )


def _add_gemma(writer, config):
    writer.add_sliding_window(config.get("sliding_window", 4096))
    if config["model_type"] == "gemma2":
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    else:
        writer.add_sliding_window_pattern(config["sliding_window_pattern"])


def _add_gemma4(writer, config):
    """The usual keys are those of its full-attention layers."""
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([x == "sliding_attention" for x in config["layer_types"]])
    writer.add_key_length_swa(config["head_dim"])
    writer.add_rope_freq_base_swa(config["rope_parameters"]["sliding_attention"]["rope_theta"])
    writer.add_final_logit_softcapping(30.0)
    pairs = np.arange(config["global_head_dim"] // 2)
    writer.add_tensor("rope_freqs.weight", np.where(pairs < len(pairs) / 4, 1, 1e30).astype("f4"))


def _add_qwen3_5(writer, config):
    rope = config["rope_parameters"]
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads := config["linear_num_value_heads"])
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])


def _tiled(name, array, config):
    """Value head v of key head k goes to place v * (key heads) + k."""
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    order = sorted(range(heads), key=lambda head: head % (heads // keys))
    array = array.squeeze(-1) if "conv1d" in name else array.T if "out_proj" in name else array
    size = 1 if len(array) == heads else config["linear_value_head_dim"]
    first = len(array) - heads * size
    parts = [array[:first], *(array[first + head * size :][:size] for head in order)]
    array = mx.concatenate(parts).T if "out_proj" in name else mx.concatenate(parts)
    return -mx.exp(array) if "A_log" in name else array


def write_gguf(folder, path, kind=Type.F16, splitting="gpt-2", extra_tensors=(), **splits):
    config = config_of(folder)
    family = _FAMILIES.get(config["model_type"], config["model_type"])
    config = config.get("text_config", config)
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, family, **splits)
    writer.add_license("mit")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config.get("global_head_dim", head))
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = config.get("rope_parameters", config)
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if family == "gemma4":
        _add_gemma4(writer, config)
    elif family.startswith(("gemma", "qwen35")):
        (_add_gemma if "gemma" in family else _add_qwen3_5)(writer, config)
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
    _add_tokenizer(writer, folder, config["vocab_size"], splitting)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, array in tree_flatten(stock_model(folder).parameters()):
        name = name.replace("block_sparse_moe.switch_mlp", "mlp.experts").replace(
            "switch_mlp", "experts"
        )
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            array = (
                array.reshape(-1, 2, head // 2, *array.shape[1:])
                .swapaxes(1, 2)
                .reshape(array.shape)
            )
        if "linear_attn" in name and "norm" not in name:
            array = _tiled(name, array, config)
        if family in ("gemma2", "gemma3") and "norm" in name:
            array = array + 1
        name = name.removeprefix("language_model.").replace("dt_bias", "dt_proj.bias")
        name = name.replace("layer_scalar", "layer_scalar.weight")
        new = names.get_name(name, (".weight", ".bias"))
        array = array.flatten() if "gate_inp_shexp" in new else array
        own = Type.F32 if array.ndim == 1 or "gate_inp" in new or "conv1d" in new else kind
        writer.add_tensor(
            new, gguf.quantize(np.array(array.astype(mx.float32)), own), raw_dtype=own
        )
    for name, array in dict(extra_tensors).items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
