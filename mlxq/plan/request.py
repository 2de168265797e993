"""What the planner is given: a model, and what is asked for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlxq.plan.rules import Rule
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme


@dataclass(frozen=True)
class Advice:
    """What the architecture wants for a layer. No rule overrides advice that is `binding`.

    Advice is `costly` where it is only a matter of quality, for layers that take much room.
    """

    scheme: Scheme | None
    reason: str
    binding: bool = False
    costly: bool = False


@dataclass(frozen=True)
class Inventory:
    """All that planning needs to know of a model, whether it is in files or in memory.

    Attributes:
        layers: The weight of each layer that can be quantized.
        ties: Each head that a loader gives an embedding's weight, and that embedding.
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
    """For a source with codes of its own: what was asked for in their place, if anything."""

    names_a_scheme: bool = False
    bits: int | None = None
    group_size: int | None = None
    requantize: bool = False
    names_a_mode: bool = False


@dataclass(frozen=True)
class Request:
    """What is asked. `scheme` is the default, None for floats; `presets` replace it by layer."""

    scheme: Scheme | None
    rules: Sequence[Rule] = ()
    dtype: mx.Dtype | None = None
    presets: Mapping[str, Advice] = field(default_factory=dict)
    repacking: Repacking | None = None
    may_be_float: bool = False
