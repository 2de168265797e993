"""Observers that choose the quantization range, for a stream of values or for each block."""

import copy
import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.runtime import OptionError, QuantizationError, choices
from mlxq.runtime.streams import evaluated
from mlxq.tensor.checks import is_finite
from mlxq.tensor.dtypes import as_array
from mlxq.tensor.observers.searches import least_divergence_ranges, least_error_ranges
from mlxq.tensor.scheme import Scheme

Ranges = tuple[mx.array, mx.array]


def _percentile(ordered: mx.array, percent: float) -> mx.array:
    place = percent / 100 * (ordered.shape[-1] - 1)
    below = math.floor(place)
    share = place % 1
    return (1 - share) * ordered[..., below] + share * ordered[..., math.ceil(place)]


class Observer:
    """The base class of the range observers. A subclass defines `block_ranges`.

    `count`, `minimum`, `maximum`, `mean` and `std` are exact over everything seen. Percentiles and
    searches use a uniform random sample of at most `max_samples` values, so memory stays constant.

    Args:
        max_samples: The size of that sample.
        seed: The random seed for that sample.

    Example:
        >>> observer = MinMaxObserver()
        >>> observer.update(mx.array([-1.0, 3.0]))
        >>> observer.range()
        (-1.0, 3.0)
    """

    def __init__(self, *, max_samples: int = 1 << 18, seed: int = 0) -> None:
        if max_samples < 1:
            raise OptionError("max_samples must be positive")
        self.max_samples = max_samples
        self._seed = seed
        self.reset()

    def reset(self) -> None:
        """Discard all the observed values."""
        self.count = 0
        self.mean = 0.0
        self._squares = 0.0
        self.minimum = math.inf
        self.maximum = -math.inf
        self.samples = mx.zeros(0)
        self._generator = np.random.default_rng(self._seed)

    def update(self, x: Any) -> None:
        """Observe more values.

        Args:
            x: An array of any shape.

        Raises:
            QuantizationError: A value is NaN or infinite.
        """
        x = mx.atleast_1d(as_array(x).astype(mx.float32))
        if x.size == 0:
            return
        if not is_finite(x):
            raise QuantizationError("cannot observe values that are NaN or infinite")
        low, high = mx.stack([x.min(), x.max()]).tolist()
        # Normalise, because the squares would overflow long before the values do.
        unit = max(-low, high) or 1.0
        mean = _mean(x / unit)
        squares = _mean(mx.square(x / unit - mean)) * x.size * unit**2
        self._sample(x)
        total = self.count + x.size
        gap = mean * unit - self.mean
        self._squares += squares + gap**2 * self.count * x.size / total
        self.mean += gap * x.size / total
        self._see_range(low, high)
        self.count = total

    def _see_range(self, low: float, high: float) -> None:
        self.minimum, self.maximum = min(self.minimum, low), max(self.maximum, high)

    def _sample(self, x: mx.array) -> None:
        """Keep a uniform sample of all the observed values, by reservoir sampling."""
        old = self.samples
        rows = x.reshape(-1, x.shape[-1])
        if self.count + x.size <= self.max_samples:
            self.samples = evaluated(mx.concatenate([old, x.flatten()]))
            return
        drawn = self._generator.binomial(self.max_samples, x.size / (self.count + x.size))
        count = min(max(drawn, self.max_samples - len(old)), x.size)
        dropped = self._generator.choice(len(old), len(old) + count - self.max_samples, False)
        kept = mx.array(np.delete(np.arange(len(old)), dropped))
        row, column = np.divmod(self._generator.choice(x.size, count, False), rows.shape[1])
        new = rows[mx.array(row), mx.array(column)]
        self.samples = evaluated(mx.concatenate([old[kept] if len(old) else old, new]))

    def _check_seen(self) -> None:
        if not self.count:
            raise QuantizationError("the observer has seen no values; call update first")

    @property
    def std(self) -> float:
        return math.sqrt(self._squares / max(self.count, 1))

    def percentile(self, percent: float) -> float:
        """Return a percentile of the observed values.

        Args:
            percent: From 0 to 100.

        Raises:
            QuantizationError: No values have been observed.
        """
        self._check_seen()
        if not 0 <= percent <= 100:
            raise OptionError(f"a percentile must be between 0 and 100, not {percent}")
        if percent in (0, 100):
            return self.maximum if percent else self.minimum
        return float(_percentile(mx.sort(self.samples), percent))

    def range(self, scheme: Scheme | None = None) -> tuple[float, float]:
        """Return the low and high ends of the range for all the observed values.

        Args:
            scheme: The scheme that a search optimises the range for. The default is asymmetric
                int8.

        Raises:
            QuantizationError: No values have been observed.
        """
        self._check_seen()
        return self._range(scheme or Scheme("int8", "tensor"))

    def _range(self, scheme: Scheme) -> tuple[float, float]:
        low, high = self.block_ranges(self.samples[None], scheme)
        return float(low), float(high)

    def block_ranges(self, blocks: mx.array, scheme: Scheme) -> Ranges:
        """Return the low and high ends of each block's range, using only that block's values.

        Args:
            blocks: float32 [blocks, values].
            scheme: The scheme that the blocks will be quantized to.
        """
        raise NotImplementedError


