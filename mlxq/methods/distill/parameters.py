"""The parameters that distillation tunes, as functions of the optimizer's variables.

In a quantized model the codes are fixed, and the scales, biases and norms are tuned. Each variable
starts at zero and is relative to its parameter's size, so one learning rate works for all of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn.module_tree import is_norm
from mlxq.tensor.dtypes import is_float, rounded_to
from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import Scheme

Arrays = dict[str, mx.array]

# The middle code at 4 bits. Variables are scaled relative to it, so that a grid's ends move by the
# same fraction of a step at any width.
_MIDDLE_AT_4_BITS = 7.5
# A bias variable of 1 shifts the grid by this many steps.
_STEPS_OF_A_SHIFT = 4


@dataclass(frozen=True)
class Grid:
    """The names of the parameters that hold a layer's scales and biases, and its scheme."""

    scales: str
    biases: str
    scheme: Scheme

    def tuned(self, original: Arrays, variables: Arrays, rounded: bool) -> Arrays:
        """Stretch each group's grid about its middle, and shift it."""
        scales = original[self.scales].astype(mx.float32)
        biases = original[self.biases].astype(mx.float32)
        middle = (2**self.scheme.bits - 1) / 2
        stretch = 1 + variables[self.scales] * (_MIDDLE_AT_4_BITS / middle)
        new_scales = scales * stretch
        if rounded:
            new_scales = rounded_to(new_scales, original[self.scales].dtype)
        # Such a scheme guarantees a zero point, so zero must not move.
        if not self.scheme.is_stock:
            return {self.scales: new_scales, self.biases: biases * stretch}
        shift = _STEPS_OF_A_SHIFT * scales * variables[self.biases] - middle * (new_scales - scales)
        return {self.scales: new_scales, self.biases: biases + shift}


def tunable_floats(layers: Mapping[str, nn.Module], biases: bool) -> Arrays:
    """Return the parameters of the norms and, with `biases`, the other layers' own biases."""
    arrays = {}
    for path, layer in layers.items():
        keys = ["bias"] if biases else []
        if is_norm(layer):
            keys = ["weight", "bias"]
        for key, array in layer.items():
            if key in keys and isinstance(array, mx.array) and is_float(array.dtype):
                arrays[parameter_name(path, key)] = array
    return arrays


class TrainableParams:
    """A model's tuned parameters.

    Attributes:
        original: The arrays of the `grids`, and any other floats to tune.
        grids: The grid of each layer, by path.
        floats: The names of those other floats.
        relative: If False, the floats are their own variables, as in ordinary training.
        start: The values of the variables that give the original parameters.
    """

    def __init__(self, original: Arrays, grids: Mapping[str, Grid], relative: bool = True) -> None:
        self.original = original
        self.grids = grids
        self.relative = relative
        on_grids = {name for grid in grids.values() for name in (grid.scales, grid.biases)}
        self.floats = [name for name in original if name not in on_grids]
        self.start = {
            name: mx.zeros(array.shape) if relative else array.astype(mx.float32)
            for name, array in original.items()
        }

    def _tuned_float(self, name: str, variable: mx.array) -> mx.array:
        if not self.relative:
            return variable
        original = self.original[name].astype(mx.float32)
        return original + variable * mx.abs(original).mean()

    def tuned(self, variables: Arrays, rounded: bool = False) -> Arrays:
        """Return the parameters in float32, or `rounded` to their stored types."""
        arrays = {name: self._tuned_float(name, variables[name]) for name in self.floats}
        for grid in self.grids.values():
            arrays |= grid.tuned(self.original, variables, rounded)
        if not rounded:
            return arrays
        return {name: array.astype(self.original[name].dtype) for name, array in arrays.items()}
