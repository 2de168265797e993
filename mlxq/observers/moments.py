"""Second moments of a layer's inputs, which say how much an error in each weight costs."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, pairwise

import mlx.core as mx

from mlxq.runtime.streams import product

# No sample counts for more than this many typical ones.
_LOUDEST, _LOUDEST_IN_HESSIAN = 4.0, 8.0
# An expert's own samples are pooled with this many average ones.
_PRIOR_SAMPLES = 8.0
# A column that was silent on the calibration text may speak on another.
_FLOOR = 0.1
# Correlations need many more samples than columns. With fewer, the diagonal takes over.
_PRIOR_SAMPLES_PER_COLUMN = 0.25
# An expert also borrows correlations from the tokens of the others.
_POOLED_SAMPLES_PER_COLUMN = 0.5
_DAMPING, _LOOKUP_DAMPING = 0.01, 0.3
# Thinner strips would spare more of a symmetric product, and multiply slowly.
_MOST_STRIPS, _LEAST_STRIP_ROWS = 8, 384


def _median(x: mx.array) -> mx.array:
    middle = x.shape[-1] // 2
    return mx.partition(x, middle, axis=-1)[..., middle, None]


def sample_weights(x: mx.array, loudest: float = _LOUDEST) -> mx.array:
    """[samples, 1] factors that cap the rows of `x` at a few times the median energy.

    A few tokens, the first of a sequence among them, have activations thousands of times larger
    than the rest, and would otherwise decide everything.
    """
    energy = (x * x).sum(-1)
    cap = loudest * _median(energy)
    return mx.where((energy > cap) & (cap > 0), mx.sqrt(cap / energy), 1.0)[:, None]


class MeanSquares:
    """The mean square of each input column, for each matrix of a stack."""

    def __init__(self, width: int, matrices: int = 1) -> None:
        self.sums = mx.zeros((matrices, width))
        self.counts = mx.zeros((matrices, 1))

    def update(self, x: mx.array, matrix_of: mx.array | None = None) -> None:
        """`x` is [samples, width]. `matrix_of` routes each sample, or all matrices count."""
        squares = mx.square(x * sample_weights(x))
        if matrix_of is None:
            self.sums = self.sums + squares.sum(0)
            self.counts = self.counts + len(x)
        else:
            routed = (mx.arange(len(self.sums))[:, None] == matrix_of).astype(mx.float32)
            self.sums = self.sums + routed @ squares
            self.counts = self.counts + routed.sum(-1, keepdims=True)

    def importance(self) -> mx.array:
        """[matrices, width], all positive. An expert that saw nothing gets its layer's average."""
        average = self.sums.sum(0) / mx.maximum(self.counts.sum(), 1)
        means = (self.sums + _PRIOR_SAMPLES * average) / (self.counts + _PRIOR_SAMPLES)
        floor = mx.maximum(_FLOOR * _median(means), 1e-4 * means.mean(-1, keepdims=True))
        return mx.where(floor > 0, means + floor, 1.0)


def _plus(a: mx.array | None, b: mx.array | None) -> mx.array | None:
    return b if a is None else a if b is None else a + b


