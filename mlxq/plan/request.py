"""The planner's inputs: a model's inventory, and the request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlxq.plan.rules import Rule
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme


@dataclass(frozen=True)
class Advice:
    """The scheme that the architecture prefers for a layer. No rule overrides `binding` advice.

    Advice is `costly` if it only serves quality, and applies to layers that are large.
    """

    scheme: Scheme | None
    reason: str
    binding: bool = False
    costly: bool = False


@dataclass(frozen=True)
class Inventory:
    """Everything that planning needs to know about a model, in files or in memory.

    Attributes:
        layers: The weight of each layer that can be quantized.
        ties: Maps each head whose weight the loader copies from an embedding to that embedding.
        uncast: The parameters that keep their own float type.
    """

    tensors: Mapping[str, LazyTensor]
    layers: Mapping[str, LazyTensor]
    advice: Mapping[str, Advice]
    ties: Mapping[str, str]
    uncast: Collection[str] = ()

    def without_costly_advice(self) -> "Inventory":
        return replace(self, advice={p: a for p, a in self.advice.items() if not a.costly})


@dataclass(frozen=True)
class Repacking:
    """For an already quantized source: the scheme that was requested instead of its own, if any."""

    names_a_scheme: bool = False
    bits: int | None = None
    group_size: int | None = None
    requantize: bool = False
    names_a_mode: bool = False


@dataclass(frozen=True)
class Request:
    """The requested schemes.

    `scheme` is the default (None for floats), and `presets` override it.
    """

    scheme: Scheme | None
    rules: Sequence[Rule] = ()
    dtype: mx.Dtype | None = None
    presets: Mapping[str, Advice] = field(default_factory=dict)
    repacking: Repacking | None = None
    may_be_float: bool = False
