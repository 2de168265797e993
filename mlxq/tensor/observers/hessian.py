"""The running sums behind the Hessians of a matrix or of some experts, and their damping."""

from collections.abc import Sequence
from itertools import cycle, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.runtime.streams import evaluated, product
from mlxq.tensor.observers.moments import capping, median, sample_weights

# A sample's energy is capped at this many times the typical sample's.
LOUDEST = 8.0
# The scale of the sample of a special token whose error is to be cancelled.
EMPHASIS = 4.0
# The share of the earlier layers' error that a layer tries to undo. Undoing all of it would fit
# noise.
CORRECTION = 0.5
# Correlations need many more samples than columns. With fewer, they are shrunk towards zero.
_PRIOR_SAMPLES_PER_COLUMN = 0.25
# An expert's correlations are also blended with those of the other experts' tokens.
_POOLED_SAMPLES_PER_COLUMN = 0.5
# As a share of the diagonal's mean.
_DAMPING = 0.01
# The damping for a matrix whose rows are also looked up directly, such as a tied embedding.
LOOKUP_DAMPING = 0.3
# More strips would skip more of the symmetric product, but thin strips multiply slowly.
_MOST_STRIPS = 8
_LEAST_STRIP_ROWS = 384


def _plus(first: mx.array | None, second: mx.array | None) -> mx.array | None:
    if first is None:
        return second
    return first if second is None else first + second


