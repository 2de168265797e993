"""The quantization advice that an mlx-lm or mlx-vlm model gives about its own layers."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import mlx.nn as nn

from mlxq.model.arch.library import mlx_lm, mlx_vlm
from mlxq.model.engine.model import LazyModel
from mlxq.nn.module_tree import OVERRIDES_CALL, is_hidden, leaves, overrides_call
from mlxq.plan.request import Advice, Inventory
from mlxq.runtime import OptionError
from mlxq.tensor.names import natural_key
from mlxq.tensor.scheme import Scheme

READ_DIRECTLY = Advice(None, "the model reads its weight directly", binding=True)
_SMALL_SHARE = 0.01


def model_predicates(module: nn.Module, name: str) -> list[Callable[..., Any]]:
    """List the predicates of this name: the model's own, and then its language model's."""
    predicates = []
    for part in (module, module.get("language_model")):
        with suppress(TypeError):  # Some mlx-vlm models call a property of another class.
            predicates.append(getattr(part, name, None))
    # Some models define a method that returns the predicate, instead of a property.
    return [p if inspect.signature(p).parameters else p() for p in predicates if p]


def tower_layers(module: nn.Module, paths: Iterable[str]) -> list[str]:
    """List the layers of an mlx-vlm generator that only images or audio reach."""
    from_mlx_vlm = any(cls.__module__.startswith("mlx_vlm.") for cls in type(module).__mro__)
    if not (from_mlx_vlm and hasattr(module, "language_model")):
        return []
    language_layers = "language_model" in module and set(map(id, module.language_model.modules()))
    layers = dict(module.named_modules())

    def in_tower(path: str) -> bool:
        outside = (
            language_layers
            and id(layers[path]) not in language_layers
            and not path.startswith("lm_head")
        )
        return bool(outside or mlx_vlm().utils.skip_multimodal_module(path))

    return list(filter(in_tower, paths))


def _large_layers(model: LazyModel) -> set[str]:
    """Find the kinds of layer that are large enough to affect the size. Routers never are."""
    kinds = {path: re.sub(r"\d+", "*", path) for path in model.layers}
    shapes = {path: model.weight(path).shape for path in model.layers}
    experts = {shape[:1] for shape in shapes.values() if len(shape) == 3}
    sizes = Counter[str]()
    for path, kind in kinds.items():
        sizes[kind] += math.prod(shapes[path])
    large = (path for path, kind in kinds.items() if sizes[kind] > _SMALL_SHARE * sizes.total())
    return {path for path in large if shapes[path][:-1] not in experts}


def _protected(model: LazyModel) -> dict[str, Advice]:
    """Protect the towers, and the layers that `quant_predicate` selects, such as routers."""
    module = model.module
    layers = model.layers
    large = _large_layers(model)
    tower = Advice(None, "a tower stays float unless --layer names it")
    advice = dict.fromkeys(tower_layers(module, layers), tower)
    hidden = {id(layer) for path, layer in leaves(module).items() if is_hidden(path)}
    alias = Advice(None, "the loader would not load it under its second name", binding=True)
    advice |= {path: alias for path, layer in layers.items() if id(layer) in hidden}
    for predicate in model_predicates(module, "quant_predicate")[:1]:
        for path in [path for path in layers if path not in advice]:
            verdict = predicate(path, layers[path])
            if isinstance(verdict, dict) or not verdict:
                scheme = Scheme.for_mlx(**verdict) if verdict else None
                advice[path] = Advice(scheme, "the architecture protects it", costly=path in large)
    return advice


def take_inventory(model: LazyModel, batches: Sequence[Any]) -> Inventory:
    """Gather what the planner needs. The batches show which weights are read directly."""
    # Code that multiplies by `layer.weight` itself would get packed integers instead.
    read_directly = model.schedule(batches).read_directly
    advice = _protected(model) | dict.fromkeys(read_directly, READ_DIRECTLY)
    overriding = Advice(None, OVERRIDES_CALL, binding=True)
    advice |= {path: overriding for path, layer in model.layers.items() if overrides_call(layer)}
    layers = {path: model.weight(path) for path in sorted(model.layers, key=natural_key)}
    return Inventory(model.tensors, layers, advice, model.ties)


def mixed_schemes(
    recipe: str, module: nn.Module, layers: dict[str, nn.Module], group_size: int
) -> dict[str, Scheme]:
    """Return what one of mlx_lm.convert's `--quant-predicate` recipes gives each layer."""
    mlx_lm()
    from mlx_lm.convert import mixed_quant_predicate_builder

    try:
        predicate = mixed_quant_predicate_builder(recipe, module, group_size)
        return {path: Scheme.for_mlx(**predicate(path, layer)) for path, layer in layers.items()}
    except ValueError as error:
        raise OptionError(f"{recipe} does not suit this model ({error}); use --layer") from None
