"""Joining a source's tensors to its module tree, with every tensor accounted for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.arch.architecture import Architecture
from mlxq.arch.sanitizing import sanitize_lazily
from mlxq.nn._lazy_model import LazyModel
from mlxq.nn._modules import natural_key, weighted_layers
from mlxq.runtime.errors import MlxqError, SourceError
from mlxq.runtime.wording import some_of
from mlxq.tensor.lazy import LazyTensor


@dataclass(frozen=True)
class Binding:
    """`dropped` lists the source's tensors that the architecture does not use."""

    model: LazyModel
    dropped: list[str]


def _spellings(names: list[str]) -> Iterator[dict[str, str]]:
    """New name -> name. transformers loads a base model's tensors with or without their prefix."""
    yield {name: name for name in names}
    for prefix in ("transformer.", "model."):
        if any(name.startswith(prefix) for name in names):
            yield {name.removeprefix(prefix): name for name in names}
        else:
            yield {name if "lm_head" in name else prefix + name: name for name in names}


def _bind(
    architecture: Architecture, tensors: dict[str, LazyTensor], spelling: dict[str, str]
) -> Binding:
    module, model_type = architecture.build(), architecture.config.get("model_type")
    try:
        results, origins = sanitize_lazily(
            partial(architecture.sanitize, module),
            lambda weights: architecture.sanitize(architecture.build(), weights),
            {new: tensors[name] for new, name in spelling.items()},
        )
    except MlxqError:
        raise
    except (KeyError, ValueError, IndexError) as error:
        raise SourceError(
            f"the weights do not fit this {model_type} config ({type(error).__name__}: {error}); "
            "is a shard missing?"
        ) from error
    expected = {name: array.shape for name, array in tree_flatten(module.parameters())}
    if missing := sorted(expected.keys() - results.keys(), key=natural_key):
        raise SourceError(
            f"the weights lack {some_of(missing)}, which this {model_type} config needs; "
            "is a shard missing?"
        )
    for name, shape in expected.items():
        if results[name].shape != shape:
            raise SourceError(
                f"{name} has shape {results[name].shape}, and the config says {shape}"
            )
    used = {spelling[source] for name in expected for source in origins[name]}
    ordered = {name: results[name] for name in sorted(expected, key=natural_key)}
    # Should the model's code evaluate an unloaded weight, this costs less than a random one.
    module.load_weights([(k, mx.zeros(t.shape, t.dtype)) for k, t in ordered.items()])
    model = LazyModel(module, ordered, weighted_layers(module), architecture.forward)
    return Binding(model, sorted(tensors.keys() - used, key=natural_key))


def bind(architecture: Architecture, tensors: dict[str, LazyTensor]) -> Binding:
    architecture.infer_tie(tensors)
    failures = []
    for spelling in _spellings(list(tensors)):
        try:
            return _bind(architecture, tensors, spelling)
        except SourceError as error:
            failures.append(error)
    raise failures[0]
