"""Weights as Hugging Face stores them, so that an architecture's `sanitize` has its work to do."""

import importlib.util
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from scripts.sweep.stock import TOKENS

LOGITS = "logits.npy"
# A folder with the tensors as transformers holds them, which is how many trainers save them.
AS_HELD = "held"

Arrays = dict[str, mx.array]
Change = Callable[[Arrays], Arrays]

_EXPERT = re.compile(
    r"(.*)\.(?:switch_mlp|experts|switch_glu)\.(gate_proj|up_proj|down_proj|fc\d)\.weight"
)
_RENAMINGS = [
    {
        "language_model.model.": "model.language_model.",
        "language_model.lm_head": "lm_head",
        "vision_tower.": tower,
        "multi_modal_projector.": "model.multi_modal_projector.",
    }
    for tower in ("model.visual.", "model.vision_tower.")
] + [
    {"language_model.": "", "vision_tower.": "visual."},
    {"language_model.": ""},
    {"language_model.lm_head": "lm_head", "language_model.": "model.text_model.", "": "model."},
    {"model.": ""},
]


def _renamed(prefixes: dict[str, str], weights: Arrays) -> Arrays:
    def rename(name: str) -> str:
        old = next((old for old in prefixes if name.startswith(old)), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return {rename(name): array for name, array in weights.items()}


def _experts_apart(names: dict[str, str], weights: Arrays) -> Arrays:
    result: Arrays = {}
    for name, array in weights.items():
        if (match := _EXPERT.fullmatch(name)) and array.ndim == 3:
            part = names.get(match[2], match[2])
            result |= {f"{match[1]}.experts.{i}.{part}.weight": x for i, x in enumerate(array)}
        else:
            result[name] = array
    return result


def _experts_fused(first: str, second: str, swap: bool, weights: Arrays) -> Arrays:
    result = dict(weights)
    for match in filter(None, map(_EXPERT.fullmatch, weights)):
        if match[2] == "gate_proj" and weights[match[0]].ndim == 3:
            names = (match[0].replace("gate_proj", f"{x}_proj") for x in ("gate", "up", "down"))
            gate, up, down = map(result.pop, names)
            for name, array in ((first, mx.concatenate([gate, up], 1)), (second, down)):
                result[f"{match[1]}.{name}"] = array.swapaxes(1, 2) if swap else array
    return result


def _latent_attention_joined(weights: Arrays) -> Arrays:
    result = dict(weights)
    for name in [name for name in weights if name.endswith(".embed_q.weight")]:
        keys, values = result.pop(name), result.pop(name.replace("embed_q", "unembed_out"))
        joined = mx.concatenate([keys.swapaxes(1, 2), values], 1).flatten(0, 1)
        result[name.replace("embed_q", "kv_b_proj")] = joined
    return result


def _channels_first(rank: int, weights: Arrays) -> Arrays:
    def is_convolution(name: str, array: mx.array) -> bool:
        return array.ndim == rank and bool(re.search(r"(conv|patch).*weight$", name))

    return {k: mx.moveaxis(x, -1, 1) if is_convolution(k, x) else x for k, x in weights.items()}


def _inputs_first(weights: Arrays) -> Arrays:
    """GPT-2's Conv1D."""
    return {
        name.removeprefix("model."): x.T if re.search(r"\.c_\w+\.weight", name) else x
        for name, x in weights.items()
    }


CHANGES: dict[str, list[Change]] = {
    "experts": [
        partial(_experts_apart, {}),
        partial(_experts_apart, {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}),
        partial(_experts_apart, {"fc1": "up_proj", "fc2": "down_proj"}),
        partial(_experts_fused, "experts.gate_up_proj", "experts.down_proj", False),
        partial(_experts_fused, "experts.gate_up_proj", "experts.down_proj", True),
        partial(_experts_fused, "input_linear.weight", "output_linear.weight", False),
    ],
    "latent attention": [_latent_attention_joined],
    "names": [_inputs_first, *(partial(_renamed, prefixes) for prefixes in _RENAMINGS)],
    **{f"{rank - 2}-D convolutions": [partial(_channels_first, rank)] for rank in (3, 4, 5)},
}


def _layout(weights: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in weights.items()}


def undo_sanitize(weights: Arrays, loads: Callable[[Arrays], bool]) -> tuple[Arrays, list[str]]:
    """Every usual difference from MLX's layout that the stock loader takes, and their names."""
    made: list[str] = []
    # Twice, since a loader may take one difference only together with another.
    for kind, changes in [*CHANGES.items()] * 2:
        for change in [] if kind in made else changes:
            try:
                changed = change(weights)
            except (KeyError, ValueError):
                continue
            if _layout(changed) != _layout(weights) and loads(changed):
                weights, made = changed, [*made, kind]
                break
    return weights, made


def saved_by_transformers(config: dict[str, Any], folder: Path, most: int) -> Iterator[Path]:
    """transformers' own random model of this config, and its logits, if PyTorch is installed."""
    if importlib.util.find_spec("torch") is None:
        return
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    builders = (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM)
    settings = {"pad_token_id": 0} | config
    for builder in builders[not config.get("vision_config") :]:
        try:
            own = transformers.AutoConfig.for_model(**settings)
            with torch.device("meta"):
                if builder.from_config(own).num_parameters() > most:
                    continue
            torch.manual_seed(0)
            model = builder.from_config(own)
            for parameter in model.parameters():
                spread = 0.1 if parameter.ndim < 2 else 0.5 * parameter.shape[-1] ** -0.5
                parameter.data += spread * torch.randn_like(parameter)
            model.to(torch.bfloat16).save_pretrained(folder)
            model.save_pretrained(folder.with_name(AS_HELD), save_original_format=False)
            logits = model.float().eval()(input_ids=torch.tensor(TOKENS)).logits
            np.save(folder / LOGITS, logits.detach().numpy())
        except Exception:  # It lacks the model, or does not take this config.
            continue
        yield folder
        return
