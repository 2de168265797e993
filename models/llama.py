"""A small Llama of MaybeQuantized layers. The same call loads a float or a quantized checkpoint.

It covers plain rotary embeddings and keeps no key-value cache.
"""

import json
from dataclasses import dataclass, fields
from pathlib import Path

import mlx.core as mx

import mlxq.nn as nn


@dataclass
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    head_dim: int | None = None
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, path: Path) -> "Config":
        values = json.loads(path.read_text("utf-8-sig"))
        rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise ValueError(f"this example has no {kind} rope scaling")
        defaults = {"num_key_value_heads": values["num_attention_heads"], "rope_theta": 10_000.0}
        values = defaults | rope | values
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


def _linear(inputs: int, outputs: int) -> nn.MaybeQuantized:
    return nn.MaybeQuantized(nn.Linear(inputs, outputs, bias=False))


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.head_dim = config.head_dim or width // heads
        self.q_proj = _linear(width, heads * self.head_dim)
        self.k_proj = _linear(width, config.num_key_value_heads * self.head_dim)
        self.v_proj = _linear(width, config.num_key_value_heads * self.head_dim)
        self.o_proj = _linear(heads * self.head_dim, width)
        self.rope = nn.RoPE(self.head_dim, base=config.rope_theta)

    def __call__(self, x: mx.array) -> mx.array:
        queries, keys, values = (
            mx.unflatten(project(x), -1, (-1, self.head_dim)).swapaxes(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = mx.fast.scaled_dot_product_attention(
            self.rope(queries), self.rope(keys), values, scale=self.head_dim**-0.5, mask="causal"
        )
        return self.o_proj(mixed.swapaxes(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def __call__(self, x: mx.array) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed_tokens = nn.MaybeQuantized(nn.Embedding(config.vocab_size, config.hidden_size))
        self.layers = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, tokens: mx.array) -> mx.array:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.model = Decoder(config)
        if not config.tie_word_embeddings:
            self.lm_head = _linear(config.hidden_size, config.vocab_size)

    def __call__(self, tokens: mx.array) -> mx.array:
        """[batch, length] token ids -> [batch, length, vocabulary] logits."""
        head = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        return head(self.model(tokens))


def load(folder: str | Path) -> Llama:
    return nn.load_weights(Llama(Config.read(Path(folder) / "config.json")), folder)
