"""Models that write text."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.arch.origin import Origin
from mlxq.arch.writer import Writer
from mlxq.engine.materialize import for_many_steps
from mlxq.engine.model import LazyModel
from mlxq.quality.divergence import DAMAGED_KL, divergences, kl_jolt
from mlxq.quality.measures import Figures
from mlxq.runtime import Progress, SourceError, blaming, some_of
from mlxq.runtime.streams import as_batches
from mlxq.tasks.task import Samples, Sampling, Task
from mlxq.tasks.text.base import TextSamples, TextTask
from mlxq.tasks.text.sampler import sample_windows
from mlxq.tasks.text.windows import WINDOW, opening_tokens, spread

# Of the loss that guessing gives. Trained models stay under 0.5.
_NEAR_CHANCE = 0.75
_JOINED = 4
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


class SampledText(TextSamples):
    """Without a file, the model writes its own."""

    task: "Generation"

    def _shape(self, tokens: int) -> tuple[int, int]:
        length = min(WINDOW, self.task.context_length, tokens)
        return max(self.sampling.ranks.size, round(tokens / length)), length

    def own_windows(self, tokens: int, purpose: int) -> list[list[int]]:
        """Each rank writes a share, and gets them all."""
        task, ranks, progress = self.task, self.sampling.ranks, self.sampling.progress
        openings, seed = opening_tokens(task.tokenizer), [self.sampling.seed, purpose]
        count, length = self._shape(tokens)
        order = np.random.default_rng(seed).permutation(len(openings))
        own = ranks.share([openings[order[i % len(order)]] for i in range(count)])
        with blaming(SourceError, "cannot run the model to sample text; give --calibration FILE"):
            model = self.sampling.fresh_model()
            inventory = partial(task.inventory, model)
            module, run = for_many_steps(model, task.example(), inventory, progress)
            writer = Writer(task.architecture, module)
            generator = np.random.default_rng([*seed, 1 + ranks.rank])
            windows = sample_windows(writer, run, own, length, generator, progress)
        return [window for share in ranks.gather(windows) for window in share]

    def shaped_like_many(self) -> Sequence[mx.array]:
        return (
            self.many() if self.documents else as_batches(np.zeros(self._shape(self.many_tokens)))
        )

    def for_sensitivity(self) -> Sequence[mx.array]:
        """Long sequences, since short ones understate what attention needs."""
        opening, batches = self.task.tokenizer.opening, []
        passages = [window[len(opening) :] for window in spread(self.few_windows, _JOINED**2)]
        for first in range(_JOINED):
            own = (
                passages[(first + i * (len(passages) // _JOINED or 1)) % len(passages)]
                for i in range(_JOINED)
            )
            tokens = opening + [token for passage in own for token in passage]
            batches.append(mx.array([tokens[: self.task.context_length]]))
        return batches


class Generation(TextTask):
    name, precedence, usage = "text-generation", 40, _USAGE
    command, distills, reads_running_text = "generate", True, True
    compare, jolt = staticmethod(divergences), staticmethod(kl_jolt)

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        lost = "vision or audio tower" * origin.has_tower if origin.pooling is None else "pooling"
        if origin.mlx_lm:
            if lost and not origin.has_own_code:
                remedy = "mlx-vlm lacks this model" if mlx_vlm() else f"{INSTALL_VLM} keeps that"
                warning = f"Only the language model is used, without its {lost}: {remedy}."
                origin.progress.warn(warning)
            return cls(origin, origin.mlx_lm)
        if not (origin.mlx_vlm and hasattr(origin.vlm_module, "language_model")):
            return None
        task = cls(origin, origin.mlx_vlm)
        task.usage = _USAGE_OF_MLX_VLM
        return task

    def check_dropped(self, dropped: list[str], doubtful: list[str]) -> list[str]:
        classes = str(self.architecture.config.get("architectures") or "")
        heads = set(filter(_HEAD.match, dropped))
        if _GENERATOR.search(classes):
            return sorted(heads.union(doubtful))
        if heads := heads.union(doubtful if "For" in classes else ()):
            raise SourceError(
                f"this model has a head of its own ({some_of(sorted(heads))}), which "
                f"{self.architecture} lacks, so the output would be another model"
            )
        return doubtful

    def forward(self, module: nn.Module, batch: mx.array) -> mx.array:
        return self.architecture.logits(module, batch)

    def samples(self, sampling: Sampling) -> Samples:
        return SampledText(self, sampling)

    def verdict(self, figures: Figures, source: LazyModel, progress: Progress) -> Figures:
        vocabulary = max(source.weight(p).shape[-2] for p in source.embeddings or source.layers)
        perplexity = figures["source_ppl"]
        if not (works := math.log(perplexity) < _NEAR_CHANCE * math.log(vocabulary)):
            progress.warn(
                f"THE SOURCE, AS READ, DOES NOT WORK: its perplexity on ordinary text is "
                f"{perplexity:.3g}, where guessing gives {vocabulary}. It is untrained or damaged, "
                f"or its config, weights or tokenizer are not what {self.library} "
                "expects. The result is no better."
            )
        check = {key: figures[key] for key in ("kl", "top1", "source_ppl")}
        return check | {"source_works": works, "damaged": not figures["kl"] < DAMAGED_KL}

    def writer(self, load: Callable[[], nn.Module]) -> Writer:
        return Writer(self.architecture, load())


TASK = Generation
