"""Merge adapters that PEFT itself saved, and compare the logits with PEFT's. Needs torch and peft.

python -m scripts.check_peft [MODEL...]
"""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers

import mlxq
from scripts.measuring import print_heading, print_row

_TOKENS = np.random.default_rng(0).integers(3, 250, (2, 24))
_SIZES = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_LLAMA = _SIZES | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
_TOWER = _SIZES | {"model_type": "siglip_vision_model", "num_attention_heads": 4}
_MODELS: dict[str, dict[str, Any]] = {
    "untied": _LLAMA | {"tie_word_embeddings": False, "attention_bias": True},
    "tied": _LLAMA | {"tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "vocab_size": 320, "n_embd": 128, "n_head": 4, "n_layer": 2},
    "experts": _LLAMA
    | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 4, "head_dim": 32}
    | {"moe_intermediate_size": 64},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 4},
    "gpt_oss": _LLAMA
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 32}
    | {"intermediate_size": 128},
    "llava": {
        "model_type": "llava",
        "text_config": _LLAMA | {"tie_word_embeddings": False},
        "vision_config": _TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
    },
}
_TRAINED = _TOKENS[0, :8].tolist()
_BOTH, _TYING = ["embed_tokens", "lm_head"], {"ensure_weight_tying": True}
_SETTINGS: list[dict[str, Any]] = [
    {},
    {"target_modules": "all-linear", "use_dora": True},
    {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
    *({"init_lora_weights": start} for start in ("pissa", "olora", "orthogonal", "mica", "nora")),
    {"target_modules": "all-linear", "init_lora_weights": "pissa", "use_dora": True},
    {"init_lora_weights": "pissa_niter_4"},
    {"bias": "all"},
    {"lora_bias": True},
    {"modules_to_save": ["norm"]},
    *(
        {key: names + ["q_proj"] * (key == "target_modules"), **tying}
        for key in ("modules_to_save", "target_modules")
        for names in (_BOTH, _BOTH[:1], _BOTH[1:])
        for tying in ({}, _TYING)
    ),
    {"target_modules": ["embed_tokens"], "use_dora": True},
    {"trainable_token_indices": _TRAINED},
    {"trainable_token_indices": {"embed_tokens": _TRAINED, "lm_head": [7, 9]}},
    {"target_modules": "all-linear"},
    *(
        {"target_modules": modules, "target_parameters": [f"mlp.experts.{x}" for x in names]}
        for modules in ([], ["q_proj"])
        for names in (["down_proj", "gate_up_proj"], ["gate_up_proj"], ["down_proj"])
    ),
    {"resize": 330},
    {"resize": 330, "trainable_token_indices": [*_TRAINED, 325]},
    {"resize": 300, "modules_to_save": _BOTH},
]


def _trained_logits(kind: str, settings: dict[str, Any], work: Path) -> np.ndarray:
    torch.manual_seed(0)
    auto = "AutoModelForImageTextToText" if kind == "llava" else "AutoModelForCausalLM"
    builder = getattr(transformers, auto)
    builder.from_config(transformers.AutoConfig.for_model(**_MODELS[kind])).save_pretrained(
        work / "base"
    )
    base, settings = builder.from_pretrained(work / "base"), dict(settings)
    if size := settings.pop("resize", None):
        base.resize_token_embeddings(size)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(work / "adapter")
    return model(input_ids=torch.tensor(_TOKENS)).logits.detach().numpy()


def _merged_logits(kind: str, work: Path) -> np.ndarray:
    import mlx_lm.utils
    import mlx_vlm.utils

    options: dict[str, Any] = {"method": "rtn", "dtype": "float32", "adapter": work / "adapter"}
    output = mlxq.convert_model(work / "base", work / "out", 8, 32, **options).output
    if kind == "llava":
        return np.array(mlx_vlm.utils.load_model(output).language_model(mx.array(_TOKENS)).logits)
    return np.array(mlx_lm.utils.load_model(output)[0](mx.array(_TOKENS)))


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    print_heading("model", "settings", "relative error of the logits at 8 bits")
    wrong = 0
    for kind in sys.argv[1:] or _MODELS:
        for settings in _SETTINGS:
            with tempfile.TemporaryDirectory() as name:
                try:
                    expected = _trained_logits(kind, settings, Path(name))
                except Exception:  # PEFT has no such adapter for this model.
                    continue
                try:
                    found = _merged_logits(kind, Path(name))
                except mlxq.MlxqError as refusal:
                    print_row(kind, settings, f"refused: {refusal}")
                    continue
            error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            wrong += not error < 0.02
            print_row(kind, settings, f"{error:.4f}" + " WRONG" * (not error < 0.02))
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main())
