"""The layouts of AutoAWQ, GPTQ, AutoRound and compressed-tensors: scale * (code - zero)."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.runtime import SourceError
from mlxq.tensor.lazy import Encoding, LazyTensor, RowReader, widest_encoding
from mlxq.tensor.packing import unpack
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import BITS, Scheme, largest_group

AUTOROUND = "AutoRound"
Tensors = dict[str, LazyTensor]
# Which nibble of an AWQ word holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
ACTIVATION_SCALES = re.compile(r".+\.(act|gelu_impl|activation_fn)\.scales")
_AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "fc_out", "fc2", "down_proj")


@dataclass(frozen=True)
class IntegerLayer:
    """Readers by output row.

    `codes` gives [rows, inputs]. `scales` and `zeros` give [rows, groups].
    """

    shape: tuple[int, int]
    dtype: mx.Dtype
    bits: int
    group_size: int
    codes: RowReader
    scales: RowReader
    zeros: RowReader
    # The group of each input, if groups are not consecutive.
    group_of: np.ndarray | None = None

    def _grid(self, start: int, stop: int, groups: np.ndarray) -> tuple[mx.array, mx.array]:
        scales = self.scales(start, stop).astype(mx.float32)
        biases = -scales * self.zeros(start, stop)
        return scales[:, mx.array(groups)], biases[:, mx.array(groups)]

    def lazy(self, name: str) -> LazyTensor:
        consecutive = np.arange(self.shape[1]) // self.group_size
        reordered = self.group_of is not None and not np.array_equal(self.group_of, consecutive)
        group = largest_group(self.shape[1], largest_group(self.group_size) or 0)
        if group and self.bits in BITS and not reordered:
            scheme = Scheme.for_mlx(self.bits, group)

            def read(start: int, stop: int) -> QuantizedTensor:
                scales, biases = self._grid(start, stop, consecutive[::group])
                return QuantizedTensor.from_codes(self.codes(start, stop), scales, biases, scheme)

            return LazyTensor.of_codes(self.shape, self.dtype, name, scheme, read)

        def values(start: int, stop: int) -> mx.array:
            groups = consecutive if self.group_of is None else self.group_of
            scales, biases = self._grid(start, stop, groups)
            return self.codes(start, stop) * scales + biases

        obstacle = "it has a g_idx that reorders its groups" if reordered else ""
        encoding = Encoding(name, self.bits, self.group_size, obstacle=obstacle)
        return LazyTensor(self.shape, self.dtype, lambda: values, encoding)


@lru_cache(maxsize=6)
def _whole(tensor: LazyTensor) -> np.ndarray:
    """Read a whole tensor. These layouts are transposed, so each run of rows needs all of it."""
    array = tensor.read()
    return np.array(array if array.dtype in (mx.int32, mx.uint32) else array.astype(mx.float32))


def _columns(tensor: LazyTensor) -> RowReader:
    return lambda start, stop: mx.array(np.ascontiguousarray(_whole(tensor)[:, start:stop].T))


def _unpacked(words: mx.array, bits: int) -> mx.array:
    if bits not in BITS:
        raise SourceError(f"mlxq cannot unpack {bits}-bit codes")
    data = mx.pad(words, [(0, 0), (0, -words.shape[1] % bits)]).view(mx.uint8)
    return unpack(data, bits, (len(data), data.shape[1] * 8 // bits))


def _group_index(index: LazyTensor | None, groups: int, width: int) -> np.ndarray | None:
    group_of = None if index is None else np.array(index.read())
    # A tensor that is not downloaded reads as zeros, and -1 means that there is no index.
    if group_of is None or group_of.max() <= 0:
        return None
    if group_of.shape != (width,) or group_of.min() < 0 or group_of.max() >= groups:
        raise ValueError("its g_idx does not fit its scales")
    return group_of


def _group_size(stated: Any, groups: int, width: int) -> int:
    """Infer a layer's group size, which may differ from the config's.

    The last group may be short.
    """
    if isinstance(stated, int) and stated > 0 and -(-width // stated) == groups:
        return stated
    if width % groups:
        raise ValueError(f"{groups} groups do not divide its {width} inputs")
    return width // groups


def _awq(part: Callable[..., Any], settings: dict[str, Any]) -> IntegerLayer:
    weight = part("qweight")
    zeros = part("qzeros")
    scales = part("scales")
    (width, words) = weight.shape
    (groups, height) = scales.shape
    if words * 8 != height or zeros.shape != (groups, words):
        raise ValueError("its shapes are not those of 4-bit GEMM")

    def nibbles(tensor: LazyTensor) -> RowReader:
        def read(start: int, stop: int) -> mx.array:
            words = _columns(tensor)(start // 8, -(-stop // 8)).view(mx.uint32)
            shifts = 4 * mx.array(_AWQ_NIBBLES, mx.uint32)[:, None]
            rows = ((words[:, None] >> shifts) & 15).astype(mx.uint8).flatten(0, 1)
            return rows[start % 8 :][: stop - start]

        return read

    size = _group_size(settings.get("group_size"), groups, width)
    readers = nibbles(weight), _columns(scales), nibbles(zeros)
    return IntegerLayer((height, width), scales.dtype, 4, size, *readers)


def _gptq(part: Callable[..., Any], settings: dict[str, Any]) -> IntegerLayer:
    weight = part("qweight")
    zeros = part("qzeros")
    scales = part("scales")
    groups, height = scales.shape
    bits = 32 * zeros.width // height
    width = weight.shape[0] * 32 // bits
    top = 2**bits - 1
    if bits not in (2, 3, 4, 8) or weight.dtype != mx.int32 or weight.width != height:
        raise ValueError("it is not 2, 3, 4 or 8 bits in 32-bit words")
    index = part("g_idx", None)
    ordered_by_input = settings.get("desc_act") and not settings.get("static_groups")
    if index is None and ordered_by_input and groups > 1:
        raise ValueError("the config has desc_act, and the layer has no g_idx")
    # The original format stores each zero point minus one. GPTQModel subtracts it from whole packed
    # words.
    less_one = settings.get("checkpoint_format", settings.get("format")) != "gptq_v2"
    borrows = less_one and bits != 3 and "gptqmodel" in str(settings.get("meta")).lower()

    def read_zeros(start: int, stop: int) -> mx.array:
        words = _whole(zeros).view(np.uint32) + np.uint32(0xFFFFFFFF // top if borrows else 0)
        fields = _unpacked(mx.array(words), bits)[:, start:stop].T
        return (fields + 1) & top if less_one and not borrows else fields

    def read_codes(start: int, stop: int) -> mx.array:
        return _unpacked(_columns(weight)(start, stop), bits)[:, :width]

    size = _group_size(settings.get("group_size"), groups, width)
    readers = read_codes, _columns(scales), read_zeros, _group_index(index, groups, width)
    return IntegerLayer((height, width), scales.dtype, bits, size, *readers)


def weight_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """List the weight settings of each layer group in a compressed-tensors config."""
    groups = settings.get("config_groups", {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _own_settings(settings: dict[str, Any], words: int, groups: int) -> dict[str, Any]:
    """Return the first weight settings that fit a layer with this many words and groups per row."""
    integers = [each for each in weight_settings(settings) if each.get("type", "int") == "int"]
    for each in integers:
        size = each.get("group_size") or -1
        is_by_channel = size < 0 and groups == 1
        if is_by_channel or 32 * words == groups * size * each.get("num_bits", 8):
            return each
    return (integers or weight_settings(settings))[0]


def _compressed(part: Callable[..., Any], settings: dict[str, Any]) -> IntegerLayer:
    packed = part("weight_packed", None)
    zeros = part("weight_zero_point", None)
    scales = part("weight_scale")
    groups = scales.width if len(scales.shape) == 2 else 1
    weight = packed or part("weight")
    stated = _own_settings(settings, weight.width if packed else weight.width // 4, groups)
    (height, width) = weight.shape
    bits = 8
    if packed:
        # A tensor that is not downloaded reads as zeros.
        width = part("weight_shape").read().tolist()[1] or 32 * packed.width // stated["num_bits"]
        options = [each["num_bits"] for each in weight_settings(settings)]
        [bits] = {n for n in options if -(-width * n // 32) == packed.width}
    if zeros is None and not any(each.get("symmetric", True) for each in weight_settings(settings)):
        raise ValueError("the config has symmetric false, and the layer has no zero points")
    if scales.size not in (1, height * groups):
        raise ValueError("its scales are not per tensor, channel or group")

    def by_row(values: mx.array, start: int, stop: int) -> mx.array:
        return mx.broadcast_to(values.reshape(-1, groups), (height, groups))[start:stop]

    def read_codes(start: int, stop: int) -> mx.array:
        rows = weight.open()(start, stop)
        return _unpacked(rows, bits)[:, :width] if packed else rows.view(mx.uint8) ^ 128

    def read_zeros(start: int, stop: int) -> mx.array:
        if zeros is not None and zeros.dtype == mx.int32:
            return _unpacked(_columns(zeros)(0, groups), bits).T[start:stop]
        signed = mx.zeros(groups) if zeros is None else mx.array(_whole(zeros))
        return by_row(signed, start, stop) + 2 ** (bits - 1)

    size = _group_size(stated.get("group_size"), groups, width)
    readers = read_codes, lambda *span: by_row(mx.array(_whole(scales)), *span), read_zeros
    index = _group_index(part("weight_g_idx", None), groups, width)
    return IntegerLayer((height, width), scales.dtype, bits, size, *readers, index)


def _autoround(part: Callable[..., Any], settings: dict[str, Any]) -> IntegerLayer:
    """Read a layer in the layout that `packing_format` names.

    Its width is inferred from its shapes.
    """
    layout = autoround_layout(settings)
    if layout == "awq":
        return _awq(part, settings)
    return _gptq(part, {"group_size": settings.get("group_size"), "checkpoint_format": layout})


def autoround_layout(settings: dict[str, Any]) -> str | None:
    """Return which of the three supported layouts AutoRound used, if any."""
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    layouts = {"": "gptq_v2", "gptqmodel": "gptq_v2", "gptq": "gptq", "awq": "awq"}
    return layouts.get(re.sub("auto_round:?|auto_", "", str(packing)))


_READERS = {"AWQ": _awq, "GPTQ": _gptq, "compressed-tensors": _compressed, AUTOROUND: _autoround}


def _holds_codes(name: str, tensors: Tensors) -> bool:
    plain = name.endswith(".weight") and tensors[name].dtype == mx.int8
    return (plain and f"{name}_scale" in tensors) or name.endswith((".qweight", ".weight_packed"))


def _fold_activation_scales(name: str, tensors: Tensors) -> None:
    """Fold AWQ's activation scales into the layer that consumes the scaled activation."""
    mlp = name.rsplit(".", 2)[0]
    divisors = tensors[name]
    following = [f"{mlp}.{layer}.weight" for layer in _AFTER_ACTIVATION]
    readers = [key for key in following if key in tensors and tensors[key].width == divisors.size]
    if len(readers) != 1:
        raise SourceError(f"cannot tell which layer takes the activation that {name} scales")
    weight = tensors[readers[0]]
    divided = weight.map(lambda rows, _: rows / divisors.read().reshape(1, -1).astype(mx.float32))
    encoding = widest_encoding([weight])
    obstacle = f"its inputs are divided by {name}"
    tensors[readers[0]] = replace(
        divided, encoding=encoding and replace(encoding, obstacle=obstacle)
    )
    del tensors[name]


def read_packed(name: str, tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """Join each layer's codes, scales and zero points into one tensor under the weight's name."""
    result = dict(tensors)
    paths = []
    if name in _READERS:
        paths = [key.rpartition(".")[0] for key in tensors if _holds_codes(key, tensors)]
    for path in paths:

        def part(key: str, *default: None, path: str = path) -> Any:
            return result.pop(f"{path}.{key}", *default)

        try:
            layer = _READERS[name](part, settings)
        except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise SourceError(f"{path} is not a valid {name} layer: {error!r}") from None
        result[f"{path}.weight"] = layer.lazy(name)
    for key in [key for key in result if ACTIVATION_SCALES.fullmatch(key)]:
        _fold_activation_scales(key, result)
    return result
