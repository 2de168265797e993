"""Calibration text from the source model itself."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.api.open_model import OpenModel
from mlxq.api.plans import advice_for
from mlxq.arch.generation import TextModel
from mlxq.engine.materialize import materialize
from mlxq.engine.model import LazyModel
from mlxq.methods.method import round_layers
from mlxq.plan.planner import Advice, plan_layers
from mlxq.runtime.errors import SourceError
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.progress import Progress
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import on_cpu
from mlxq.runtime.wording import size_text
from mlxq.tasks.text import windows as texts
from mlxq.tasks.text.sampler import sample_windows
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme


def _rounded(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    def read(*_: int) -> QuantizedTensor:
        # The search, since stock rounding ruins some models.
        pieces = [piece.rows for piece in round_layers({"": weight}, {"": scheme}, {})]
        return join_rows(pieces, (weight.rows, weight.width))

    return LazyTensor.of_codes(weight.shape, weight.dtype, "copy", scheme, read)


def _quantized_copy(opened: OpenModel, model: LazyModel, bits: int) -> nn.Module:
    shapes = {path: model.weight(path).shape for path in model.layers}
    defaults = dict.fromkeys(shapes, Advice(Scheme.for_mlx(bits), ""))
    tensors = dict(model.tensors)
    for path, layer in plan_layers(shapes, defaults, (), advice_for(opened)).items():
        if layer.scheme:
            tensors[f"{path}.weight"] = _rounded(model.weight(path), layer.scheme)
    return materialize(replace(model, tensors=tensors))


def _writer(opened: OpenModel, progress: Progress) -> nn.Module:
    """The most faithful copy that fits in memory: every token needs all of the weights."""
    model, room = opened.bind().model, usable_memory()
    parameters = sum(tensor.size for tensor in model.tensors.values())
    if on_cpu() and 4 * parameters < room:  # Only float32 is fast on a CPU.
        return materialize(model, mx.float32, packed=False)
    if sum(tensor.size * tensor.dtype.size for tensor in model.tensors.values()) < room:
        return materialize(model)
    for bits in (8, 6, 4, 3):
        if parameters * (bits + 1) / 8 < room:
            progress.note(f"The source does not fit in memory: sampling from a {bits}-bit copy.")
            return _quantized_copy(opened, model, bits)
    raise SourceError(
        f"not even a 3-bit copy fits in {size_text(room)} of memory to sample text from; "
        "give --calibration FILE"
    )


def window_shape(opened: OpenModel, tokens: int, ranks: Ranks) -> tuple[int, int]:
    length = min(texts.WINDOW, opened.architecture.context_length, tokens)
    return max(ranks.size, round(tokens / length)), length


def sampled_windows(
    opened: OpenModel, tokens: int, seed: list[int], ranks: Ranks, progress: Progress
) -> list[list[int]]:
    """Each rank writes a share, and gets them all."""
    architecture, openings = opened.architecture, texts.opening_tokens(opened.tokenizer)
    count, length = window_shape(opened, tokens, ranks)
    order = np.random.default_rng(seed).permutation(len(openings))
    own = ranks.share([openings[order[i % len(order)]] for i in range(count)])
    model = TextModel(architecture, _writer(opened, progress))
    windows = sample_windows(
        model,
        model.make_cache,
        own,
        length,
        np.random.default_rng([*seed, 1 + ranks.rank]),
        progress,
    )
    return [window for share in ranks.gather(windows) for window in share]
