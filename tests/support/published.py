"""Tiny models in the layouts in which recent ones are published."""

import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes
from tokenizers import Tokenizer

from mlxq.model.arch.multimodal import MultimodalArchitecture, vlm_package
from tests.support.models import (
    FAMILIES,
    TOKENS,
    random_like,
    relative_error,
    stock_model,
    store,
    write_tokenizer,
)

FP4_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * np.float32([[1], [-1]])
QWEN3_5 = {key: value for key, value in FAMILIES["qwen3"].items() if key != "rope_theta"} | {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "eos_token_id": 261,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
GPT_OSS = FAMILIES["mistral"] | {
    "model_type": "gpt_oss",
    "intermediate_size": 128,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
GLM = {key: value for key, value in FAMILIES["deepseek_v3"].items() if key != "rope_theta"} | {
    "model_type": "glm_moe_dsa",
    "indexer_types": ["full", "shared"],
    "index_head_dim": 64,
    "index_n_heads": 2,
    "index_topk": 32,
    "attention_bias": False,
    "routed_scaling_factor": 1.5,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    **dict.fromkeys(("n_group", "topk_group", "moe_layer_freq"), 1),
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
DEEPSEEK_V4 = {
    "model_type": "deepseek_v4",
    "vocab_size": 320,
    **dict.fromkeys(("hidden_size", "moe_intermediate_size", "head_dim"), 128),
    **dict.fromkeys(("q_lora_rank", "o_lora_rank"), 128),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "o_groups"), 2),
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_hash_layers": 0,
    "compress_ratios": [0, 0],
}
GEMMA4 = {key: value for key, value in FAMILIES["llama"].items() if key != "rope_theta"} | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
GEMMA4_TOWERS = {
    "vision_config": {
        "model_type": "gemma4_vision",
        **dict.fromkeys(("hidden_size", "intermediate_size", "position_embedding_size"), 64),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
        "num_hidden_layers": 1,
        "head_dim": 32,
    },
    "audio_config": {
        "model_type": "gemma4_audio",
        **dict.fromkeys(("hidden_size", "output_proj_dims"), 64),
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
}
GEMMA4_MARKS = ("image", "boi", "eoi", "audio", "boa", "eoa")


def varied(module, seed=1):
    """Random parameters under the module's own names, with no norm or bias like another."""
    mx.random.seed(seed)

    def vary(name, array):
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        noise = 0.1 * mx.random.normal(array.shape) if array.ndim == 1 else 0
        return (random_like(name, array) + noise).astype(mx.bfloat16)

    return {name: vary(name, array) for name, array in tree_flatten(module.parameters())}


def own_weights(config):
    """Under mlx-lm's names."""
    model_class, arguments = _get_classes(config)
    return varied(model_class(arguments.from_dict(json.loads(json.dumps(config)))))


def write(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    store(folder, tensors)
    write_tokenizer(folder)
    return folder


def write_gemma4(folder):
    """It takes pictures and sound."""
    ids = {f"{mark}_token_id": 262 + number for number, mark in enumerate(GEMMA4_MARKS)}
    config = {"model_type": "gemma4", "text_config": GEMMA4, "vocab_size": 320}
    config |= GEMMA4_TOWERS | ids
    write(folder, config, varied(MultimodalArchitecture(config, vlm_package(config)).build()))
    marks = {f"{mark}_token": f"<{mark}>" for mark in GEMMA4_MARKS}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*marks.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | marks))
    processor = {"image_processor": {"max_soft_tokens": 70}, "feature_extractor": {}}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for x in m.content %}{{ x.text if x.type == 'text' else '<' + x.type + '>' }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    return folder


def whole_config(text):
    return {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}


def as_qwen3_5_saves(weights):
    """Norms less one, convolutions channels first, and no `language_model.`."""

    def saved(name, array):
        if "conv1d" in name:
            return array.swapaxes(1, 2)
        is_shifted = "norm" in name and "linear_attn" not in name
        return array - 1 if is_shifted else array

    return {k.removeprefix("language_model."): saved(k, x) for k, x in weights.items()}


def fused(weights, inputs_first=False):
    """Stacks of experts as transformers 5 holds them."""
    weights = dict(weights)
    for name in [name for name in weights if name.endswith("switch_mlp.down_proj.weight")]:
        holder = name.removesuffix("switch_mlp.down_proj.weight")
        gate, up, down = (weights.pop(name.replace("down", x)) for x in ("gate", "up", "down"))
        for part, array in (("gate_up", mx.concatenate([gate, up], 1)), ("down", down)):
            weights[f"{holder}experts.{part}_proj"] = (
                array.swapaxes(1, 2) if inputs_first else array
            )
    return weights


def apart(weights):
    """Stacks of experts as a tensor for each."""
    stacks = {name: array for name, array in weights.items() if "switch_mlp" in name}
    each = {
        name.replace("switch_mlp", f"experts.{i}"): expert
        for name, array in stacks.items()
        for i, expert in enumerate(array)
    }
    return {name: array for name, array in weights.items() if name not in stacks} | each


def random_fp4(shape, seed=0):
    """Bytes of two codes each, and the values that they stand for before scaling."""
    codes = np.random.default_rng(seed).integers(0, 16, shape, np.uint8)
    return mx.array(codes[..., ::2] + 16 * codes[..., 1::2]), mx.array(FP4_VALUES.ravel()[codes])


def random_mxfp4(shape, seed=0):
    """Codes, exponents and values."""
    codes, values = random_fp4(shape, seed)
    exponents = mx.random.randint(120, 123, (*shape[:-1], shape[-1] // 32), key=mx.random.key(seed))
    return codes, exponents.astype(mx.uint8), values * mx.repeat(2.0 ** (exponents - 127), 32, -1)


def output_error(reference, checkpoint):
    """Of the median token, since rounding may send a few to other experts."""
    expected, found = (stock_model(folder)(TOKENS)[0] for folder in (reference, checkpoint))
    return float(np.median([relative_error(*pair) for pair in zip(expected, found, strict=True)]))


def write_shared_gemma4(folder):
    """A text model whose last two layers use the keys and values of the first two."""
    config = FAMILIES["mistral"] | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    return write(folder, config, own_weights(config))
