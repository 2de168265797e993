"""What the stock libraries make of a folder. This is the judge, so nothing here comes from mlxq."""

import logging
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import numpy as np
from mlx.utils import tree_flatten

TOKENS = np.random.default_rng(0).integers(3, 250, (1, 512))
_PROMPT_TOKENS, _NEW_TOKENS = 16, 3


def _mlx_vlm() -> Any:
    """Only when it is needed: an older mlx-lm is judged by this file too."""
    import mlx_vlm.utils

    logging.getLogger().setLevel(logging.ERROR)
    return mlx_vlm


def load_model(library: str, folder: Path) -> nn.Module:
    if library == "mlx_lm":
        return mlx_lm.utils.load_model(folder)[0]
    return _mlx_vlm().utils.load_model(folder)


def generate(library: str, folder: Path) -> None:
    """Open it by the public `load`, and answer a chat in its own dtype. Raises if that fails."""
    if library == "mlx_lm":
        model, tokenizer = mlx_lm.load(str(folder))
        chat = [{"role": "user", "content": "Hi"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        steps = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=_NEW_TOKENS))
    else:
        mlx_vlm = _mlx_vlm()
        model, processor = mlx_vlm.load(str(folder))
        prompt = mlx_vlm.apply_chat_template(processor, model.config, "Hi")
        steps = list(mlx_vlm.stream_generate(model, processor, prompt, max_tokens=_NEW_TOKENS))
    if not steps or any(x.logprobs is not None and mx.isnan(x.logprobs).any() for x in steps):
        raise FloatingPointError("its probabilities are not numbers")


def convert(library: str, source: Path, output: Path) -> None:
    """The library's own conversion, to 8 bits."""
    with redirect_stdout(StringIO()):
        converter = mlx_lm.convert if library == "mlx_lm" else _mlx_vlm().convert
        converter(str(source), str(output), quantize=True, q_bits=8)


def failure_of(action: Any, *arguments: Any) -> str:
    """What `action` raises, or nothing."""
    try:
        action(*arguments)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return ""


def _generated(model: nn.Module, tokens: mx.array) -> mx.array:
    features = vars(model.get_input_embeddings(tokens, None))
    output = model.language_model(tokens, **{k: v for k, v in features.items() if v is not None})
    return getattr(output, "logits", output)


def _embedded(model: nn.Module, tokens: mx.array) -> mx.array:
    return model(tokens, attention_mask=mx.ones_like(tokens)).text_embeds


def _output(model: nn.Module, tokens: mx.array) -> np.ndarray | None:
    mx.random.seed(0)  # Diffusion models draw their canvas.
    if type(model).__module__.startswith("mlx_lm"):
        logits = np.array(model(tokens).astype(mx.float32))
        return np.nan_to_num(logits, nan=np.nan, neginf=0)  # Some forbid tokens.
    for run in (_generated, _embedded):
        try:
            return np.array(run(model, tokens).astype(mx.float32))
        except Exception:  # It is another kind of model.
            continue
    return None


def output(model: nn.Module, length: int | None = None) -> np.ndarray | None:
    """Logits or embeddings, in float32. None for a model that does not run on text alone."""
    model.set_dtype(mx.float32)
    return _output(model, mx.array(TOKENS[:, :length]))


def run_in_own_dtype(library: str, folder: Path) -> None:
    """For a model that cannot be opened whole, or writes no text. Raises on NaN."""
    found = _output(load_model(library, folder), mx.array(TOKENS[:, :_PROMPT_TOKENS]))
    if found is not None and np.isnan(found).any():
        raise FloatingPointError("its output is not a number")


def dense_weights(model: nn.Module) -> dict[str, np.ndarray]:
    arrays = dict(tree_flatten(model.parameters()))
    for path, layer in model.named_modules():
        if hasattr(layer, "bits") and f"{path}.scales" in arrays:
            grid = [arrays.pop(f"{path}.{k}") for k in ("scales", "biases") if k in layer]
            mode = getattr(layer, "mode", "affine")
            arrays[f"{path}.weight"] = mx.dequantize(
                layer.weight, *grid, group_size=layer.group_size, bits=layer.bits, mode=mode
            )
    return {
        name: np.array(mx.clip(array.astype(mx.float32), -1e9, 1e9))
        for name, array in arrays.items()
    }


def relative_error(expected: Any, found: Any, axis: int | None = None) -> float:
    """The median along `axis`, or else that of the whole."""
    if expected is None or found is None or np.shape(expected) != found.shape:
        return np.inf
    sizes = [np.sqrt(np.square(x).sum(axis)) for x in (found - expected, expected)]
    return float(np.median(sizes[0] / np.maximum(sizes[1], 1e-9)))
