"""Encoders that turn text into one vector."""

import inspect
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.model.arch.encoders import embedder_of
from mlxq.model.arch.library import mlx_vlm
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.private import without_positions
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.quality.metrics import Metrics, mean_with_error
from mlxq.runtime import Progress, SourceError, blaming, some_of
from mlxq.runtime.streams import as_batches
from mlxq.storage.formats.shards import DENSE_MODULE
from mlxq.tasks.task import Task
from mlxq.tasks.text import TextTask

_DAMAGED_COSINE = 0.9
_TOKENS_AT_ONCE = 8192
# The head that predicts tokens, which computing an embedding does not use.
_LANGUAGE_HEAD = re.compile(r"(^|\.)(lm_head|cls)\.")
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
) -> list[Metrics]:
    count, length = windows.shape
    progress.stage("Comparing embeddings", count * (1 + len(checkpoints)))

    def embed(model: LazyModel) -> mx.array:
        outputs = []
        for group in np.array_split(windows, min(count, math.ceil(windows.size / _TOKENS_AT_ONCE))):
            outputs += run_streamed(model, as_batches(group))
            progress.advance(len(group))
        return mx.concatenate(outputs)

    expected = embed(source)
    results = []
    for checkpoint in checkpoints:
        cosines = np.array(_cosines(expected, embed(checkpoint)), np.float64)
        metrics = mean_with_error("cosine", cosines) | {"cosine_min": float(cosines.min())}
        results.append(metrics | {"windows": count, "length": length})
    return results


class Embedding(TextTask):
    """An encoder, scored by the cosine of its vectors with the source's."""

    name = "feature-extraction"
    precedence = 20
    usage = _USAGE
    default_windows = (64, 32)
    compare = staticmethod(_similarities)

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        is_announced = origin.pooling is not None or bool(origin.dense_modules)
        if origin.has_custom_code or (origin.mlx_lm and not is_announced) or not mlx_vlm():
            return None
        architecture = embedder_of(origin)
        if architecture is None:
            return None
        task = cls(origin, architecture)
        if not (is_announced or task._embeds()):
            return None
        task._check_modules()
        return task

    def _check_modules(self) -> None:
        """Refuse sentence-transformers modules that the stock model would skip or get wrong."""
        folder = self.origin.source.folder
        dense = self.origin.dense_modules
        others = [
            name
            for name in folder.names
            if re.match(r"\d+_(?!Dense|Pooling|Normal)[A-Z]\w+/", name)
        ]
        layers = self.architecture.build() if dense else {}
        has_dense = "dense" in layers or "projection" in layers
        lost = others if has_dense else others + dense
        if lost:
            module = lost[0].partition("/")[0]
            raise SourceError(f"{folder} has a module {module}, which {self.architecture} lacks")
        for name in dense:
            kind = str(folder.json(name).get("activation_function"))
            if not kind.endswith("Identity"):
                raise SourceError(f"{name} of {folder} has {kind}, which mlx-vlm does not apply")

    def check_dropped(self, dropped: list[str], unplaced: list[str]) -> list[str]:
        if lost := [name for name in dropped if DENSE_MODULE.match(name)]:
            raise SourceError(f"{self.architecture} does not use {some_of(lost)}")
        return [name for name in unplaced if not _LANGUAGE_HEAD.search(name)]

    def _embeds(self) -> bool:
        if "attention_mask" in inspect.signature(self.architecture.model_class.__call__).parameters:
            with suppress(SourceError), blaming(SourceError, "it does not"):
                return bool(self.forward(self.architecture.build(), self.example()).ndim > 1)
        return False

    def forward(self, module: nn.Module, batch: mx.array) -> mx.array:
        return without_positions(module)(batch, attention_mask=mx.ones_like(batch)).text_embeds

    def fisher_probe(self, rows: mx.array, signs: mx.array) -> mx.array:
        """Project out each row's own direction, because a cosine ignores changes in length."""
        squares = (rows * rows).sum(-1, keepdims=True)
        return (signs - rows * (rows * signs).sum(-1, keepdims=True) / squares) * mx.rsqrt(squares)

    def verdict(self, metrics: Metrics, source: LazyModel, progress: Progress) -> Metrics:
        return {"cosine": metrics["cosine"], "damaged": not metrics["cosine"] > _DAMAGED_COSINE}


TASK = Embedding
