"""Intercepting the calls to a model's layers, without knowing its architecture."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlxq.nn.module_tree import CONVOLUTIONS, clone, overrides_call
from mlxq.runtime.cpu.experts import run_by_expert
from mlxq.runtime.streams import on_cpu


class Lane(NamedTuple):
    """One batch of a lockstep run.

    Attributes:
        role: The caller's name for the group of batches that it belongs to.
        batch: Its index within that group.
    """

    role: Hashable = None
    batch: int = 0


@dataclass(eq=False)
class LayerCall:
    """One call to a layer, or to its `as_linear`.

    Attributes:
        layer: A copy of the layer without the hook.
        lane: The lane that made the call, in a lockstep run.
        result: The output, once it has been computed.
        residual: The residual stream that the output is added to, if the caller has found one.
        special: [samples, 1]: the special tokens, if this layer is to cancel their error.
    """

    path: str
    layer: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    lane: Lane = field(default_factory=Lane)
    result: Any = None
    residual: mx.array | None = None
    special: mx.array | None = None

    def _argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def x(self) -> mx.array:
        return self._argument(0, "x")

    @property
    def is_lookup(self) -> bool:
        is_table = self.method == "__call__" and hasattr(self.layer, "as_linear")
        return is_table and not overrides_call(self.layer)

    @property
    def multiplies_rows(self) -> bool:
        """Whether the input is multiplied along the weight's last (grouped) axis."""
        return (
            not self.is_lookup
            and not overrides_call(self.layer)
            and self._argument(1, "transpose") is not False
            and isinstance(self.x, mx.array)
            and self.x.shape[-1:] == self.layer["weight"].shape[-1:]
        )

    @property
    def is_plain(self) -> bool:
        """Whether the output is x @ weightᵀ, perhaps with a bias."""
        return getattr(type(self.layer), self.method) in (
            nn.Linear.__call__,
            nn.Embedding.as_linear,
        )

    @property
    def is_divisible(self) -> bool:
        """Whether the outputs of separate runs of weight rows can simply be joined."""
        return self.multiplies_rows and (self.is_plain or self.is_stack)

    @property
    def is_stack(self) -> bool:
        return self.layer["weight"].ndim == 3 and not isinstance(self.layer, CONVOLUTIONS)

    @property
    def is_routed(self) -> bool:
        return self.is_stack and isinstance(self._argument(1, "indices"), mx.array)

    def samples(self) -> tuple[mx.array, mx.array | None]:
        """Return the inputs as float32 [samples, width] and, for a stack, each sample's matrix."""
        x = self.x.astype(mx.float32)
        weight = self.layer["weight"]
        matrix_of = None
        if self.is_routed:
            matrix_of = self._argument(1, "indices")
        elif self.is_stack and x.shape[-3:-2] == (len(weight),):  # One matrix for each head.
            matrix_of = mx.arange(len(weight))
        if matrix_of is not None:
            rows = mx.broadcast_shapes(x.shape[:-1], (*matrix_of.shape, 1))
            x = mx.broadcast_to(x, (*rows, x.shape[-1]))
            matrix_of = mx.broadcast_to(matrix_of[..., None], rows).flatten()
        return x.reshape(-1, x.shape[-1]), matrix_of

    def run(self, x: mx.array | None = None, **arrays: mx.array) -> Any:
        """Compute the layer's output, optionally with another input or other parameters."""
        args = self.args
        kwargs = self.kwargs
        if x is not None:
            args = (x, *args[1:])
            kwargs = {k: v for k, v in kwargs.items() if k != "x"}
        layer = clone(self.layer, **arrays) if arrays else self.layer
        return getattr(layer, self.method)(*args, **kwargs)

    @property
    def is_sorted(self) -> bool:
        """Whether each input row has one expert, and the rows are sorted by expert."""
        return (
            self.is_stack
            and self.multiplies_rows
            and len(self.args) == 2
            and self.kwargs == {"sorted_indices": True}
            and self.x.shape[:-1] == (self.args[1].size, 1)
        )

    def by_expert(self, x: mx.array | None = None, **arrays: mx.array) -> Any:
        """Like `run`, but faster for a stack of experts on a CPU."""
        if not (on_cpu() and self.is_sorted and self.x.size):
            return self.run(x, **arrays)
        return run_by_expert(clone(self.layer, **arrays), self.x if x is None else x, self.args[1])


@contextmanager
def hooked(layers: dict[str, nn.Module], handler: Callable[[LayerCall], Any]) -> Iterator[set[str]]:
    """Send each call of these layers to `handler`, and return what that returns.

    Yields a set that collects the layers whose weight the model reads without calling them.
    """
    read_directly: set[str] = set()
    originals = {id(layer): (path, layer, clone(layer)) for path, layer in layers.items()}

    def hook(method: str) -> Callable[..., Any]:
        def intercept(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            path, _, original = originals[id(self)]
            return handler(LayerCall(path, original, method, args, kwargs))

        return intercept

    def watch(read: Callable[..., Any]) -> Callable[..., Any]:
        def watched(self: nn.Module, key: str) -> Any:
            if key == "weight":
                read_directly.add(originals[id(self)][0])
            return read(self, key)

        return watched

    def hooked_class(cls: type) -> type:
        members = {m: hook(m) for m in ("__call__", "as_linear") if hasattr(cls, m)}
        members |= {m: watch(getattr(cls, m)) for m in ("__getattr__", "__getitem__")}
        return type(cls.__name__, (cls,), members)

    classes = {cls: hooked_class(cls) for cls in {type(layer) for layer in layers.values()}}
    try:
        for _, layer, original in originals.values():
            object.__setattr__(layer, "__class__", classes[type(original)])
        yield read_directly
    finally:
        for _, layer, original in originals.values():
            object.__setattr__(layer, "__class__", type(original))
