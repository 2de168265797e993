"""The Hessian of the output head's inputs, which the default method uses to round the head.

The other layers only need the mean square of each column, which takes few tokens. A Hessian needs
more. So extra batches run alongside the calibration set, and only the head observes them.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.calibration.cache import Entry
from mlxq.calibration.conversations import Conversations
from mlxq.calibration.sets import CalibrationSet
from mlxq.model.engine.head import at_head, find_head
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import is_tokens
from mlxq.runtime.streams import evaluated, streams
from mlxq.tensor.checks import is_finite
from mlxq.tensor.observers.hessian import Hessian

HEAD_TOKENS = 2048
_TOKENS_PER_COLUMN = 4
# The extra tokens run through the whole model, but only benefit the head. So a head with less than
# this share of the weights gets fewer.
_LARGE_SHARE = 1 / 12
# A conversation repeats its template, so at full scale it would crowd out the plain text. Its
# weight in the Hessian is the square of this scale.
_CONVERSATION_SCALE = 0.5
_COUNT = "count"


@dataclass(frozen=True)
class Head:
    """A model's output head.

    Attributes:
        batches: The extra batches that are run only for it.
        conversations: The built-in conversations, which may be among those batches.
    """

    path: str
    width: int
    batches: Sequence[Any]
    conversations: Conversations | None = None

    @classmethod
    def of(
        cls, model: LazyModel, calibration: CalibrationSet, among: Container[str]
    ) -> "Head | None":
        """Return the model's head, if it has one `among` the layers that are to be solved."""
        path = find_head(model, model.schedule(calibration.short()[:1]))
        if path is None or path not in among:
            return None
        weight = model.weight(path)
        share = weight.size / sum(model.weight(layer).size for layer in model.layers)
        tokens = min(
            round(HEAD_TOKENS * min(share / _LARGE_SHARE, 1)), _TOKENS_PER_COLUMN * weight.width
        )
        return cls(path, weight.width, calibration.more_for_head(tokens), calibration.conversations)

    def before_special_tokens(self, call: LayerCall) -> mx.array | None:
        """If an extra batch is a conversation, mark the samples that predict a special token.

        The rows of rare special tokens are nearly equal, so their rounding errors would decide
        among them. Emphasising these samples cancels the errors where it matters.

        Returns:
            A mask of [samples, 1], or None for a batch that is not a conversation.
        """
        batch = self.batches[call.lane.batch] if call.lane else None
        if not (self.conversations and is_tokens(batch) and call.x.shape[:-1] == batch.shape):
            return None
        tokens = batch.flatten().tolist()
        if tokens not in self.conversations.by_kind.values():
            return None
        special = self.conversations.special
        return mx.array([*(token in special for token in tokens[1:]), False])[:, None]


def _hessian_of(strips: list[mx.array], count: int) -> Hessian:
    """Wrap finished sums as a plain value that is not tied to any stream."""
    hessian = Hessian(strips[0].shape[1])
    hessian.strips = evaluated(strips)
    hessian.count = count
    return hessian


class HeadInputs:
    """Accumulates the head's inputs from the float model, over any number of passes."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self._sums = Hessian(head.width, streams=streams())

    def observe(self, calls: Sequence[LayerCall], are_extra: bool = False) -> list[LayerCall]:
        """Observe the calls that use the layer as the head, and return them."""
        inputs = at_head(calls, self.head.path)
        for call in inputs:
            special = self.head.before_special_tokens(call) if are_extra else None
            x = call.samples()[0]
            self._sums.update(x if special is None else _CONVERSATION_SCALE * x, special=special)
            mx.eval(self._sums.strips)
        return inputs

    def hessian(self) -> Hessian:
        """Return the sum so far.

        Raises:
            FloatingPointError: The inputs are not finite.
        """
        if not all(map(is_finite, self._sums.strips)):
            raise FloatingPointError(f"the input of {self.head.path} is not finite")
        return _hessian_of(self._sums.strips, self._sums.count)


def to_entry(hessian: Hessian) -> Entry:
    entry = {str(number): np.asarray(strip) for number, strip in enumerate(hessian.strips)}
    return entry | {_COUNT: np.array([hessian.count])}


def from_entry(entry: Entry) -> Hessian:
    strips = [mx.array(entry[str(number)]) for number in range(len(entry) - 1)]
    return _hessian_of(strips, int(entry[_COUNT][0]))
