"""The calibration set of a model that generates text."""

from collections.abc import Sequence
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from mlxq.calibration.cache import Entry
from mlxq.calibration.conversations import Conversations, built_in_conversations
from mlxq.calibration.sampler import Sampler, Script
from mlxq.calibration.scripts import LONG_WINDOW, Scripts, window_counts
from mlxq.calibration.windows import WINDOW, mixed_batches, spread
from mlxq.model.arch.causal_lm import CausalLM
from mlxq.model.engine.materialize import prepare_generation
from mlxq.runtime import SourceError, blaming
from mlxq.runtime.streams import as_batches
from mlxq.tasks.text import TextCalibrationSet

# The number of short windows that are joined into one for a size budget.
_JOINED = LONG_WINDOW // WINDOW
# A budget is measured on this many of the sampled conversations, if there are any.
_SAMPLED_FOR_SENSITIVITY = 6


class SampledText(TextCalibrationSet):
    """Calibration text that the model samples itself, if the user gives none."""

    samples_text = True

    def _window_counts(self, tokens: int) -> dict[int, int]:
        counts = window_counts(tokens, self.task.context_length, bool(self.conversations.by_kind))
        return {length: max(count, self.request.ranks.size) for length, count in counts.items()}

    def _sample(self, scripts: dict[int, list[Script]], seed: list[int]) -> Entry:
        """Sample a share of the windows of each length on each rank, and give every rank all."""
        task = self.task
        request = self.request
        ranks = request.ranks
        progress = request.progress
        shares = {length: ranks.share(group) for length, group in scripts.items()}
        with blaming(SourceError, "cannot run the model to sample text; give --calibration FILE"):
            model = request.fresh_model()
            inventory = partial(task.inventory, model)
            module, run = prepare_generation(
                model, task.example(), inventory, progress, request.streams
            )
            stops = task.tokenizer.stock.eos_token_ids
            sampler = Sampler(CausalLM(task.architecture, module), run, stops)
            generator = np.random.default_rng([*seed, 1 + ranks.rank])
            progress.stage("Sampling text", sum(n * len(share) for n, share in shares.items()))
            ours = {n: sampler.sample(share, n, generator, progress) for n, share in shares.items()}
        return {
            str(length): np.concatenate(ranks.gather(windows)).astype(np.int32)
            for length, windows in ours.items()
        }

    def windows_without_data(self, tokens: int, purpose: int) -> list[list[int]]:
        seed = [self.request.seed, purpose]
        writer = Scripts(self.task.tokenizer, self.conversations, np.random.default_rng(seed))
        scripts = writer.by_length(self._window_counts(tokens))
        sample = partial(self._sample, scripts, seed)
        inputs = repr(scripts), seed
        entry = self.request.cache.get_or_compute("sampled text", inputs, sample, all_ranks=True)
        return [window for length in scripts for window in entry[str(length)].tolist()]

    @cached_property
    def conversations(self) -> Conversations:
        return built_in_conversations(self.task.tokenizer)

    def _written(self) -> list[mx.array]:
        """Return the built-in conversations, unless the user's text replaces them."""
        return (
            [] if self.documents else [mx.array([x]) for x in self.conversations.by_kind.values()]
        )

    def more_for_head(self, tokens: int) -> Sequence[mx.array]:
        """Add conversations, whose hidden states are unlike those of any plain text.

        Half of their tokens count, since the rest is mostly the template's own text.
        """
        written = self._written()
        return [*super().more_for_head(tokens - sum(x.size for x in written) // 2), *written]

    def shaped_like_full(self) -> Sequence[mx.array]:
        if self.documents:
            return self.full()
        counts = self._window_counts(self.full_tokens)
        windows = [[0] * length for length, count in counts.items() for _ in range(count)]
        return mixed_batches(windows, as_batches)

    def _joined_passages(self) -> list[mx.array]:
        """Join passages, because short sequences understate the sensitivity of attention."""
        opening = self.task.tokenizer.opening
        passages = [window[len(opening) :] for window in spread(self.short_windows, _JOINED**2)]
        stride = max(1, len(passages) // _JOINED)
        batches = []
        for first in range(0, _JOINED, 2):
            tokens = list(opening)
            for number in range(_JOINED):
                tokens += passages[(first + number * stride) % len(passages)]
            batches.append(mx.array([tokens[: self.task.context_length]]))
        return batches

    def for_sensitivity(self) -> Sequence[mx.array]:
        """Return plain text and conversations: sampled ones if the method needs them anyway."""
        sampled = []
        if self.request.needs_full and not self.documents:
            sampled = [mx.array([window]) for window in self.full_windows if len(window) > WINDOW]
        conversations = sampled[-_SAMPLED_FOR_SENSITIVITY:] or self._written()
        return [*self._joined_passages(), *conversations]
