"""Converting a model's state to arrays and JSON, and restoring it into a newly built model."""

from dataclasses import asdict, dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.nn.maybe_quantized import bare, replace_in_place
from mlxq.nn.module_tree import clone, leaves
from mlxq.nn.quantize_layers import undone_on_failure
from mlxq.nn.quantized_forms import (
    INPUT_RANGE,
    FakeQuantizedLayer,
    QuantizingLayer,
    Record,
    record_of,
    with_tensors,
)
from mlxq.runtime import OptionError
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.ranged import stand_in

_ENDS = ("minimum", "maximum")


@dataclass(frozen=True)
class State:
    """Everything that is saved for a model.

    Attributes:
        layers: Descriptions of the layers that differ from those that the model's code builds.
        ranges: The ranges that scales were computed from. A stock loader would reject them in
            `arrays`.
    """

    arrays: dict[str, mx.array]
    layers: dict[str, dict[str, Any]]
    ranges: dict[str, mx.array]


def needs_mlxq(model: nn.Module) -> bool:
    return any(isinstance(layer, QuantizingLayer) for layer in model.modules())


def _described(record: Record) -> dict[str, Any]:
    described: dict[str, Any] = {}
    for key in ("weight", "bias"):
        if x := getattr(record, key):
            described[key] = dict(scheme=asdict(x.scheme), shape=x.shape, dtype=dtype_name(x.dtype))
    return described | {"inputs": record.inputs and asdict(record.inputs)}


def state_of(model: nn.Module) -> State:
    state = State(dict(tree_flatten(model.parameters())), {}, {})
    for path, layer in leaves(model).items():
        if isinstance(layer, FakeQuantizedLayer):
            raise OptionError(f"{path} is prepared for training; call convert_qat before saving")
        record = record_of(layer)
        described = _described(record) if record else {}
        if getattr(layer, "_reshaped", False):
            described["reshaped"] = True
        if isinstance(layer, nn.Identity):
            described["removed"] = True
        if described:
            state.layers[path] = described
        for key in ("weight", "bias"):
            for end in _ENDS:
                array = getattr(getattr(record, key, None), end, None)
                if array is not None:
                    state.ranges[parameter_name(path, f"{key}.{end}")] = array
    return state


def _form(layer: nn.Module, path: str, described: dict[str, Any], state: State) -> nn.Module:
    """Build a layer's saved form, with placeholder arrays that are never evaluated."""
    if described.get("removed"):
        return nn.Identity()
    layer = clone(layer)
    tensors = {}
    for key in ("weight", "bias"):
        name = parameter_name(path, key)
        held = described.get(key)
        array = mx.zeros(held["shape"], FLOATS[held["dtype"]]) if held else state.arrays.get(name)
        if array is None:
            continue
        if not described.get("reshaped") and array.shape != layer[key].shape:
            raise ValueError(f"{name} was saved as {array.shape}, and is {layer[key].shape} here")
        layer[key] = array
        if held:
            ends = [state.ranges.get(f"{name}.{end}") for end in _ENDS]
            tensors[key] = stand_in(array, Scheme(**held["scheme"]), *ends)
    inputs = described.get("inputs") and Scheme(**described["inputs"])
    if tensors or inputs:
        seen = state.arrays.get(parameter_name(path, INPUT_RANGE))
        layer = with_tensors(layer, tensors, inputs, seen)
    layer._reshaped = bool(described.get("reshaped"))
    return layer


def restore(model: nn.Module, state: State) -> nn.Module:
    """Restore the saved layers into a float model. If they do not fit, the model is unchanged."""
    layers = leaves(model)
    if absent := [path for path in state.layers if path not in layers]:
        raise ValueError(f"the model has no layer {absent[0]}")
    with undone_on_failure(layers.values()):
        for path, described in state.layers.items():
            form = _form(bare(layers[path]), path, described, state)
            replace_in_place(layers[path], form, quantized=record_of(form) is not None)
        return model.load_weights(list(state.arrays.items()))
