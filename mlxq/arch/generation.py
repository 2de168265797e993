"""Text from a prompt, by mlx-lm's own loop."""

from collections.abc import Iterator
from typing import Any

import mlx.nn as nn

from mlxq.arch.library import mlx_lm


def stream_text(
    model: nn.Module, tokenizer: Any, prompt: str, max_tokens: int, temperature: float, chat: bool
) -> Iterator[str]:
    mlx_lm()
    from mlx_lm import sample_utils, stream_generate

    if chat and tokenizer.has_chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    sampler = sample_utils.make_sampler(temperature)
    for response in stream_generate(model, tokenizer, prompt, max_tokens, sampler=sampler):
        yield response.text
