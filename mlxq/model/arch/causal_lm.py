"""Generating text from a prompt with mlx-lm's own loop."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.library import mlx_lm
from mlxq.model.arch.tokenizer import render_chat


class CausalLM(nn.Module):
    """Wraps a model of any architecture so that mlx-lm can call it."""

    def __init__(self, architecture: Architecture, module: nn.Module) -> None:
        super().__init__()
        self.architecture = architecture
        self.module = module

    def __call__(self, tokens: mx.array, cache: Any = None) -> mx.array:
        return self.architecture.logits(self.module, tokens, cache)

    def make_cache(self, length: int | None = None) -> Any:
        """Make a KV cache. With a `length`, it allocates only enough for that many tokens."""
        cache = self.architecture.make_cache(self.module)
        for part in cache:
            if length and hasattr(part, "step"):
                part.step = length
        return cache

    def stream(
        self, tokenizer: Any, prompt: str, max_tokens: int, temperature: float, raw: bool
    ) -> Iterator[str]:
        mlx_lm()
        from mlx_lm import sample_utils, stream_generate

        if not raw and tokenizer.has_chat_template:
            text = render_chat(tokenizer, [{"role": "user", "content": prompt}], prompt=True)
            prompt = tokenizer.encode(text, add_special_tokens=False)
        sampler = sample_utils.make_sampler(temperature)
        for response in stream_generate(self, tokenizer, prompt, max_tokens, sampler=sampler):
            yield response.text