def _mean(x: mx.array) -> float:
    """Compute a mean from short partial sums, because a long float32 sum loses its small terms."""
    rows = mx.pad(x.flatten(), (0, -x.size % 256)).reshape(-1, 256)
    return float(np.array(rows.sum(-1)).sum(dtype=np.float64)) / x.size


class MinMaxObserver(Observer):
    """The range from the smallest value to the largest, which clips nothing."""

    def _range(self, scheme: Scheme) -> tuple[float, float]:
        return self.minimum, self.maximum

    def block_ranges(self, blocks: mx.array, scheme: Scheme) -> Ranges:
        return blocks.min(-1), blocks.max(-1)


class MovingAverageObserver(MinMaxObserver):
    """A moving average of each update's smallest and largest values.

    Args:
        momentum: The weight of the previous average in each update, from 0 to below 1.
        sampling: `max_samples` and `seed`, as for `Observer`.
    """

    def __init__(self, momentum: float = 0.9, **sampling: int) -> None:
        if not 0 <= momentum < 1:
            raise OptionError("momentum must be at least 0 and less than 1")
        self.momentum = momentum
        super().__init__(**sampling)

    def _see_range(self, low: float, high: float) -> None:
        super()._see_range(low, high)
        past_low, past_high = self._average if self.count else (low, high)
        low = self.momentum * past_low + (1 - self.momentum) * low
        high = self.momentum * past_high + (1 - self.momentum) * high
        self._average: tuple[float, float] = low, high

    def _range(self, scheme: Scheme) -> tuple[float, float]:
        return self._average


class PercentileObserver(Observer):
    """The range between two percentiles.

    Args:
        lower, upper: The percentiles, from 0 to 100.
        sampling: `max_samples` and `seed`, as for `Observer`.
    """

    def __init__(self, lower: float = 0.01, upper: float = 99.99, **sampling: int) -> None:
        if not 0 <= lower < upper <= 100:
            raise OptionError("the percentiles must satisfy 0 <= lower < upper <= 100")
        self.lower = lower
        self.upper = upper
        super().__init__(**sampling)

    def _range(self, scheme: Scheme) -> tuple[float, float]:
        return self.percentile(self.lower), self.percentile(self.upper)

    def block_ranges(self, blocks: mx.array, scheme: Scheme) -> Ranges:
        ordered = mx.sort(blocks, -1)
        return _percentile(ordered, self.lower), _percentile(ordered, self.upper)


class MSEObserver(Observer):
    """The range with the lowest squared error from clipping and rounding combined."""

    def block_ranges(self, blocks: mx.array, scheme: Scheme) -> Ranges:
        return least_error_ranges(blocks, scheme)


class EntropyObserver(Observer):
    """The range whose quantized histogram is closest, by KL divergence, to the real one."""

    def block_ranges(self, blocks: mx.array, scheme: Scheme) -> Ranges:
        return least_divergence_ranges(blocks, scheme)


_BY_NAME = {
    "minmax": MinMaxObserver,
    "percentile": PercentileObserver,
    "moving_average": MovingAverageObserver,
    "mse": MSEObserver,
    "entropy": EntropyObserver,
}


def fresh_observer(kind: str | Observer) -> Observer:
    """Create an observer by name, or copy another observer's settings without its data."""
    if isinstance(kind, Observer):
        observer = copy.copy(kind)
        observer.reset()
        return observer
    if kind not in _BY_NAME:
        raise OptionError(f"unknown observer {kind!r}; choose from {choices(_BY_NAME)}")
    return _BY_NAME[kind]()
