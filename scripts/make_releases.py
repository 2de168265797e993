"""Write tests/data/releases: a tiny Llama, as each format's makers quantize, save and run it.

Each release is saved with the logits that its makers' library gives.
tests/storage/formats/test_releases.py converts them all.
Needs torch, accelerate, bitsandbytes, auto-round and compressed-tensors.

python -m scripts.make_releases
"""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

RELEASES = Path(__file__).parents[1] / "tests/data/releases"
_TOKENS = torch.arange(12)[None] * 5
_CONFIG = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}
_DOWN = "model.layers.0.mlp.down_proj"


def _load(folder: Path, **settings: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings)


def _bitsandbytes(kind: str, nested: bool, base: Path, folder: Path) -> Any:
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    model = _load(base, quantization_config=settings)
    model.save_pretrained(folder)
    return model.dequantize(torch.float32)


def _autoround(layout: str, settings: dict[str, Any], base: Path, folder: Path) -> Any:
    """Return the model with the rounded values as floats, which is what its kernels stand for."""
    from auto_round import AutoRound

    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    settings = {
        "bits": 4,
        "group_size": 32,
        "iters": 0,
        "disable_opt_rtn": True,
        "amp": False,
    } | settings
    with tempfile.TemporaryDirectory() as work:
        for each in ("fake", layout):
            rounding = AutoRound(_load(base), tokenizer, device_map="cpu", **settings)
            rounding.quantize_and_save(f"{work}/{each}", format=each)
        [fake, packed] = (next(Path(work, x).rglob("config.json")).parent for x in ("fake", layout))
        shutil.copytree(packed, folder)
        model = _load(base)
        model.load_state_dict(_load(fake).state_dict(), strict=False)
    return model


def _compressed_tensors(base: Path, folder: Path) -> Any:
    """4-bit groups, 8-bit channels and FP8 in one model."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    kinds = {
        "re:.*(gate|up)_proj": {"num_bits": 4, "strategy": "group", "group_size": 32},
        "re:.*down_proj": {"num_bits": 8, "strategy": "channel"},
        "re:.*self_attn.*_proj": {"num_bits": 8, "type": "float", "strategy": "channel"},
    }
    groups = {
        f"group_{number}": {"targets": [target], "weights": weights}
        for number, (target, weights) in enumerate(kinds.items())
    }
    model = _load(base)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            grouped = layer.weight.reshape(*layer.weight_scale.shape, -1)
            settings = layer.quantization_scheme.weights
            scales, _ = calculate_qparams(grouped.amin(-1), grouped.amax(-1), settings)
            layer.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def _gemma_qat(base: Path, folder: Path) -> Any:
    """Google publishes no writer, so transformers' reader judges random codes."""
    settings = transformers.GemmaQuantizationConfig(
        num_bits=4,
        quantize_embeddings=True,
        module_quant_configs={
            "down_proj": {"num_bits": 8},
            "embed_tokens|up_proj": {"num_bits": 2},
        },
    )
    model = _load(base)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    transformers.integrations.gemma_quant.replace_with_quant_layers(model, settings, ["lm_head"])
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            tensor.copy_(torch.randint(0, 256, tensor.shape).to(tensor.dtype))
        elif name.endswith(("weight_scale", "embedding_scale")):
            tensor.copy_(torch.rand(tensor.shape).add(1) / (2000 if "down_proj" in name else 50))
    model.config.quantization_config = settings
    model.save_pretrained(folder)
    return _load(folder)


_MAKERS: dict[str, Callable[[Path, Path], Any]] = {
    "bitsandbytes-nf4-nested": partial(_bitsandbytes, "nf4", True),
    "bitsandbytes-fp4": partial(_bitsandbytes, "fp4", False),
    "autoround-mixed": partial(_autoround, "auto_round", {"layer_config": {_DOWN: {"bits": 8}}}),
    "autoround-asymmetric": partial(_autoround, "auto_round", {"sym": False, "bits": 2}),
    "autoround-awq": partial(_autoround, "auto_round:auto_awq", {"sym": False}),
    "compressed-tensors-mixed": _compressed_tensors,
    "gemma-qat": _gemma_qat,
}


def main() -> None:
    shutil.rmtree(RELEASES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as base:
        torch.manual_seed(0)
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_CONFIG))
        model.half().save_pretrained(base)
        for name, make in _MAKERS.items():
            folder = RELEASES / name
            model = make(Path(base), folder)
            logits = torch.nn.Module.float(model)(_TOKENS).logits.detach().numpy()
            for file in folder.iterdir():
                if file.name != "config.json" and file.suffix != ".safetensors":
                    file.unlink()
            np.savez(folder / "expected.npz", tokens=_TOKENS.numpy(), logits=logits)


if __name__ == "__main__":
    main()
