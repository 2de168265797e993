"""The mean squares of a layer's inputs, which give the cost of an error in each column."""

import mlx.core as mx

# A sample's energy is capped at this many times the typical sample's.
_LOUDEST = 4.0
# An expert's own samples are pooled with this many average ones.
_PRIOR_SAMPLES = 8.0
# A column that is inactive on the calibration text may be active on other text. So every column
# gets at least this share of the median column's importance.
_FLOOR = 0.1


def median(x: mx.array) -> mx.array:
    """Return the upper median along the last axis, keeping that axis."""
    middle = x.shape[-1] // 2
    return mx.partition(x, middle, axis=-1)[..., middle, None]


def capping(energy: mx.array, cap: mx.array) -> mx.array:
    """Return [samples, 1] factors that limit the energy of each sample. A cap of 0 is none."""
    return mx.where((energy > cap) & (cap > 0), mx.sqrt(cap / energy), 1.0)[:, None]


def sample_weights(x: mx.array, loudest: float = _LOUDEST) -> mx.array:
    """Return [samples, 1] factors that cap the rows of `x` at `loudest` times the median energy.

    A few tokens, such as the first of a sequence, have activations thousands of times larger than
    the rest, and would otherwise dominate the statistics.
    """
    energy = (x * x).sum(-1)
    return capping(energy, loudest * median(energy))


class MeanSquares:
    """The mean square of each input column, for each matrix of a stack of experts or heads."""

    def __init__(self, width: int, matrices: int = 1) -> None:
        self.sums = mx.zeros((matrices, width))
        self.counts = mx.zeros((matrices, 1))

    def update(self, x: mx.array, matrix_of: mx.array | None = None) -> None:
        """Add samples `x` [samples, width].

        Without `matrix_of`, each sample counts for every matrix.
        """
        squares = mx.square(x * sample_weights(x))
        if matrix_of is None:
            self.sums = self.sums + squares.sum(0)
            self.counts = self.counts + len(x)
        else:
            routed = (mx.arange(len(self.sums))[:, None] == matrix_of).astype(mx.float32)
            self.sums = self.sums + routed @ squares
            self.counts = self.counts + routed.sum(-1, keepdims=True)

    def importance(self) -> mx.array:
        """Return positive values [matrices, width]. An expert with no samples gets the average."""
        average = self.sums.sum(0) / mx.maximum(self.counts.sum(), 1)
        means = (self.sums + _PRIOR_SAMPLES * average) / (self.counts + _PRIOR_SAMPLES)
        floor = mx.maximum(_FLOOR * median(means), 1e-4 * means.mean(-1, keepdims=True))
        return mx.where(floor > 0, means + floor, 1.0)
