"""Layers for what MLX's own cannot do: other schemes, quantized biases and inputs, and QAT."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn.maybe_quantized import bare
from mlxq.nn.module_tree import clone, float_form, is_packed, quantized_form
from mlxq.runtime import QuantizationError
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.grids import snapped
from mlxq.tensor.observers.ranges import Observer
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.ranged import quantize_tensor, rounded

INPUT_RANGE = "input_range"
_MOMENTUM = 0.9


@dataclass(frozen=True)
class LayerSchemes:
    """A layer's schemes.

    Its input range is static if it has an `input_range`, otherwise dynamic.
    """

    weight: Scheme | None = None
    bias: Scheme | None = None
    inputs: Scheme | None = None


@dataclass(frozen=True, eq=False)
class TensorRecord:
    """Information about one of a layer's quantized tensors that its arrays do not contain."""

    scheme: Scheme
    shape: tuple[int, ...]
    dtype: mx.Dtype
    minimum: mx.array | None = None
    maximum: mx.array | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # MLX's types can be neither copied nor pickled.
        return _tensor_record, (
            self.scheme,
            self.shape,
            dtype_name(self.dtype),
            self.minimum,
            self.maximum,
        )


def _tensor_record(
    scheme: Scheme, shape: tuple[int, ...], dtype: str, *extremes: mx.array | None
) -> TensorRecord:
    return TensorRecord(scheme, shape, FLOATS[dtype], *extremes)


@dataclass(frozen=True)
class Record:
    """Which parts of a layer are quantized, and how. It is stored on the layer as `_record`."""

    weight: TensorRecord | None = None
    bias: TensorRecord | None = None
    inputs: Scheme | None = None


def _straight_through(x: mx.array, value: mx.array) -> mx.array:
    """Return exactly `value`, with the gradient of `x` (Bengio et al., arXiv:1308.3432)."""
    return mx.stop_gradient(value) + (x - mx.stop_gradient(x))


class _Wrapper(nn.Module):
    """Holds a layer's arrays under their original names, and runs it on their decoded values."""

    def __init__(
        self, layer: nn.Module, inputs: Scheme | None, input_range: mx.array | None
    ) -> None:
        super().__init__()
        shell = clone(layer)
        dict.update(self, shell)
        dict.clear(shell)
        self._no_grad |= layer._no_grad
        # A child module would change the parameter paths.
        object.__setattr__(self, "_shell", shell)
        self._inputs = inputs
        if input_range is not None:
            self[INPUT_RANGE] = input_range
            self._no_grad.add(INPUT_RANGE)

    def __getattr__(self, key: str) -> Any:
        if key == "as_linear" and hasattr(self._shell, key):
            return lambda x: self._layer().as_linear(self._input(x))
        if key not in self and key not in ("bits", "group_size") and not key.startswith("_"):
            settings = vars(vars(self).get("_shell", self))
            if key in settings:
                return settings[key]
        return super().__getattr__(key)

    def _layer(self) -> nn.Module:
        raise NotImplementedError

    def _parameters(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if key != INPUT_RANGE}

    def _input(self, x: mx.array) -> mx.array:
        if self._inputs is None or not x.size or not mx.issubdtype(x.dtype, mx.floating):
            return x
        fixed = mx.stop_gradient(x).astype(mx.float32)
        if INPUT_RANGE in self:
            low, high = self[INPUT_RANGE].astype(mx.float32)
        else:
            axis = -1 if self._inputs.block == "channel" else None
            low = fixed.min(axis, keepdims=True)
            high = fixed.max(axis, keepdims=True)
        value = snapped(fixed, low, high, self._inputs).astype(x.dtype)
        return _straight_through(mx.where((fixed < low) | (fixed > high), 0, x), value)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        return self._layer()(self._input(x), *args, **kwargs)


class QuantizingLayer(_Wrapper):
    """A layer that dequantizes on each call for lack of an MLX kernel, or rounds its input."""

    _record: Record

    def _layer(self) -> nn.Module:
        arrays = self._parameters()
        for key in ("weight", "bias"):
            if f"{key}_scales" in arrays:
                arrays[key] = held_tensor(self, key).dequantize(getattr(self._record, key).dtype)
                del arrays[f"{key}_scales"]
                arrays.pop(f"{key}_biases", None)
        return clone(self._shell, **arrays)

    def to_float(self) -> nn.Module:
        layer = self._layer()
        return float_form(layer) if is_packed(layer) else layer

    def _extra_repr(self) -> str:
        record = self._record
        schemes = (*(held and held.scheme for held in (record.weight, record.bias)), record.inputs)
        return "{}, weight={}, bias={}, inputs={}".format(type(self._shell).__name__, *schemes)


