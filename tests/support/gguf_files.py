"""A Hugging Face folder as a GGUF file, with the names of the `gguf` package's own tables."""

import json

import gguf
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from tests.support.models import config_of, stock_model

_FAMILIES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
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
    writer.add_eos_token_id(config_of(folder)["eos_token_id"])
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(
        settings.get("chat_template") or (folder / "chat_template.jinja").read_text()
    )


def write_gguf(folder, path, kind=Type.F16, splitting="gpt-2", extra_tensors=(), **splits):
    config = config_of(folder)
    family = _FAMILIES.get(config["model_type"], config["model_type"])
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, family, **splits)
    writer.add_license("mit")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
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
        new = names.get_name(name, (".weight", ".bias"))
        own = Type.F32 if array.ndim == 1 or "gate_inp" in new else kind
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
