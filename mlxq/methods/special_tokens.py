"""Cancelling the rounding error of special tokens' embeddings, in the first block.

Rarely trained special tokens, such as `<tool_call>`, can have embeddings that differ by less than
their rounding error. The quantized model then cannot tell them apart. But that error is a fixed
vector for each token, so the first block's last projection can subtract it from the residual
stream.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import mlx.core as mx
import numpy as np

from mlxq.calibration.conversations import Conversations
from mlxq.calibration.grids import on_their_grids
from mlxq.calibration.statistics import Statistics
from mlxq.methods.gptq.few_samples import solve_with_few_samples
from mlxq.methods.gptq.residuals import (
    ResidualProjection,
    ResidualStreams,
    find_residual_projections,
)
from mlxq.model.engine.blocks import BlockTrace, layers_within
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import read_rows, run_layer
from mlxq.model.engine.lockstep import lockstep, with_role
from mlxq.model.engine.model import LazyModel, Schedule
from mlxq.plan.plan import Plan
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.observers.hessian import EMPHASIS, LOUDEST
from mlxq.tensor.observers.moments import sample_weights
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.search import weighted_search

# The damping, as shares of the mean of the Hessian's diagonal and of each column's own entry.
_EVEN_DAMPING = 0.3
_OWN_DAMPING = 0.5
# Enough tokens to find the layers that add to the residual stream.
_TRACED_TOKENS = 16


class _Role(Enum):
    FLOAT = auto()
    QUANTIZED = auto()


def _norms(rows: mx.array) -> mx.array:
    return mx.sqrt((rows * rows).sum(1))


def _are_confusable(table: LazyTensor, scheme: Scheme, conversations: Conversations) -> bool:
    """Whether rounding moves a token of the conversations over halfway to another special token."""
    ids = np.array(sorted(token for token in conversations.special if token < table.rows))
    used = np.flatnonzero(np.isin(ids, np.concatenate(list(conversations.by_kind.values()))))
    if len(ids) < 2 or not len(used):
        return False
    rows = read_rows(table, ids)
    ours = rows[mx.array(used)]
    errors = _norms(weighted_search(ours, scheme).dequantize() - ours)
    # The smallest distance is that of a row from itself.
    nearest = mx.stack([evaluated(mx.sort(_norms(rows - x))[1]) for x in ours])
    return bool((2 * errors > nearest).any())


def _first_block_projections(
    model: LazyModel, batch: mx.array, schedule: Schedule
) -> dict[str, ResidualProjection]:
    """Return the first block's matrices that add to the residual stream, in the order of use."""
    with model.holding(schedule):
        blocks = BlockTrace.of(model, batch).main_stack
    layers = layers_within(blocks[0], schedule.order) if blocks else []
    if not layers:
        return {}
    projections = find_residual_projections(model, batch, up_to=layers[-1])
    return {
        path: projection
        for path, projection in projections.items()
        if path in layers and schedule.uses[path] == 1 and len(model.weight(path).shape) == 2
    }


@dataclass(frozen=True)
class SpecialTokenCorrection:
    """The layer that cancels the error.

    A sequential method does that when it reaches the layer. Otherwise, `solve` does it after all
    the other layers, since it needs their codes.
    """

    path: str
    scheme: Scheme
    projection: ResidualProjection
    conversations: Conversations

    @classmethod
    def of(
        cls, model: LazyModel, plan: Plan, statistics: Statistics
    ) -> "SpecialTokenCorrection | None":
        """Return the correction, if the plan needs one and the model has a layer for it."""
        conversations = statistics.conversations
        if not (conversations and conversations.by_kind):
            return None
        batch = mx.array([next(iter(conversations.by_kind.values()))[:_TRACED_TOKENS]])
        schedule = model.schedule([batch])
        lossless = set(on_their_grids(plan, statistics.grids))
        table = next((path for path in schedule.order if path in model.embeddings), None)
        if table not in plan.quantized or table in lossless or plan.layers[table].keeps_codes:
            return None
        if not _are_confusable(model.weight(table), plan.quantized[table], conversations):
            return None
        projections = _first_block_projections(model, batch, schedule)
        paths = [path for path in projections if path in plan.solved and path not in lossless]
        if not paths:
            return None
        return cls(paths[-1], plan.solved[paths[-1]], projections[paths[-1]], conversations)

    def are_special(self, tokens: np.ndarray | mx.array) -> mx.array:
        """Return which of these tokens are special, as [tokens, 1]."""
        return mx.array(np.isin(tokens, list(self.conversations.special))).reshape(-1, 1)

    def _inputs_and_errors(
        self, model: LazyModel, quantized: Mapping[str, LazyTensor], texts: list[list[int]]
    ) -> tuple[mx.array, mx.array]:
        """Return the quantized model's inputs to the layer, and the stream's error after it.

        The error is the float model's stream minus the quantized model's, if this layer were float.
        """
        lanes = {role: [mx.array([tokens]) for tokens in texts] for role in _Role}
        residuals = ResidualStreams({self.path: self.projection})

        def stream_after(calls: list[LayerCall]) -> mx.array:
            parts = [residuals.take(self.path, call.lane) + call.result for call in calls]
            return mx.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])

        with lockstep(model, lanes) as run, residuals.watching(model, run):
            for calls in run:
                path = calls[0].path
                exact = model.weight(path)
                rounded = exact if path == self.path else quantized.get(path, exact)
                float_calls, quantized_calls = (with_role(calls, role) for role in _Role)
                # Joining the calls would make the arithmetic depend on how they are grouped.
                for call in calls:
                    run_layer([call], exact if call in float_calls else rounded)
                if path == self.path:
                    inputs = mx.concatenate([call.samples()[0] for call in quantized_calls])
                    error = stream_after(float_calls) - stream_after(quantized_calls)
                    return evaluated((inputs, error))
        raise ValueError(f"the conversations do not reach {self.path}")

    def solve(
        self, model: LazyModel, weight: LazyTensor, quantized: Mapping[str, LazyTensor]
    ) -> QuantizedTensor:
        """Quantize the layer.

        Args:
            weight: Its weight, in the float type of the scales.
            quantized: The finished weights of the other layers.
        """
        texts = list(self.conversations.by_kind.values())
        # Separate runs take less memory, but each would download a streamed block again.
        groups = [texts] if model.is_remote else [[tokens] for tokens in texts]
        parts = [self._inputs_and_errors(model, quantized, group) for group in groups]
        x, errors = evaluated([mx.concatenate(arrays) for arrays in zip(*parts, strict=True)])
        del parts
        is_special = self.are_special(np.concatenate(texts))
        factors = sample_weights(x, LOUDEST) * mx.where(is_special, EMPHASIS, 1.0)
        x, wanted = evaluated((x * factors, mx.where(is_special, errors * factors, 0.0)))
        del errors
        diagonal = (x * x).sum(0)
        damping = mx.maximum(_EVEN_DAMPING * diagonal.mean() + _OWN_DAMPING * diagonal, 1e-30)
        return solve_with_few_samples(weight.read(), self.scheme, x, wanted, evaluated(damping))
