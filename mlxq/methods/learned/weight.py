"""A quantized weight as variables for gradient descent, with an Adam optimizer for them.

Each code is a rounded latent value. If the code's gradient were applied directly to that value, the
value would drift to the edge of its step and the code would oscillate. So the gradient is estimated
at the latent value itself, by adding the loss's curvature times the distance from the code. The
value then settles at the weight's optimum, and its code is the nearest one.

A group's grid is parametrised by its centre and its scale, which are nearly independent. The bias
and the scale are not.

Arrays are [matrices, groups, group size, rows]. That is the transpose of the weight, which matches
the layout of its gradient, and lets a group's scale broadcast along the last axis.
"""

import math

import mlx.core as mx

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.solvers.search import half_step_codes

# Adam's initial rates, in grid steps: for a code, for a grid's centre, and for its ends.
_CODE_RATE = 0.025
_CENTRE_RATE = 0.004
_END_RATE = 0.007
_MOST_RELATIVE_RATE = 0.002
# Latent values start away from the edge of their step, so that noise alone cannot flip a code.
_MOST_RESIDUAL = 0.45
_BETAS = (0.7, 0.999)


@mx.compile
def _adam(
    variable: mx.array, mean: mx.array, square: mx.array, gradient: mx.array, rate: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """Take an Adam step in one kernel. `mlx.optimizers` would pass over the weights ten times."""
    mean = _BETAS[0] * mean + (1 - _BETAS[0]) * gradient
    square = _BETAS[1] * square + (1 - _BETAS[1]) * gradient * gradient
    return variable - rate * mean * mx.rsqrt(square + 1e-30), mean, square


@mx.compile
def _values(latent: mx.array, scales: mx.array, biases: mx.array, half_top: mx.array) -> mx.array:
    return half_step_codes(0.5 * latent, half_top) * scales + biases


@mx.compile
def _times_offsets(gradient: mx.array, latent: mx.array, half_top: mx.array) -> mx.array:
    return gradient * (half_step_codes(0.5 * latent, half_top) - half_top)


@mx.compile
def _at_latent(
    gradient: mx.array,
    latent: mx.array,
    of_columns: mx.array,
    of_rows: mx.array,
    half_top: mx.array,
) -> mx.array:
    return gradient + of_columns * of_rows * (latent - half_step_codes(0.5 * latent, half_top))


class _Variable:
    """An array, and Adam's moments of its gradient."""

    def __init__(self, value: mx.array) -> None:
        self.value = value
        self.mean = mx.zeros_like(value)
        self.square = mx.zeros_like(value)

    def step(self, gradient: mx.array, rate: mx.array) -> None:
        moved = _adam(self.value, self.mean, self.square, gradient, rate)
        self.value, self.mean, self.square = moved


class LearnedWeight:
    """The variables of one layer in an affine scheme.

    Args:
        start: The layer's codes, as one matrix of all its rows.
        residuals: [rows, width]: each weight's best position, in steps from its code.
        weight: Gives the layer's shape, and the type of its scales.
    """

    def __init__(self, start: QuantizedTensor, residuals: mx.array, weight: LazyTensor) -> None:
        assert start.scales is not None and start.biases is not None
        self._scheme = start.scheme
        self._dtype = weight.dtype
        self._shape = (*weight.shape[:-2], -1, weight.width)
        self._matrices = math.prod(weight.shape[:-2])
        self._groups = start.scales.shape[-1]
        self._middle = (2**start.scheme.bits - 1) / 2
        self._half_top = mx.array(self._middle)

        residuals = mx.clip(residuals.astype(mx.float32), -_MOST_RESIDUAL, _MOST_RESIDUAL)
        scales = self._transposed(start.scales)
        self._latent = _Variable(self._transposed(start.unpack() + residuals))
        self._scales = _Variable(scales)
        self._centres = _Variable(self._transposed(start.biases) + self._middle * scales)
        self._steps = scales
        # Each weight's curvature is modelled as the product of a column factor and a row factor.
        self._of_columns = mx.zeros((*scales.shape[:2], start.scheme.group_size, 1))
        self._of_rows = mx.zeros_like(scales)

    def _transposed(self, rows: mx.array) -> mx.array:
        matrices = rows.astype(mx.float32).reshape(self._matrices, -1, rows.shape[-1])
        return mx.unflatten(mx.contiguous(matrices.swapaxes(1, 2)), 1, (self._groups, -1))

    def _as_rows(self, array: mx.array, dtype: mx.Dtype) -> mx.array:
        return mx.contiguous(array.astype(dtype).flatten(1, 2).swapaxes(1, 2)).flatten(0, 1)

    def _stored_grid(self) -> tuple[mx.array, mx.array]:
        """Return the scales and biases, rounded as they will be stored."""
        scales = rounded_to(self._scales.value, self._dtype)
        return scales, rounded_to(self._centres.value - self._middle * scales, self._dtype)

    @property
    def arrays(self) -> list[mx.array]:
        variables = (self._latent, self._scales, self._centres)
        return [array for x in variables for array in (x.value, x.mean, x.square)]

    def values(self) -> mx.array:
        """Return the dequantized weight, in the layout of the variables."""
        return _values(self._latent.value, *self._stored_grid(), self._half_top)

    def as_weight(self, values: mx.array) -> mx.array:
        """View `values` in the layer's own shape."""
        return values.flatten(1, 2).swapaxes(1, 2).reshape(self._shape)

    def set_curvature(self, curvature: mx.array) -> None:
        """Set the curvature from a noisy estimate of the second derivative for each value."""
        of_rows = curvature.mean((1, 2), keepdims=True)
        typical = mx.maximum(of_rows.mean(3, keepdims=True), 1e-30)
        self._of_columns = curvature.mean(3, keepdims=True) / typical
        self._of_rows = of_rows * self._steps
        mx.eval(self._of_columns, self._of_rows)

    def step(self, gradient: mx.array, number: int, decay: float) -> None:
        """Move the variables against the gradient of the `values`.

        Args:
            number: The number of this step, starting at 1.
            decay: The current learning rates, as a share of the initial ones.
        """
        rate = decay * math.sqrt(1 - _BETAS[1] ** number) / (1 - _BETAS[0] ** number)
        of_scales = _times_offsets(gradient, self._latent.value, self._half_top)
        step_size = mx.abs(self._steps)
        relative_rate = min(_END_RATE / self._middle, _MOST_RELATIVE_RATE)
        curvature = self._of_columns, self._of_rows
        of_latent = _at_latent(gradient, self._latent.value, *curvature, self._half_top)
        # Adam ignores the size of a gradient, so only the sign of a code's scale matters.
        self._latent.step(of_latent, rate * _CODE_RATE * mx.sign(self._steps))
        self._scales.step(of_scales.sum(2, keepdims=True), rate * relative_rate * step_size)
        self._centres.step(gradient.sum(2, keepdims=True), rate * _CENTRE_RATE * step_size)

    def quantized(self) -> QuantizedTensor:
        """Return the layer's current codes, as one matrix of all its rows."""
        codes = half_step_codes(0.5 * self._latent.value, self._half_top)
        scales, biases = (self._as_rows(x, self._dtype) for x in self._stored_grid())
        rows = self._as_rows(codes, mx.uint8)
        return QuantizedTensor.from_codes(rows, scales, biases, self._scheme)._evaluated()
