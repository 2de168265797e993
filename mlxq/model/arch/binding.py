"""Joining a source's tensors to its module tree, with every tensor accounted for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.config import sections
from mlxq.model.arch.layouts import Layout, layouts
from mlxq.model.arch.sanitizing import sanitize_lazily
from mlxq.model.engine.model import LazyModel
from mlxq.nn.module_tree import parameter_shapes, weighted_layers
from mlxq.runtime import MlxqError, SourceError, blaming, some_of
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor, widest_encoding
from mlxq.tensor.names import natural_key

Tensors = dict[str, LazyTensor]
Shapes = dict[str, tuple[int, ...]]
# Takes sanitized tensors and the expected shapes, and joins each weight with its scales.
Join = Callable[[Tensors, Shapes], Tensors]


@dataclass(frozen=True)
class Binding:
    """A model, and where its tensors come from.

    Attributes:
        dropped: The source's tensors that the architecture does not use.
        unclaimed: The dropped tensors that `sanitize` keeps, under the names that it gives them.
        origins: For each of the `unclaimed`, the source's tensors that it is made from.
        streamed: For each parameter that is read by rows, the source's tensors with those rows.
        made_from: For each parameter, all the source's tensors that go into it.
        trained: The parameters that an adapter has changed.
    """

    model: LazyModel
    dropped: list[str]
    unclaimed: Tensors
    origins: dict[str, set[str]]
    streamed: dict[str, set[str]]
    made_from: dict[str, set[str]]
    trained: frozenset[str] = frozenset()


class MissingTensors(SourceError):
    """The source lacks some tensors, and has no unknown tensors that could be them."""


def _check_fit(architecture: Architecture, results: Tensors, expected: Shapes) -> None:
    if missing := sorted(expected.keys() - results.keys(), key=natural_key):
        lack = f"the weights lack {some_of(missing)}, which {architecture} needs for this config"
        if unknown := sorted(results.keys() - expected.keys(), key=natural_key):
            raise SourceError(f"{lack}, and have {some_of(unknown)}, which it does not read")
        raise MissingTensors(lack)
    for name, shape in expected.items():
        if results[name].shape != shape:
            raise SourceError(
                f"{name} has shape {results[name].shape}, and the config says {shape}"
            )


def _stand_in(tensor: LazyTensor) -> mx.array:
    """Return float32 zeros that take no memory, even if the model's code evaluates them."""
    dtype = mx.float32 if is_float(tensor.dtype) else tensor.dtype
    return mx.broadcast_to(mx.array(0, dtype), tensor.shape)


def _with_places(architecture: Architecture, module: nn.Module, tensors: Tensors) -> Tensors:
    """Let a weight with a per-matrix scale keep its codes only if its layer supports that scale."""
    layers = dict(module.named_modules())
    placed = dict(tensors)
    for name, tensor in tensors.items():
        encoding = tensor.encoding
        if not (encoding and encoding.scaled_rows and encoding.read):
            continue
        path = name.removesuffix(".weight")
        scale_name = ""
        if path in layers and encoding.scaled_rows % tensor.shape[-2] == 0:
            scale_name = architecture.matrix_scale_name(module, path, layers[path])
        kept = replace(encoding, obstacle="", scale_name=scale_name)
        placed[name] = replace(tensor, encoding=kept if scale_name else widest_encoding([tensor]))
    return placed


def _bind(
    architecture: Architecture, module: nn.Module, layout: Layout, join: Join | None
) -> Binding:
    model_type = architecture.config.get("model_type")
    with blaming(SourceError, f"{architecture.library} cannot read these {model_type} weights"):
        sanitized = sanitize_lazily(
            partial(architecture.sanitize, module),
            lambda weights: architecture.sanitize(architecture.build(), weights),
            {name: candidate.tensor for name, candidate in layout.items()},
        )
    expected = parameter_shapes(module)
    results = join(sanitized.tensors, expected) if join else sanitized.tensors
    _check_fit(architecture, results, expected)
    parts = {name: [name] for name in expected}
    for joined in sanitized.tensors.keys() - results.keys():
        parts.get(f"{joined.rpartition('.')[0]}.weight", []).append(joined)

    def sources(names: list[str], inputs: Mapping[str, set[str]]) -> set[str]:
        return {key for name in names for given in inputs[name] for key in layout[given].origins}

    made_from = {name: sources(names, sanitized.origins) for name, names in parts.items()}
    used = set().union(*made_from.values())
    streamed = {k: names for k, names in parts.items() if sanitized.streamed.keys() >= {*names}}
    ordered = {name: results[name] for name in sorted(expected, key=natural_key)}
    ordered = _with_places(architecture, module, ordered)
    module.load_weights([(name, _stand_in(tensor)) for name, tensor in ordered.items()])
    model = LazyModel(module, ordered, weighted_layers(module)).with_ties(sanitized.tensors)
    model.attach_matrix_scales = architecture.attach_matrix_scales
    unclaimed = {name: tensor for name, tensor in results.items() if name not in expected}
    return Binding(
        model,
        sorted({key for x in layout.values() for key in x.origins} - used, key=natural_key),
        unclaimed,
        {name: sources([name], sanitized.origins) - used for name in unclaimed},
        {name: sources(names, sanitized.streamed) for name, names in streamed.items()},
        made_from,
    )


def bind(architecture: Architecture, tensors: Tensors, join: Join | None = None) -> Binding:
    """Try each layout that the tensors could have been saved in, until one fits the module tree.

    Args:
        join: For MLX's own quantized tensors, which stock loaders sanitize while packed.

    Raises:
        SourceError: No layout fits. The error is the one for the tensors as they are stored.
    """
    failures: list[MlxqError] = []
    module = architecture.build()
    model_types = [section.get("model_type", "") for section in sections(architecture.config)]
    for layout in layouts(tensors, parameter_shapes(module), model_types):
        try:
            # A failed attempt at `sanitize` may have modified its model.
            return _bind(architecture, architecture.build() if failures else module, layout, join)
        except SourceError as error:
            failures.append(error)
    raise failures[0]
