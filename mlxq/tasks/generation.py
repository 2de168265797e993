"""Text generators."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.calibration.windows import domains_of, evaluation_text
from mlxq.model.arch.causal_lm import CausalLM
from mlxq.model.arch.ignored import IgnoredSetting, ignored_setting
from mlxq.model.arch.kv_cache import check_cache_quantizes, logits_through_quantized_cache
from mlxq.model.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.model.arch.origin import Origin
from mlxq.model.engine.head import Recording
from mlxq.model.engine.model import LazyModel
from mlxq.model.memory.footprint import MemoryFootprint
from mlxq.model.memory.measuring import measure_footprint
from mlxq.quality.behaviour import ProbeResults
from mlxq.quality.breakdown import split_divergences
from mlxq.quality.divergence import DAMAGED_KL, divergences, kl_fisher_probe, mean_kl
from mlxq.quality.metrics import HEAD_KL, Metrics
from mlxq.quality.probes.comparing import check_tool_call, compare_probes
from mlxq.quality.replies import reply_divergences
from mlxq.runtime import Progress, SourceError, blaming, some_of
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.tasks.sampled_text import SampledText
from mlxq.tasks.task import EvaluationRequest, Task
from mlxq.tasks.text import TextTask

# As a share of the loss of random guessing. Trained models stay below 0.5.
_NEAR_CHANCE = 0.75
_GENERATOR = re.compile(r"CausalLM|Generation|LMHead|Chat")
_HEAD = re.compile(
    r"(model\.)?(score|classifier|projector|reward_head|value_head|regression|qa_outputs|"
    r"custom_text_proj|ranking_head|(\w+_)?linear)\w*\."
)
_USAGE = """\
from mlx_lm import generate, load

MODEL = ""
model, tokenizer = load(MODEL)
prompt = "Why is the sky blue?"
if tokenizer.has_chat_template:
    messages = [{"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
print(generate(model, tokenizer, prompt, max_tokens=32))"""
_USAGE_OF_MLX_VLM = """\
from mlx_vlm import apply_chat_template, generate, load

MODEL = ""
model, processor = load(MODEL)
prompt = apply_chat_template(processor, model.config, "Why is the sky blue?")
print(generate(model, processor, prompt, max_tokens=32).text)"""


class Generation(TextTask):
    """A language model, scored by the KL of its next-token predictions from the source's."""

    name = "text-generation"
    precedence = 40
    usage = _USAGE
    command = "generate"
    distills = True
    reads_running_text = True
    compare = staticmethod(divergences)
    fisher_probe = staticmethod(kl_fisher_probe)

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        if origin.mlx_lm:
            return cls(origin, origin.mlx_lm)
        if not (origin.mlx_vlm and hasattr(origin.vlm_module, "language_model")):
            return None
        task = cls(origin, origin.mlx_vlm)
        task.usage = _USAGE_OF_MLX_VLM
        return task

    def why_incomplete(self) -> str:
        if self.origin.pooling is None or self.origin.has_custom_code:
            return ""
        if not mlx_vlm():
            return f"is an embedding model, which needs mlx-vlm; run {INSTALL_VLM}"
        if self.origin.text_only or self.origin.source.format == MLX:
            return ""
        return (
            "has a pooling step that mlx-vlm does not support for it; --text-only converts just "
            "the language model"
        )

    def ignored_setting(self) -> IgnoredSetting | None:
        return None if self.origin.has_custom_code else ignored_setting(self.architecture)

    def check_dropped(self, dropped: list[str], unplaced: list[str]) -> list[str]:
        classes = str(self.architecture.config.get("architectures") or "")
        heads = set(filter(_HEAD.match, dropped))
        if _GENERATOR.search(classes):
            return sorted(heads.union(unplaced))
        if "For" in classes:
            heads.update(unplaced)
        if heads:
            raise SourceError(
                f"this model has a head of its own ({some_of(sorted(heads))}), which "
                f"{self.architecture} lacks, so the output would be a different model; pass "
                "--drop PATTERN to leave it out anyway"
            )
        return unplaced

    def forward(self, module: nn.Module, batch: mx.array) -> mx.array:
        return self.architecture.logits(module, batch)

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        return SampledText(self, request)

    def shared_with(self, other: Task) -> Task | None:
        return self if isinstance(other, Generation) else None

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        windows = self._scored_windows(evaluation_text(asked.data), asked.windows, asked.length)
        domains = None if asked.data else domains_of(windows, self.tokenizer)
        on_text = split_divergences(source, others, windows, domains, asked.progress)
        on_replies = reply_divergences(self.tokenizer, source, others, asked.progress)
        return [text | replies for text, replies in zip(on_text, on_replies, strict=True)]

    def probe(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[ProbeResults]:
        return compare_probes(self.tokenizer, source, others, asked.length, asked.progress)

    def check_kv_bits(self, bits: int) -> None:
        check_cache_quantizes(self.architecture, bits)

    def with_quantized_cache(self, model: LazyModel, bits: int) -> LazyModel:
        return replace(
            model, forward=partial(logits_through_quantized_cache, self.architecture, bits=bits)
        )

    def footprint(self, dtype: mx.Dtype, kv_bits: int | None = None) -> MemoryFootprint:
        if kv_bits:
            self.check_kv_bits(kv_bits)
        with blaming(SourceError, f"cannot work out the memory that {self.architecture} takes"):
            return measure_footprint(self.architecture, dtype, kv_bits)

    def verdict(self, metrics: Metrics, source: LazyModel, progress: Progress) -> Metrics:
        vocabulary = max(source.weight(p).shape[-2] for p in source.embeddings or source.layers)
        perplexity = metrics["source_ppl"]
        works = math.log(perplexity) < _NEAR_CHANCE * math.log(vocabulary)
        if not works:
            progress.warn(
                "THE SOURCE, AS READ, DOES NOT WORK: its perplexity on ordinary text is "
                f"{perplexity:.3g}, while guessing gives {vocabulary}. It is untrained or "
                f"damaged, or its config, weights or tokenizer are not what {self.library} "
                "expects. The result will not work either."
            )
        check = {key: metrics[key] for key in ("kl", "top1", "source_ppl")}
        return check | {"source_works": works, "damaged": not metrics["kl"] < DAMAGED_KL}

    def head_metrics(self, source: Recording, result: LazyModel) -> Metrics:
        logits = source.through_head_of(result)
        return {} if logits is None else {HEAD_KL: mean_kl(source.outputs, logits)}

    def tool_call_metrics(
        self, source: LazyModel, result: LazyModel, progress: Progress
    ) -> Metrics:
        return check_tool_call(self.tokenizer, source, result, progress)

    def causal_lm(self, load: Callable[[], nn.Module]) -> CausalLM:
        return CausalLM(self.architecture, load())


TASK = Generation
