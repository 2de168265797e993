"""Tiny vision-language models."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm import utils
from mlx_vlm.utils import get_model_and_args
from tokenizers import Tokenizer

from mlxq.model.arch import multimodal
from mlxq.model.arch.multimodal import MultimodalArchitecture
from tests.support.models import (
    FAMILIES,
    random_like,
    store,
    write_tokenizer,
)
from tests.support.published import varied, write

SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_TOWER = {
    "model_type": "qwen2_vl",
    "depth": 1,
    "embed_dim": 64,
    "hidden_size": 128,
    "num_heads": 2,
}
CONFIGS = {
    "llava": {
        "text_config": FAMILIES["mistral"] | {"model_type": "llama"},
        "vision_config": SIGLIP,
    },
    "gemma3": {
        "vocab_size": 320,
        "text_config": FAMILIES["gemma3_text"]
        | {"model_type": "gemma3_text", "mm_tokens_per_image": 4},
        "vision_config": SIGLIP,
    },
    "qwen2_vl": FAMILIES["qwen2"]
    | {"vision_config": QWEN_TOWER, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}},
}


def write_vlm(folder, family):
    config = {"model_type": family, **CONFIGS[family]}
    module = multimodal.MultimodalArchitecture(config, utils.get_model_and_args(config)[0]).build()
    folder.mkdir()
    store(
        folder,
        {k: random_like(k, v).astype(mx.bfloat16) for k, v in tree_flatten(module.parameters())},
    )
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IDS = {"vision_start_token_id": 262, "image_token_id": 263, "video_token_id": 265}
QWEN_PICTURES = {"patch_size": 14, "merge_size": 2, "min_pixels": 56 * 56, "max_pixels": 84 * 84}
QWEN_PICTURES["image_processor_type"] = "Qwen2VLImageProcessor"
QWEN3_TOWER = {
    "model_type": "qwen3_vl",
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "out_hidden_size": 128,
    "num_heads": 2,
    "patch_size": 14,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
QWEN3_TEXT = {key: value for key, value in CONFIGS["qwen2_vl"].items() if key != "vision_config"}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "image_token": "<soft>", "eoi_token": "<end>"}
GEMMA_TEXT = CONFIGS["gemma3"]["text_config"] | {"mm_tokens_per_image": 36, "sliding_window": 512}
# family -> config, further tokens, what stands for a picture, the processor's settings
FAMILIES = {
    "qwen2_vl": (
        CONFIGS["qwen2_vl"] | QWEN_IDS,
        QWEN_TOKENS,
        "".join(QWEN_TOKENS[:3]),
        QWEN_PICTURES | {"processor_class": "Qwen2VLProcessor"},
    ),
    "qwen3_vl": (
        {"text_config": QWEN3_TEXT | {"model_type": "qwen3_vl_text"}, "vision_config": QWEN3_TOWER}
        | QWEN_IDS,
        QWEN_TOKENS,
        "".join(QWEN_TOKENS[:3]),
        QWEN_PICTURES | {"processor_class": "Qwen3VLProcessor"},
    ),
    "gemma3": (
        CONFIGS["gemma3"]
        | {
            "image_token_index": 263,
            "pad_token_id": 0,
            "text_config": GEMMA_TEXT,
            "vision_config": SIGLIP | {"image_size": 84},
        },
        list(GEMMA_TOKENS.values()),
        GEMMA_TOKENS["boi_token"],
        {
            "processor_class": "Gemma3Processor",
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 84, "width": 84},
        },
    ),
}


def write_seeing(folder, family="qwen3_vl"):
    config, tokens, placeholder, settings = FAMILIES[family]
    config = {"model_type": family, "eos_token_id": 261, **config}
    weights = varied(MultimodalArchitecture(config, get_model_and_args(config)[0]).build())
    write(folder, config, weights)
    (tokenizer := Tokenizer.from_file(str(folder / "tokenizer.json"))).add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    if family == "gemma3":
        (folder / "processor_config.json").write_text('{"image_seq_length": 36}')
        named = json.loads((file := folder / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(named | {"extra_special_tokens": GEMMA_TOKENS}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}"
        f"{{{{ part.text if part.type == 'text' else '{placeholder}' }}}}"
        "{% endfor %}{% endif %}<|im_end|>{% endfor %}<|im_start|>"
    )
    return folder
