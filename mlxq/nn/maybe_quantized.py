"""A layer that is either the original or its quantized form."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.nn.module_tree import (
    OVERRIDES_CALL,
    become,
    clone,
    is_packed,
    overrides_call,
    parameter_count,
    quantized_form,
)
from mlxq.runtime import QuantizationError

Held = TypeVar("Held", bound=nn.Module)


class MaybeQuantized(nn.Module, Generic[Held]):
    """Holds `module` or its quantized form, and behaves as whichever it holds.

    It is also an instance of the held layer's class, and shares that layer's arrays. Calls,
    `as_linear`, freezing and training mode therefore work as they do for the layer, and parameter
    paths do not change.

    Args:
        module: Any layer.

    Raises:
        TypeError: `module` is not an `nn.Module`.

    Example:
        >>> layer = MaybeQuantized(nn.Linear(64, 8))
        >>> layer.quantize_with(lambda held: held.to_quantized(bits=8)).is_quantized
        True
    """

    _held_class: type
    _marked_quantized = False

    def __init__(self, module: Held) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"MaybeQuantized holds an nn.Module, not a {type(module).__name__}")
        self._hold(module)

    if TYPE_CHECKING:  # At run time this comes from the held layer's class.

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def _hold(self, module: nn.Module) -> None:
        cls: Any = type(module)
        become(self, module, cls if isinstance(module, MaybeQuantized) else _holder_class(cls))

    def unwrap(self) -> Any:
        """Return the held layer or its quantized form, which shares its arrays with this one."""
        bare = clone(self, self._held_class)
        vars(bare).pop("_marked_quantized", None)
        return bare

    @property
    def is_quantized(self) -> bool:
        holds_codes = (is_packed(layer) or hasattr(layer, "to_float") for layer in self.modules())
        return self._marked_quantized or any(holds_codes)

    def quantize_with(self, op: Callable[[Held], nn.Module]) -> Self:
        """Replace the held layer with `op(layer)`, unless it is already quantized.

        Args:
            op: Takes the held layer, and returns its quantized form or the same layer.

        Returns:
            This wrapper.

        Raises:
            TypeError: `op` returns something other than a module.
        """
        if not self.is_quantized:
            bare = self.unwrap()
            result = op(bare)
            if not isinstance(result, nn.Module):
                raise TypeError(f"op must return an nn.Module, not a {type(result).__name__}")
            self._replace(result, quantized=result is not bare)
        return self

    def _replace(self, module: nn.Module, quantized: bool) -> None:
        """Hold another form of the layer, keeping the frozen parameters and the training mode."""
        training = self.training
        frozen = self._no_grad - {"weight", "scales", "biases"}
        if quantized and self.all_frozen:
            module.freeze()
        self._hold(module)
        self._no_grad |= frozen & self.keys()
        self._marked_quantized = quantized
        self.train(training)

    @property
    def parameter_count(self) -> int:
        """The number of weights, quantized or not."""
        return parameter_count(self)

    @property
    def all_frozen(self) -> bool:
        return not tree_flatten(self.trainable_parameters())

    @property
    def any_frozen(self) -> bool:
        return len(tree_flatten(self.trainable_parameters())) < len(tree_flatten(self.parameters()))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return MaybeQuantized, (self.unwrap(),), {"_marked_quantized": self._marked_quantized}


def _to_quantized(self: MaybeQuantized, *args: Any, **kwargs: Any) -> MaybeQuantized:
    """Return another wrapper, because stock `nn.quantize` puts the result into the model."""
    if overrides_call(self):
        raise QuantizationError(f"cannot quantize {self._held_class.__name__}: {OVERRIDES_CALL}")
    kwargs |= dict(zip(("group_size", "bits", "mode", "quantize_input"), args, strict=False))
    return MaybeQuantized(self).quantize_with(lambda held: quantized_form(held, **kwargs))


@cache
def _holder_class(held: type) -> type:
    members: dict[str, Any] = {"_held_class": held, "__module__": __name__}
    if hasattr(held, "to_quantized"):
        members["to_quantized"] = _to_quantized
    bases = (MaybeQuantized,) if held is nn.Module else (MaybeQuantized, held)
    return type(f"MaybeQuantized[{held.__name__}]", bases, members)


def bare(layer: nn.Module) -> nn.Module:
    return layer.unwrap() if isinstance(layer, MaybeQuantized) else layer


def replace_in_place(layer: nn.Module, form: nn.Module, quantized: bool = True) -> None:
    """Turn `layer` into `form` in place, so that every reference to it sees the change."""
    if isinstance(layer, MaybeQuantized):
        layer._replace(form, quantized)
    else:
        training = layer.training
        become(layer, form).train(training)
