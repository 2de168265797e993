"""MLX's own quantized checkpoints as lazy tensors."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import mlx.core as mx

from mlxq.runtime import OptionError, SourceError
from mlxq.tensor import matrix_scales
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import DEFAULT_GROUP_SIZE, Scheme, microscaled_mode

MLX = "MLX"


def _scheme(
    path: str, settings: dict[str, Any], width: int, weight: LazyTensor, scales: LazyTensor
) -> Scheme:
    entry = settings.get(path)
    stated = {"mode": "affine", **entry} if isinstance(entry, dict) else settings
    bits_per_group = 32 * weight.width // scales.width
    if not is_float(scales.dtype) and (mode := microscaled_mode(bits_per_group)):
        return Scheme(mode)
    # Without the layer's width, the shapes give only the product of bits and group size. Older
    # configs omit layers that have different bits.
    group_size = width // scales.width or stated.get("group_size") or DEFAULT_GROUP_SIZE
    try:
        return Scheme.for_mlx(bits_per_group // group_size, group_size)
    except (OptionError, TypeError, ZeroDivisionError) as error:
        raise SourceError(f"{path} does not fit the quantization in config.json: {error}") from None


def read_mlx(
    tensors: dict[str, LazyTensor],
    settings: dict[str, Any],
    shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> dict[str, LazyTensor]:
    """Join each `weight`, `scales` and `biases` into one tensor under the weight's name.

    `shapes` has the shapes of the float model's parameters, if they are known.
    """
    shapes = shapes or {}
    tensors = dict(tensors)
    for path in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        weight = tensors.get(f"{path}.weight")
        if weight is None or weight.dtype != mx.uint32 or f"{path}.scales" in shapes:
            continue

        names = [f"{path}.{part}" for part in ("scales", "biases")]
        parts = [weight, *(tensors.pop(name) for name in names if name in tensors)]
        width = shapes.get(f"{path}.weight", (0,))[-1]
        joined = _joined(_scheme(path, settings, width, *parts[:2]), parts)
        for key in matrix_scales.NAMES:
            if f"{path}.{key}" in tensors and f"{path}.{key}" not in shapes:
                overall = tensors.pop(f"{path}.{key}")
                factors = partial(_factors, key, overall)
                joined = matrix_scales.with_matrix_scales(joined, overall.size, factors)
        tensors[f"{path}.weight"] = joined
    return tensors


def _factors(key: str, overall: LazyTensor) -> mx.array:
    return matrix_scales.as_factors(key, overall.read())


def _joined(scheme: Scheme, parts: list[LazyTensor]) -> LazyTensor:
    def read(start: int, stop: int) -> QuantizedTensor:
        return QuantizedTensor.from_mlx(scheme, *(part.open()(start, stop) for part in parts))

    weight, scales = parts[:2]
    shape = (*weight.shape[:-1], scales.width * scheme.group_size)
    # Microscaled layers have no float type of their own, so use that of the other tensors.
    dtype = scales.dtype if is_float(scales.dtype) else mx.float32
    return LazyTensor.of_codes(shape, dtype, MLX, scheme, read)