def _strip_rows(width: int) -> list[tuple[int, int]]:
    count = min(max(width // _LEAST_STRIP_ROWS, 1), _MOST_STRIPS)
    return list(pairwise(width * number // count for number in range(count + 1)))


def _diagonal(strips: Sequence[mx.array]) -> mx.array:
    return mx.concatenate([mx.diagonal(strip, axis1=-2, axis2=-1) for strip in strips], -1)


def hessian_bytes(width: int) -> int:
    return sum(4 * (end - top) * (width - top) for top, end in _strip_rows(width))


class Hessian:
    """XᵀX of one matrix's inputs X, and how those inputs have drifted from the float model's.

    Args:
        weight: If given, the drift is stored as its effect on the outputs, in `shortfall`. That is
            smaller and faster for a matrix with few rows.
        streams: The streams to divide the strips among.

    Attributes:
        strips: The upper triangle of the symmetric matrix, as runs of rows that start at the
            diagonal. For experts, they have a first axis for the matrices.
        count: The number of samples. For experts, it is [matrices, 1].
        drift: Xᵀ(float X - X), [width, width], times the share that is to be undone.
        shortfall: Likewise Xᵀ(target outputs - actual outputs), [width, rows].
    """

    def __init__(
        self, width: int, weight: mx.array | None = None, streams: Sequence[mx.Stream] = ()
    ) -> None:
        self.width = width
        self._weight = weight
        self._rows = _strip_rows(width)
        self._streams = streams
        self.strips = [mx.zeros((end - top, width - top)) for top, end in self._rows]
        self.count: Any = 0
        self.drift: mx.array | None = None
        self.shortfall: mx.array | None = None

    @classmethod
    def of_experts(cls, x: mx.array, counts: np.ndarray) -> "Hessian":
        """Return each expert's Hessian. `x` has the `counts` samples of one after another."""
        hessian = cls(x.shape[1])
        hessian.count = counts[:, None]
        if not len(x):
            hessian.strips = [mx.zeros((len(counts), *strip.shape)) for strip in hessian.strips]
            return hessian
        ends = counts.cumsum()
        segments = mx.array(np.stack([ends - counts, ends], 1).astype(np.uint32))
        # The cap of `sample_weights`, for each expert. The host takes the medians.
        energy = np.array(evaluated((x * x).sum(-1)))
        caps = [
            np.sort(own)[len(own) // 2] if len(own) else 0 for own in np.split(energy, ends[:-1])
        ]
        scaled = x * capping(
            mx.array(energy), mx.array(LOUDEST * np.repeat(caps, counts), mx.float32)
        )
        hessian.strips = [
            mx.segmented_mm(scaled[:, top:end].T, scaled[:, top:], segments)
            for top, end in hessian._rows
        ]
        return hessian

    def update(
        self,
        x: mx.array,
        float_x: mx.array | None = None,
        missing: mx.array | None = None,
        special: mx.array | None = None,
    ) -> None:
        """Add samples.

        Args:
            x: [samples, width].
            float_x: The same samples as the float model saw them.
            missing: [samples, rows], an extra correction that the layer's outputs should include.
            special: [samples, 1]. These samples have the same error on every text. They are
                emphasised, and all of their error is to be undone instead of only `CORRECTION`.
        """
        factors = sample_weights(x, LOUDEST)
        shares: mx.array | float = CORRECTION
        if special is not None:
            factors = factors * mx.where(special, EMPHASIS, 1.0)
            shares = mx.where(special, 1.0, CORRECTION)
        scaled = x * factors
        # Each strip is shorter than the one before, so assign them to streams back and forth.
        turns = cycle([*self._streams, *reversed(self._streams)] or [None])
        self.strips = [
            mx.addmm(strip, mx.contiguous(scaled[:, top:end]).T, scaled[:, top:], stream=stream)
            for strip, (top, end), stream in zip(self.strips, self._rows, turns, strict=False)
        ]
        self.count += len(x)

        if missing is not None:
            caps = sample_weights(missing, LOUDEST)
            missing = missing * (caps if special is None else mx.where(special, 1.0, caps))
        if float_x is not None and self._weight is not None:
            missing = _plus(missing, product(float_x - x, self._weight.T))
        elif float_x is not None:
            drift = product(scaled.T, (float_x - x) * (shares * factors))
            self.drift = _plus(self.drift, drift)
        if missing is not None:
            shortfall = product(scaled.T, missing * (shares * factors))
            self.shortfall = _plus(self.shortfall, shortfall)

    @property
    def arrays(self) -> list[mx.array]:
        return [x for x in (*self.strips, self.drift, self.shortfall) if x is not None]

    def add_strips(self, strips: Sequence[mx.array], count: Any) -> None:
        self.strips = [ours + theirs for ours, theirs in zip(self.strips, strips, strict=True)]
        self.count = self.count + count

    def add(self, other: "Hessian") -> None:
        self.add_strips(other.strips, other.count)
        self.drift = _plus(self.drift, other.drift)
        self.shortfall = _plus(self.shortfall, other.shortfall)

    def _symmetric(self, strips: Sequence[mx.array]) -> mx.array:
        """Return the whole matrix, whose lower triangle mirrors the strips above it."""
        rows = []
        for number, (top, end) in enumerate(self._rows):
            above = zip(strips[:number], self._rows, strict=False)
            mirrored = [x[..., top - left : end - left].swapaxes(-1, -2) for x, (left, _) in above]
            rows.append(mx.concatenate([*mirrored, strips[number]], -1))
        return mx.concatenate(rows, -2)

    def damped(
        self, prior: "Hessian | None" = None, evenly: float = 0, by_noise: float = 0
    ) -> tuple[mx.array, mx.array | None, mx.array | None]:
        """Return a positive definite Hessian, and `drift` and `shortfall` on the same scale.

        Args:
            prior: The Hessian to fall back on if there are few samples. For an expert, it is that
                of all the experts' tokens.
            evenly: Extra damping that is equal for all columns, as a share of the median diagonal
                entry.
            by_noise: Extra damping in units of the correlations' sampling noise, √(columns /
                samples). It is a share of each column's diagonal entry plus the median entry.
        """
        strips = self.strips
        samples = self.count
        width = self.width
        typical = prior or self
        columns_per_sample = width / max(typical.count, 1)
        if prior:
            share = _POOLED_SAMPLES_PER_COLUMN * columns_per_sample
            pairs = zip(strips, prior.strips, strict=True)
            strips = [ours + share * pooled for ours, pooled in pairs]
            samples = samples + share * prior.count

        diagonal = _diagonal(strips)
        damping = _PRIOR_SAMPLES_PER_COLUMN * columns_per_sample * _diagonal(typical.strips)
        if by_noise:
            noise = mx.array(np.sqrt(width / np.maximum(samples, 1)), mx.float32)
            damping = damping + by_noise * noise * (diagonal + median(diagonal))
        damping = damping + _DAMPING * (diagonal + damping).mean(-1, keepdims=True)
        if evenly:
            damping = damping + evenly * median(diagonal)
        damping = mx.where(damping > 1e-30, damping, 1.0)

        unit = (diagonal + damping).mean(-1, keepdims=True)
        drift, shortfall = (None if x is None else x / unit for x in (self.drift, self.shortfall))
        columns = mx.arange(width)
        hessian = self._symmetric(strips) / unit[..., None]
        return hessian.at[..., columns, columns].add(damping / unit), drift, shortfall