def _strip_rows(width: int) -> list[tuple[int, int]]:
    count = min(max(width // _LEAST_STRIP_ROWS, 1), _MOST_STRIPS)
    return [*pairwise(width * number // count for number in range(count + 1))]


def _diagonal(strips: Sequence[mx.array]) -> mx.array:
    return mx.concatenate([mx.diagonal(strip) for strip in strips])


def hessian_bytes(width: int) -> int:
    return sum(4 * (end - top) * (width - top) for top, end in _strip_rows(width))


class Hessian:
    """XᵀX of one matrix's inputs X, and how those inputs have drifted from the float model's.

    It is symmetric, so only `strips` of rows are summed, each from the diagonal on.
    Given the `weight`, the drift is kept as what it costs the outputs, in the `shortfall`. That is
    smaller and quicker for a matrix of few rows. The `streams` share the products.
    """

    def __init__(
        self, width: int, weight: mx.array | None = None, streams: Sequence[mx.Stream] = ()
    ) -> None:
        self._weight, self._rows, self._streams = weight, _strip_rows(width), streams
        self.strips = [mx.zeros((end - top, width - top)) for top, end in self._rows]
        self.count = 0
        self.drift: mx.array | None = None
        self.shortfall: mx.array | None = None

    def update(
        self, x: mx.array, float_x: mx.array | None = None, missing: mx.array | None = None
    ) -> None:
        """`x` is [samples, width]. `float_x` has the same samples as the float model saw them.

        `missing` [samples, outputs] is what the layer's outputs should add besides.
        """
        factors = sample_weights(x, _LOUDEST_IN_HESSIAN)
        scaled = x * factors
        # To and fro, since each strip is shorter than the one before.
        turns = cycle([*self._streams, *reversed(self._streams)] or [None])
        self.strips = [
            mx.addmm(strip, mx.contiguous(scaled[:, top:end]).T, scaled[:, top:], stream=stream)
            for strip, (top, end), stream in zip(self.strips, self._rows, turns, strict=False)
        ]
        times = partial(product, shared=self._streams)
        self.count += len(x)
        if missing is not None:
            missing = missing * sample_weights(missing, _LOUDEST_IN_HESSIAN)
        if float_x is not None and self._weight is not None:
            missing = _plus(missing, times(float_x - x, self._weight.T))
        elif float_x is not None:
            self.drift = _plus(self.drift, times(scaled.T, (float_x - x) * factors))
        if missing is not None:
            self.shortfall = _plus(self.shortfall, times(scaled.T, missing * factors))

    @property
    def arrays(self) -> list[mx.array]:
        return [x for x in (*self.strips, self.drift, self.shortfall) if x is not None]

    def add_strips(self, strips: Sequence[mx.array], count: int) -> None:
        self.strips = [own + other for own, other in zip(self.strips, strips, strict=True)]
        self.count += count

    def add(self, other: "Hessian") -> None:
        self.add_strips(other.strips, other.count)
        self.drift = _plus(self.drift, other.drift)
        self.shortfall = _plus(self.shortfall, other.shortfall)

    def _whole(self, strips: Sequence[mx.array]) -> mx.array:
        rows = []
        for number, (top, end) in enumerate(self._rows):
            above = zip(strips[:number], self._rows, strict=False)
            mirrored = [strip[:, top - left : end - left].T for strip, (left, _) in above]
            rows.append(mx.concatenate([*mirrored, strips[number]], 1))
        return mx.concatenate(rows)

    def damped(
        self, prior: "Hessian | None" = None, lookups: bool = False
    ) -> tuple[mx.array, mx.array | None, mx.array | None]:
        """A positive definite matrix whatever was seen, and `drift` and `shortfall` on its scale.

        Args:
            prior: What to expect where there are few samples: for an expert, all of them together.
            lookups: The rows are also read as they are, as those of a tied embedding.
        """
        strips, width, typical = self.strips, self.strips[0].shape[1], prior or self
        share = width / max(typical.count, 1)
        if prior:
            pairs = zip(strips, prior.strips, strict=True)
            strips = [own + _POOLED_SAMPLES_PER_COLUMN * share * other for own, other in pairs]
        diagonal = _diagonal(strips)
        added = _PRIOR_SAMPLES_PER_COLUMN * share * _diagonal(typical.strips)
        added = added + _DAMPING * (diagonal + added).mean()
        if lookups:
            added = added + _LOOKUP_DAMPING * _median(diagonal)
        added = mx.where(added > 1e-30, added, 1.0)
        unit = (diagonal + added).mean()
        drift, shortfall = (None if x is None else x / unit for x in (self.drift, self.shortfall))
        places = mx.arange(width)
        return (self._whole(strips) / unit).at[places, places].add(added / unit), drift, shortfall
