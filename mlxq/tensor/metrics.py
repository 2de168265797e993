"""How far an approximation is from the original."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlxq.runtime import OptionError
from mlxq.tensor.dtypes import as_array
from mlxq.tensor.quantized import QuantizedTensor


@dataclass(frozen=True)
class ErrorMetrics:
    """The errors of an approximation: `mse`, `rmse`, `max_error`, `sqnr_db` and `relative_error`.

    Its fields are sums over the compared values, so adding two gives the metrics of both parts.
    """

    count: int = 0
    squared_error: float = 0.0
    squared_signal: float = 0.0
    absolute_error: float = 0.0
    absolute_signal: float = 0.0
    max_error: float = 0.0

    def __add__(self, other: "ErrorMetrics") -> "ErrorMetrics":
        return ErrorMetrics(
            self.count + other.count,
            self.squared_error + other.squared_error,
            self.squared_signal + other.squared_signal,
            self.absolute_error + other.absolute_error,
            self.absolute_signal + other.absolute_signal,
            max(self.max_error, other.max_error),
        )

    @property
    def mse(self) -> float:
        return self.squared_error / max(self.count, 1)

    @property
    def rmse(self) -> float:
        return math.sqrt(self.mse)

    @property
    def sqnr_db(self) -> float:
        """The signal-to-noise ratio in decibels. It is infinite for an exact copy."""
        if self.squared_error == 0:
            return math.inf
        ratio = self.squared_signal / self.squared_error
        return 10 * math.log10(ratio) if ratio else -math.inf

    @property
    def relative_error(self) -> float:
        """The mean absolute error divided by the mean absolute value."""
        if self.absolute_signal == 0:
            return math.inf if self.absolute_error else 0.0
        return self.absolute_error / self.absolute_signal


def error_metrics(original: mx.array, approximation: mx.array | QuantizedTensor) -> ErrorMetrics:
    """Measure how far an approximation is from the original.

    Args:
        original: The exact values.
        approximation: An array of the same shape, or a quantized tensor.

    Returns:
        The MSE, RMSE, largest error, SQNR and relative error.

    Raises:
        OptionError: The shapes differ.
    """
    if isinstance(approximation, QuantizedTensor):
        approximation = approximation.dequantize()
    if original.shape != approximation.shape:
        raise OptionError(f"cannot compare shapes {original.shape} and {approximation.shape}")
    signal = mx.atleast_1d(as_array(original).astype(mx.float32))
    error = mx.abs(as_array(approximation).astype(mx.float32) - signal)
    # Sum each row first, because one long float32 sum loses its small terms.
    sums = [x.sum(-1).sum() for x in (error * error, signal * signal, error, mx.abs(signal))]
    return ErrorMetrics(original.size, *mx.stack([*sums, error.max()]).tolist())
