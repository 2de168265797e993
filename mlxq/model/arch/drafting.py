"""A standalone drafter for speculative decoding, and one round of drafting without its target.

A drafter reads the hidden states of the model that it serves, and borrows that model's embedding
and head. Synthetic ones take their place here. That shows whether it runs, and not how well.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.config import Config
from mlxq.model.arch.drafter import load_stock_drafter
from mlxq.model.arch.multimodal import MultimodalArchitecture, vlm_package
from mlxq.model.arch.opening import DRAFTING, Opened
from mlxq.nn.module_tree import leaves
from mlxq.runtime import SourceError, blaming
from mlxq.tensor.dtypes import is_float

_PACKAGES = "mlx_vlm.speculative.drafters."
_DRAFTER_WORDS = re.compile("DraftModel|dflash|dspark|eagle|speculators|_assistant|_mtp'", re.I)
_CONTEXT = 4
_BLOCK = 3


def _synthetic(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(0)).astype(dtype)


class _Table(nn.Module):
    """Stands in for the target's embedding and tied head, without their weights."""

    def __init__(self, vocabulary: int, width: int, dtype: mx.Dtype) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        self._row = _synthetic((width,), dtype)

    def __call__(self, tokens: mx.array) -> mx.array:
        return mx.sin(self._row * (1 + tokens[..., None] % 16).astype(self._row.dtype))

    def as_linear(self, states: mx.array) -> mx.array:
        return states[..., mx.arange(self._vocabulary) % states.shape[-1]]


def _setting(drafter: nn.Module, *names: str) -> Any:
    inner = (getattr(drafter.config, x, None) for x in ("text_config", "transformer_layer_config"))
    holders = drafter.config, *inner
    return next(filter(None, (getattr(x, name, None) for name in names for x in holders)), None)


def _target(drafter: nn.Module, width: int, dtype: mx.Dtype) -> SimpleNamespace:
    """Return as much of a target as drafters look at."""
    vocabulary = _setting(drafter, "vocab_size")
    table = _Table(vocabulary, width, dtype)
    return SimpleNamespace(
        config=SimpleNamespace(vocab_size=vocabulary),
        layers=[None] * (_setting(drafter, "num_target_layers") or 0),
        embed_tokens=table,
        lm_head=table.as_linear,
        rollback_speculative_cache=None,
    )


def _shared_cache(drafter: nn.Module, dtype: mx.Dtype) -> dict[str, tuple[mx.array, mx.array]]:
    """Make the target's keys and values, for a drafter that attends to those, as Gemma 4's does."""
    shared = {}
    for layer in getattr(drafter.get("model"), "layers", ()):
        attention = layer.self_attn
        states = _synthetic((1, attention.n_kv_heads, _CONTEXT, attention.head_dim), dtype)
        shared[layer.layer_type] = states, states
    return shared


def draft_round(drafter: nn.Module, dtype: mx.Dtype) -> mx.array:
    """Draft a block of tokens as mlx-vlm's generation does, and return their logits."""
    width = _setting(drafter, "backbone_hidden_size", "target_hidden_size", "hidden_size")
    # Binding keeps the target's layers in the drafter, which may be run again for another purpose.
    before = dict(drafter), dict(vars(drafter))
    logits = []

    def sample(scores: mx.array) -> mx.array:
        logits.append(scores.reshape(-1, scores.shape[-1]))
        return scores.argmax(-1)

    try:
        vars(drafter)["validate_target_compatibility"] = lambda _: None
        cache = drafter.reset(_target(drafter, width, dtype))
        # Some take the states of several of the target's layers, for all the tokens so far.
        layers = len(_setting(drafter, "target_layer_ids") or [0])
        hidden = _synthetic((1, _CONTEXT, layers * width), dtype)
        if hasattr(drafter, "accept_verified_tokens"):  # It has a cache of the earlier ones.
            hidden = hidden[:, -1:]
        if hasattr(drafter, "set_shared_kv"):
            drafter.set_shared_kv(_shared_cache(drafter, dtype), _CONTEXT)
            hidden = hidden[:, -1:, :width]
        drafter.draft_block(1, hidden, cache, _BLOCK, sample)
        return mx.concatenate(logits)
    finally:
        for held, earlier in zip((drafter, vars(drafter)), before, strict=True):
            dict.clear(held)
            dict.update(held, earlier)


def may_be_drafter(config: Config) -> bool:
    """A quick test that needs no mlx-vlm. Many drafters have the `model_type` of their target."""
    names = [config.get("model_type"), config.get("architectures"), *config]
    return bool(_DRAFTER_WORDS.search(str(names)))


class StandaloneDrafter(MultimodalArchitecture):
    """A drafter that is published as a model of its own, such as a Gemma 4 assistant or DFlash."""

    @classmethod
    def of(cls, config: Config, repair: bool) -> "StandaloneDrafter | None":
        package = vlm_package(config)
        is_drafter = package is not None and package.__name__.startswith(_PACKAGES)
        return cls(config, package, repair) if is_drafter else None

    def _drafts(self, quantized: Iterable[str] = ()) -> bool:
        """Return whether a blank drafter runs, with these layers quantized."""
        paths = set(quantized)
        try:
            with blaming(SourceError, "it does not draft"):
                module = self.build_blank(mx.float32)
                nn.quantize(module, 32, class_predicate=lambda path, _: path in paths)
                draft_round(module, mx.float32)
        except SourceError:
            return False
        return True

    def needing_floats(self, read_directly: Iterable[str]) -> set[str]:
        """Return the layers that it cannot run quantized. For others it has a second code path."""
        kinds: dict[str, list[str]] = {}
        for path in read_directly:
            kinds.setdefault(re.sub(r"\d+", "*", path), []).append(path)
        return {path for paths in kinds.values() if not self._drafts(paths) for path in paths}

    def open_as_user(self, folder: Path, trusted: bool) -> Opened:
        drafter = load_stock_drafter(folder)
        if not self._drafts():
            return Opened([], "it is not run, since it needs its target model")
        parameters = (x for layer in leaves(drafter).values() for x in layer.values())
        dtype = next(x.dtype for x in parameters if isinstance(x, mx.array) and is_float(x.dtype))
        if not mx.isfinite(draft_round(drafter, dtype)).any(-1).all():
            raise ValueError("the logits of its draft are not finite")
        return Opened([DRAFTING])
