"""Encoders that turn text into one vector."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.arch.library import mlx_vlm
from mlxq.arch.multimodal import MultimodalArchitecture, vlm_package
from mlxq.arch.origin import Origin
from mlxq.engine.lockstep import run_streamed
from mlxq.engine.model import LazyModel
from mlxq.quality.measures import Figures
from mlxq.runtime import Progress, SourceError, blaming
from mlxq.runtime.streams import as_batches
from mlxq.tasks.task import Task
from mlxq.tasks.text.base import TextTask

_DAMAGED_COSINE = 0.9
_TOKENS_AT_ONCE = 8192
_cosines = partial(nn.losses.cosine_similarity_loss, axis=-1)
_USAGE = """\
import mlx.core as mx
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models.pooling import read_pooling_config
from mlx_vlm.utils import get_model_path
from transformers import AutoTokenizer

MODEL = ""
path = get_model_path(MODEL)
model, tokenizer = load_embedding_model(path), AutoTokenizer.from_pretrained(path)
model.pooling_config = read_pooling_config(path)
batch = tokenizer(["The sky is blue.", "Grass is green."], padding=True, return_tensors="np")
print(model(mx.array(batch["input_ids"]), mx.array(batch["attention_mask"])).text_embeds)"""


def _similarities(
    source: LazyModel, checkpoints: Sequence[LazyModel], windows: np.ndarray, progress: Progress
) -> list[Figures]:
    count, length = windows.shape
    progress.stage("Comparing embeddings", count * (1 + len(checkpoints)))

    def embed(model: LazyModel) -> mx.array:
        outputs = []
        for group in np.array_split(windows, min(count, math.ceil(windows.size / _TOKENS_AT_ONCE))):
            outputs += run_streamed(model, as_batches(group))
            progress.advance(len(group))
        return mx.concatenate(outputs)

    expected, results = embed(source), []
    for checkpoint in checkpoints:
        found = np.array(_cosines(expected, embed(checkpoint)), np.float64)
        stderr = float(found.std(ddof=1) / math.sqrt(count)) if count > 1 else None
        mean = float(found.mean())
        figures = {"cosine": mean, "cosine_stderr": stderr, "cosine_min": float(found.min())}
        results.append(figures | {"windows": count, "length": length})
    return results


class _Pooling(MultimodalArchitecture):
    pooling: Any = None

    def _build(self) -> nn.Module:
        module = super()._build()
        vars(module)["pooling_config"] = self.pooling
        return module


class Embedding(TextTask):
    name, precedence, usage = "feature-extraction", 20, _USAGE
    usual_windows = (64, 32)
    compare = staticmethod(_similarities)

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        config, pooling = origin.source.config, origin.pooling
        if origin.has_own_code or (pooling is None and origin.mlx_lm) or not mlx_vlm():
            return None
        renamed = mlx_vlm().embedding_loader.EMBEDDING_MODEL_REMAPPING
        kind = renamed.get(config["model_type"], config["model_type"])
        if (package := vlm_package(config | {"model_type": kind})) is None:
            return None
        (architecture := _Pooling(config, package, origin.repair)).pooling = pooling
        task, folder = cls(origin, architecture), origin.source.folder
        if pooling is None and not task._embeds():
            return None
        if dense := [name for name in folder.names if re.match(r"\d+_Dense/", name)]:
            raise SourceError(f"{folder} has {dense[0]}, a layer that no stock checkpoint can hold")
        return task

    def _embeds(self) -> bool:
        if "attention_mask" in inspect.signature(self.architecture.model_class.__call__).parameters:
            with suppress(SourceError), blaming(SourceError, "it does not"):
                return bool(self.forward(self.architecture.build(), self.example()).ndim > 1)
        return False

    @property
    def context_length(self) -> int:
        # RoBERTa counts its positions from 2.
        return super().context_length - 2 * ("roberta" in self.architecture.config["model_type"])

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        return mlx_vlm().embedding_loader.load_embedding_model(folder, lazy=True, strict=strict)

    def forward(self, module: nn.Module, batch: mx.array) -> mx.array:
        return module(batch, attention_mask=mx.ones_like(batch)).text_embeds

    def scorer(self, output: mx.array) -> Callable[[mx.array], mx.array]:
        return lambda other: 1 - _cosines(output, other).mean()

    def verdict(self, figures: Figures, source: LazyModel, progress: Progress) -> Figures:
        return {"cosine": figures["cosine"], "damaged": not figures["cosine"] > _DAMAGED_COSINE}


TASK = Embedding
