"""Mistral's own layout as a source: `params.json` and `consolidated.safetensors`."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from mlxq.runtime import SourceError
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.known_settings import MISTRAL_PARAMS, check_settings
from mlxq.storage.formats.source import CONFIG, Source
from mlxq.storage.formats.tensor_files import Entry
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.views import taking_rows

PARAMS = "params.json"
_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
_RENAMINGS = {
    r"^(mm_streams_embeddings\.embedding_module\.)?tok_embeddings": "model.embed_tokens",
    r"^output\.": "lm_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"^(model.*)\.attention_norm": r"\1.input_layernorm",
    r"^(model.*)\.ffn_norm": r"\1.post_attention_layernorm",
    r"^(model.*)\.attention\.w([qkvo])": r"\1.self_attn.\2_proj",
    r"^(model.*)\.feed_forward\.w1": r"\1.mlp.gate_proj",
    r"^(model.*)\.feed_forward\.w2": r"\1.mlp.down_proj",
    r"^(model.*)\.feed_forward\.w3": r"\1.mlp.up_proj",
    r"^(model.*)\.feed_forward\.": r"\1.block_sparse_moe.",
    r"\.qscale_weight$": ".weight_scale_inv",
    r"\.qscale_act$": ".activation_scale",
}
_CONTEXT = 32_768


def has_mistral_layout(folder: Folder) -> bool:
    """Return whether the folder has Mistral's layout, and no weights in Hugging Face's layout."""
    weights = [folder.chosen] if folder.chosen else folder.names
    weights = [name for name in weights if name.endswith(".safetensors") and "/" not in name]
    is_consolidated = all(name.startswith("consolidated") for name in weights)
    return PARAMS in folder.names and (is_consolidated or CONFIG not in folder.names)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _yarn(params: dict[str, Any]) -> dict[str, Any]:
    yarn = params["yarn"]
    rope = {
        "rope_type": "yarn",
        "rope_theta": params["rope_theta"],
        "factor": float(yarn["factor"]),
        "original_max_position_embeddings": yarn["original_max_position_embeddings"],
        "beta_fast": float(yarn.get("beta", 32)),
        "beta_slow": float(yarn.get("alpha", 1)),
        "llama_4_scaling_beta": (params.get("llama_4_scaling") or {}).get("beta", 0.0),
    }
    # If these two are equal, YaRN does not rescale the attention scores.
    return rope if yarn.get("apply_scale", True) else rope | {"mscale": 1.0, "mscale_all_dim": 1.0}


def _config(params: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    config |= {name: params[key] for key, name in _SETTINGS.items()}
    context = params.get("max_position_embeddings") or params.get("max_seq_len") or _CONTEXT
    config |= {
        "head_dim": params.get("head_dim") or params["dim"] // params["n_heads"],
        "rope_theta": params.get("rope_theta", 10_000.0),
        "max_position_embeddings": context,
        "sliding_window": params.get("sliding_window"),
        "tie_word_embeddings": bool(params.get("tied_embeddings")),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if moe := params.get("moe"):
        config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        config["num_local_experts"] = moe["num_experts"]
        config["num_experts_per_tok"] = moe["num_experts_per_tok"]
    elif params.get("yarn") or params.get("llama_4_scaling"):
        config |= {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"]}
        config["rope_parameters"] = _yarn(params)
    if params.get("quantization"):
        config["quantization_config"] = {"quant_method": "fp8"}
    return config


class MistralSource(Source):
    """A source that presents Mistral's config and tensors in transformers' form."""

    def _read_config(self) -> dict[str, Any]:
        params = self.folder.json(PARAMS)
        where = f"{PARAMS} of {self.folder}"
        remedy = "convert the release that is in Hugging Face's layout"
        known = MISTRAL_PARAMS
        if params.get("moe"):
            known = {key: x for key, x in known.items() if key not in ("yarn", "llama_4_scaling")}
        check_settings(params, known, where, remedy)
        try:
            return _config(params)
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise SourceError(f"{where} lacks a valid {error}") from None

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return {_renamed(name): entry for name, entry in self._read_entries().items()}

    def tensor_names(self) -> list[str]:
        return list(map(_renamed, super().tensor_names()))

    def tensors(self, unpack_ternary: bool = True) -> dict[str, LazyTensor]:
        tensors = super().tensors()
        for name, tensor in tensors.items():
            if re.search(r"self_attn\.[qk]_proj\.weight$", name):
                # Mistral's rotary embedding pairs adjacent rows instead of the two halves.
                head = self.config["head_dim"]
                if tensor.rows % head:
                    raise SourceError(f"{name} has {tensor.rows} rows, and a head has {head}")
                pairs = np.arange(tensor.rows).reshape(-1, head // 2, 2)
                tensors[name] = taking_rows(tensor, pairs.swapaxes(1, 2).ravel())
        return tensors

    def stock_settings(self) -> None:
        return None
