"""The plan for every tensor. The dry run, the shards, the config and the report all use it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import Scheme


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[-1:]) * self.dtype.size


@dataclass(frozen=True)
class LayerPlan:
    """A layer's scheme, or None if it stays float.

    Attributes:
        reason: Why the layer does not have the default scheme.
        keeps_codes: The source's own codes are repacked, not solved again.
        scale_name: The name of the tensor that holds NVFP4's per-matrix scales, if there is one.
    """

    shape: tuple[int, ...]
    scheme: Scheme | None
    reason: str = ""
    keeps_codes: bool = False
    scale_name: str = field(default="", repr=False)

    @property
    def rows(self) -> int:
        """Every axis but the last counts as rows."""
        return math.prod(self.shape[:-1])

    def specs(self, dtype: mx.Dtype) -> dict[str, TensorSpec]:
        """Return the tensors that a checkpoint stores for this weight, in a `dtype` model."""
        if self.scheme is None:
            return {"weight": TensorSpec(self.shape, dtype)}
        *rows, width = self.shape
        weight = TensorSpec((*rows, width * self.scheme.bits // 32), mx.uint32)
        groups = (*rows, width // self.scheme.group_size)
        if not self.scheme.is_integer:
            specs = {"weight": weight, "scales": TensorSpec(groups, mx.uint8)}
            if self.scale_name:
                specs[self.scale_name] = TensorSpec(self.shape[:-2], mx.float32)
            return specs
        per_group = TensorSpec(groups, dtype)
        return {"weight": weight, "scales": per_group, "biases": per_group}

    def nbytes(self, dtype: mx.Dtype) -> int:
        return sum(spec.nbytes for spec in self.specs(dtype).values())


@dataclass(frozen=True)
class Plan:
    """What a conversion will do, worked out from shapes alone.

    Attributes:
        default: The scheme that config.json names for the whole model.
        layers: Every layer that could be quantized.
        tensors: The shape and type of every parameter before quantization.
        copies: Maps a layer to the one whose codes it must have, because a loader ties the two.
        dtype: The type that floats are cast to, if any.
        draft: The plan of the draft head for speculative decoding, which gets its own folder.
    """

    default: Scheme | None
    layers: dict[str, LayerPlan]
    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    dtype: mx.Dtype | None = field(default=None, repr=False)
    draft: "Plan | None" = field(default=None, repr=False)

    @property
    def quantized(self) -> dict[str, Scheme]:
        return {path: layer.scheme for path, layer in self.layers.items() if layer.scheme}

    @property
    def solved(self) -> dict[str, Scheme]:
        """The layers that a solver has to quantize."""
        given = self.copies.keys() | {p for p, layer in self.layers.items() if layer.keeps_codes}
        return {path: scheme for path, scheme in self.quantized.items() if path not in given}

    @property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.tensors.values())

    def only(self, paths: Iterable[str]) -> "Plan":
        layers = {path: self.layers[path] for path in paths}
        tensors = {f"{path}.weight": self.tensors[f"{path}.weight"] for path in layers}
        return replace(self, layers=layers, tensors=tensors, copies={}, draft=None)

    def renamed(self, rename: Callable[[str], str]) -> "Plan":
        layers = {rename(path): layer for path, layer in self.layers.items()}
        return replace(self, layers=layers, tensors={rename(k): x for k, x in self.tensors.items()})

    def sharing_codes(self, path: str) -> list[str]:
        return [path, *(copy for copy, original in self.copies.items() if original == path)]

    def with_commonest_default(self) -> "Plan":
        """Make the most common scheme the default, which loaders show as the model's width."""
        # mlx-lm looks for a per-matrix scale only in layers that have no config entry of their own.
        scaled = [layer.scheme for layer in self.layers.values() if layer.scale_name]
        counts = Counter(scaled or self.quantized.values())
        return replace(self, default=max(counts, key=counts.__getitem__, default=self.default))

    def dtype_of(self, path: str) -> mx.Dtype:
        return self.tensors[parameter_name(path)].dtype

    def stored_as(self, name: str) -> dict[str, TensorSpec]:
        """Return the tensors that the checkpoint has for the parameter `name`."""
        path = name.removesuffix(".weight")
        if path not in self.layers:
            return {name: self.tensors[name]}
        specs = self.layers[path].specs(self.dtype_of(path))
        return {f"{path}.{part}": spec for part, spec in specs.items()}

    def stored(self) -> dict[str, TensorSpec]:
        parts = [self.stored_as(name) for name in self.tensors]
        return {name: spec for part in parts for name, spec in part.items()}

    def config_entries(self) -> dict[str, Any]:
        """Return config.json's `quantization`.

        Each entry is complete, because older loaders need that.
        """
        if self.default is None or not self.quantized:
            return {}
        entry: dict[str, Any] = self.default.mlx_arguments()
        for path, layer in self.layers.items():
            if layer.scheme != self.default:
                entry[path] = layer.scheme.mlx_arguments() if layer.scheme else False
        return entry

    def exceptions(self) -> dict[tuple[Scheme | None, str], list[str]]:
        """Group the layers that differ from the default by scheme and reason."""
        groups: dict[tuple[Scheme | None, str], list[str]] = {}
        for path, layer in self.layers.items():
            if layer.reason:
                groups.setdefault((layer.scheme, layer.reason), []).append(path)
        return groups
