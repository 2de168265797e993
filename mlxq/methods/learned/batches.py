"""Splitting the calibration set into batches of half a step each, and holding some out."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxq.calibration.sets import hold_out
from mlxq.model.engine.passes import is_tokens

_BATCH_TOKENS = 512
# A short set is split into smaller batches, so that little of it has to be held out.
_LEAST_BATCHES = 4
_HELD_OUT_STRIDE = 16


def _small_batches(batches: Sequence[mx.array]) -> list[mx.array]:
    most = min(_BATCH_TOKENS, math.ceil(sum(batch.size for batch in batches) / _LEAST_BATCHES))
    small = []
    for batch in batches:
        windows = max(1, most // batch.shape[1])
        small += [batch[start : start + windows] for start in range(0, len(batch), windows)]
    return small


def split_batches(batches: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the batches to train on, and those to hold out.

    Tokens and other inputs are split separately, because a tower only sees the images.
    """
    tokens = _small_batches([batch for batch in batches if is_tokens(batch)])
    others = [batch for batch in batches if not is_tokens(batch)]
    tokens, held_tokens = hold_out(tokens, _HELD_OUT_STRIDE, first=1)
    others, held_others = hold_out(others, _HELD_OUT_STRIDE, first=1)
    return tokens + others, held_tokens + held_others