class FakeQuantizedLayer(_Wrapper):
    """A layer that computes with rounded values, and keeps float parameters to train."""

    def __init__(
        self,
        layer: nn.Module,
        schemes: LayerSchemes,
        observer: Observer,
        input_range: mx.array | None,
    ) -> None:
        super().__init__(layer, schemes.inputs, input_range)
        self._schemes = schemes
        self._observer = observer

    def _layer(self) -> nn.Module:
        arrays = self._parameters()
        for key in ("weight", "bias"):
            if scheme := getattr(self._schemes, key):
                value = rounded(mx.stop_gradient(arrays[key]), scheme, self._observer)
                arrays[key] = _straight_through(arrays[key], value)
        return clone(self._shell, **arrays)

    def _input(self, x: mx.array) -> mx.array:
        if self.training and INPUT_RANGE in self and x.size and mx.issubdtype(x.dtype, mx.floating):
            seen = mx.stop_gradient(mx.stack([x.min(), x.max()]).astype(mx.float32))
            past = self[INPUT_RANGE]
            average = _MOMENTUM * past + (1 - _MOMENTUM) * seen
            self[INPUT_RANGE] = mx.where(mx.any(past != 0), average, seen)
        return super()._input(x)

    def to_float(self) -> nn.Module:
        return clone(self._shell, **self._parameters())

    def converted(self) -> nn.Module:
        input_range = self.get(INPUT_RANGE)
        layer = self.to_float()
        inputs = self._inputs
        if input_range is not None and not mx.any(input_range != 0):
            if not hasattr(layer, "as_linear"):
                raise QuantizationError("it has no input range; train first, or give calibration")
            inputs = input_range = None  # The layer is an embedding that was only looked up.
        tensors = observed_tensors(layer, self._schemes, self._observer)
        return with_tensors(layer, tensors, inputs, input_range)

    def _extra_repr(self) -> str:
        return f"{type(self._shell).__name__}, {self._schemes}"


def observed_tensors(
    layer: nn.Module, schemes: LayerSchemes, observer: Observer
) -> dict[str, QuantizedTensor]:
    tensors = {}
    for key, scheme in (("weight", schemes.weight), ("bias", schemes.bias)):
        if scheme:
            array = layer[key]
            tensors[key] = quantize_tensor(
                array, scheme, observer=observer, scale_dtype=array.dtype
            )
    return tensors


def _on_kernel(layer: nn.Module, weight: QuantizedTensor) -> nn.Module | None:
    if not hasattr(layer, "to_quantized"):
        return None
    try:
        stock = weight.as_stock()
    except QuantizationError:
        return None
    # This rounding is lazy, and its result is replaced before it is ever evaluated.
    return quantized_form(layer, **stock.scheme.mlx_arguments()).update(stock.to_mlx())


def with_tensors(
    layer: nn.Module,
    tensors: dict[str, QuantizedTensor],
    inputs: Scheme | None = None,
    input_range: mx.array | None = None,
) -> nn.Module:
    """Return the quantized form of a float layer. Use one of MLX's own layers if possible."""
    held = {
        k: TensorRecord(t.scheme, t.shape, layer[k].dtype, t.minimum, t.maximum)
        for k, t in tensors.items()
    }
    casts = {key: tensor.codes for key, tensor in tensors.items() if tensor.scheme.is_cast}
    packed = {key: tensor for key, tensor in tensors.items() if key not in casts}
    form = _on_kernel(layer, packed["weight"]) if "weight" in packed else None
    if form is not None:
        del packed["weight"]
    form = clone(layer if form is None else form, **casts)
    if packed or inputs:
        form = QuantizingLayer(form, inputs, input_range)
    for key, tensor in packed.items():
        parts = {key: tensor.codes, f"{key}_scales": tensor.scales, f"{key}_biases": tensor.biases}
        dict.update(form, {name: array for name, array in parts.items() if array is not None})
        form._no_grad |= parts.keys() & form.keys()
    form._reshaped = getattr(layer, "_reshaped", False)
    form._record = Record(held.get("weight"), held.get("bias"), inputs)
    return form


def record_of(layer: nn.Module) -> Record | None:
    """Return which parts of a layer are quantized, even if MLX or a loader quantized them."""
    record = vars(layer).get("_record")
    if record or not is_packed(layer):
        return record
    shape = (*layer["scales"].shape[:-1], layer["scales"].shape[-1] * layer.group_size)
    dtype = layer["scales"].dtype if "biases" in layer else mx.float32
    return Record(
        TensorRecord(Scheme.for_mlx(layer.bits, layer.group_size, layer.mode), shape, dtype)
    )


def dense_form(layer: nn.Module) -> nn.Module:
    """Return a quantized layer with its weights as floats. Any input quantization is kept."""
    if not isinstance(layer, QuantizingLayer):
        return float_form(bare(layer)) if is_packed(layer) else clone(bare(layer))
    return with_tensors(layer.to_float(), {}, layer._inputs, layer.get(INPUT_RANGE))


def held_tensor(layer: nn.Module, key: str) -> QuantizedTensor:
    """Return the layer's weight or bias in the scheme that was originally requested."""
    held: TensorRecord = getattr(record_of(layer), key)
    arrays = layer[key], layer.get(f"{key}_scales"), layer.get(f"{key}_biases")
    tensor = QuantizedTensor(*arrays, held.scheme, held.shape, held.minimum, held.maximum)
    if key != "weight" or "scales" not in layer:
        return tensor
    # For the kernel, the scale of a larger block is repeated for each group.
    *outer, inner = held.scheme.block_shape(held.shape)
    repeats = inner * layer["scales"].shape[-1] // held.shape[-1]
    firsts = tuple(slice(None, None, step) for step in (*outer, repeats))
    grid = {part: layer[part][firsts] for part in ("scales", "biases") if part in layer}
    return replace(tensor, codes=layer[key].view(mx.uint8), **grid)
