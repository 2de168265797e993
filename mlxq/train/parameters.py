"""What tuning moves in a quantized model, in steps that are relative to each value's own size."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn._modules import is_norm
from mlxq.tensor.dtypes import is_float, rounded_to
from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import Scheme

Arrays = dict[str, mx.array]


@dataclass(frozen=True)
class Grid:
    """The names of the parameters that hold a layer's scales and biases."""

    scales: str
    biases: str
    scheme: Scheme

    def moved(self, original: Arrays, variables: Arrays, rounded: bool) -> Arrays:
        scales, biases = (original[name].astype(mx.float32) for name in (self.scales, self.biases))
        middle = (2**self.scheme.bits - 1) / 2
        # The grid stretches by the same share of a step at any width.
        stretch = 1 + variables[self.scales] * (7.5 / middle)
        new = scales * stretch
        new = rounded_to(new, original[self.scales].dtype) if rounded else new
        if not self.scheme.is_stock:  # About zero, since such a scheme promises a zero point.
            return {self.scales: new, self.biases: biases * stretch}
        shift = 4 * scales * variables[self.biases] - middle * (new - scales)
        return {self.scales: new, self.biases: biases + shift}


def tuned_floats(layers: Mapping[str, nn.Module], biases: bool) -> Arrays:
    """The parameters of the norms, and perhaps the other layers' own biases."""
    return {
        parameter_name(path, key): array
        for path, layer in layers.items()
        for key, array in layer.items()
        if (key == "weight" and is_norm(layer)) or (key == "bias" and (biases or is_norm(layer)))
        if isinstance(array, mx.array) and is_float(array.dtype)
    }


class TrainableParams:
    """`original` has the arrays of the `grids`, and any other floats to tune."""

    def __init__(self, original: Arrays, grids: Mapping[str, Grid]) -> None:
        self.original, self.grids = original, grids
        on_grids = {name for grid in grids.values() for name in (grid.scales, grid.biases)}
        self.floats = [name for name in original if name not in on_grids]
        self.start = {name: mx.zeros(array.shape) for name, array in original.items()}

    def tuned(self, variables: Arrays, rounded: bool = False) -> Arrays:
        """The parameters in float32, or else `rounded` to their own types."""
        floats = {name: self.original[name].astype(mx.float32) for name in self.floats}
        arrays = {k: a + variables[k] * mx.abs(a).mean() for k, a in floats.items()}
        for grid in self.grids.values():
            arrays |= grid.moved(self.original, variables, rounded)
        return {k: a.astype(self.original[k].dtype) if rounded else a for k, a in arrays.items()}
