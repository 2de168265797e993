"""Cross-encoders, which give a query and a passage one score."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.calibration.windows import built_in_texts, evaluation_text, spread
from mlxq.model.arch.encoders import RerankerArchitecture, reranker_of
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.tokenizer import load_pair_tokenizer
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.plan.request import Advice, Inventory
from mlxq.quality.metrics import Metrics, mean_with_error
from mlxq.runtime import Progress, SourceError
from mlxq.storage.formats.queries import Query, queries_from_text, read_queries
from mlxq.tasks.task import EvaluationRequest, Task

Pair = dict[str, mx.array]

_CHECKED_QUERIES = 8
_SCORED_QUERIES = 32
_MOST_PASSAGES = 16
_PAIR_TOKENS = 512
_CALIBRATION_TOKENS = 8192
_PAIRS_AT_ONCE = 64
# The damage thresholds: τ, and the mean score error as a share of the scores' spread.
_DAMAGED_TAU = 0.6
_DAMAGED_ERROR = 0.3

_USAGE = """\
import mlx.core as mx
from mlx_vlm.reranker_loader import load_reranker

MODEL = ""
model, tokenizer = load_reranker(MODEL)
query, passages = "Why is the sky blue?", ["Air scatters blue light most.", "Grass is green."]
batch = tokenizer([query] * len(passages), passages, padding=True, return_tensors="np")
print(model(**{name: mx.array(values) for name, values in batch.items()}).logits[:, 0])"""


def _kendall_tau(first: np.ndarray, second: np.ndarray) -> float:
    """Return 1 if both rank every pair of passages alike, 0 if unrelated, and -1 if reversed."""
    orders = [np.sign(scores[:, None] - scores) for scores in (first, second)]
    return float((orders[0] * orders[1]).sum() / max(np.abs(orders[0]).sum(), 1))


def _agreement(expected: list[np.ndarray], actual: list[np.ndarray]) -> Metrics:
    """Compare two models' scores, which have an array for each query."""
    pairs = list(zip(expected, actual, strict=True))
    # Shifting all the scores of a query does not change its ranking.
    centered_expected = np.concatenate([scores - scores.mean() for scores in expected])
    centered_actual = np.concatenate([scores - scores.mean() for scores in actual])
    return mean_with_error("tau", [_kendall_tau(*pair) for pair in pairs]) | {
        "top1": float(np.mean([first.argmax() == second.argmax() for first, second in pairs])),
        "score_error": float(np.abs(centered_expected - centered_actual).mean()),
        "source_spread": float(np.abs(centered_expected).mean()),
    }


class _Pairs(CalibrationSet):
    def __init__(self, task: "Reranking", request: CalibrationRequest) -> None:
        self._task = task
        self._tokens = request.tokens or _CALIBRATION_TOKENS
        # Enough even if every pair is short.
        self._most = math.ceil(self._tokens / 64)
        self.given: list[Query] | None = (
            None if request.data is None else read_queries(request.data, self._most)
        )

    @cached_property
    def _pairs(self) -> list[Pair]:
        queries = self.given or queries_from_text(" ".join(built_in_texts()), self._most)
        pairs = [pair for query in queries for pair in self._task.pairs(query, _PAIR_TOKENS)]
        mean_length = np.mean([pair["input_ids"].size for pair in pairs])
        return spread(pairs, math.ceil(self._tokens / mean_length))

    def short(self) -> Sequence[Pair]:
        return self._pairs

    def for_sensitivity(self) -> Sequence[Pair]:
        return spread(self._pairs, 32)


class Reranking(Task):
    """A cross-encoder, scored by how well it keeps the source's order of passages."""

    name = "text-ranking"
    precedence = 10
    usage = _USAGE
    architecture: RerankerArchitecture
    keeps_heads = True

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        architecture = None if origin.has_custom_code else reranker_of(origin.source.config)
        return cls(origin, architecture) if architecture else None

    def forward(self, module: nn.Module, batch: Pair) -> mx.array:
        return module(**batch).logits

    def example(self, length: int = 2) -> Pair:
        return {"input_ids": mx.zeros((1, 2), mx.int32)}

    def inventory(self, model: LazyModel) -> Inventory:
        inventory = super().inventory(model)
        advice = Advice(None, "it has only one or two rows, and they determine the score")
        tiny = {path: advice for path, weight in inventory.layers.items() if weight.rows <= 2}
        return replace(inventory, advice={**tiny, **inventory.advice})

    @cached_property
    def _encode(self) -> Any:
        return load_pair_tokenizer(self.origin, self.architecture)

    def pairs(self, query: Query, most: int) -> list[Pair]:
        """Encode each query and passage pair separately, as padding would skew statistics."""
        most = min(most, self.architecture.context_length)
        passages = query.passages[:_MOST_PASSAGES]
        encoded = (
            self._encode(query.text, text, truncation=True, max_length=most) for text in passages
        )
        return [{name: mx.array([values]) for name, values in pair.items()} for pair in encoded]

    def trial_batches(self) -> list[Any]:
        query = queries_from_text(" ".join(built_in_texts()), _CHECKED_QUERIES)[0]
        return self.pairs(query, _PAIR_TOKENS)

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        return _Pairs(self, request)

    def _compare(
        self, models: list[LazyModel], queries: list[Query], length: int, progress: Progress
    ) -> list[Metrics]:
        """Compare each of the other models with the first."""
        groups = [self.pairs(query, length) for query in queries if len(query.passages) > 1]
        if not groups:
            raise SourceError("there is nothing to rank; give a query with two passages or more")
        pairs = [pair for group in groups for pair in group]
        ends = np.cumsum([*map(len, groups)])
        progress.stage("Comparing rankings", len(pairs) * len(models))

        def scores(model: LazyModel) -> list[np.ndarray]:
            outputs = []
            for start in range(0, len(pairs), _PAIRS_AT_ONCE):
                batches = pairs[start : start + _PAIRS_AT_ONCE]
                outputs += run_streamed(model, batches)
                progress.advance(len(batches))
            return np.split(np.array([output.item() for output in outputs]), ends[:-1])

        expected = scores(models[0])
        tokens = sum(pair["input_ids"].size for pair in pairs)
        counts = {"queries": len(groups), "windows": len(pairs), "length": tokens // len(pairs)}
        return [_agreement(expected, scores(model)) | counts for model in models[1:]]

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        most = asked.windows or _SCORED_QUERIES
        given = asked.data and read_queries(asked.data, most)
        queries = given or queries_from_text(evaluation_text(), most)
        return self._compare(
            [source, *others], queries, asked.length or _PAIR_TOKENS, asked.progress
        )

    def smoke_check(
        self, source: LazyModel, results: list[LazyModel], progress: Progress
    ) -> list[Metrics]:
        queries = queries_from_text(evaluation_text(), _CHECKED_QUERIES)
        checks = []
        for metrics in self._compare([source, *results], queries, _PAIR_TOKENS, progress):
            check = {key: metrics[key] for key in ("tau", "score_error", "queries")}
            is_close = metrics["score_error"] < _DAMAGED_ERROR * metrics["source_spread"]
            damaged = not (is_close and check["tau"] > _DAMAGED_TAU)
            checks.append(
                check | {"tokens": metrics["windows"] * metrics["length"], "damaged": damaged}
            )
        return checks


TASK = Reranking
