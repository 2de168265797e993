"""Joining a source's tensors to its module tree, with every tensor accounted for."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.arch.architecture import Architecture
from mlxq.arch.config import without_draft_layers
from mlxq.arch.sanitizing import sanitize_lazily
from mlxq.engine.model import LazyModel
from mlxq.nn._modules import weighted_layers
from mlxq.runtime import MlxqError, SourceError, blaming, some_of
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import natural_key

Tensors = dict[str, LazyTensor]
Shapes = dict[str, tuple[int, ...]]
# Sanitized tensors and the shapes that the tree wants -> each weight joined with its scales.
Join = Callable[[Tensors, Shapes], Tensors]

# Values that a model works out again, and the ranges of simulated activation quantization.
_BUFFER = re.compile(
    r"(inv_freq|position_ids|token_type_ids|(attn|attention)\.(masked_)?bias|causal_mask|"
    r"(cos|sin)_cached|rope\.freqs|num_batches_tracked|_extra_state|"
    r"\.(input|output|activation|prob|[qkv]|kv)_(scale|scale_ub|zero_point))$"
)
# Parts that text does not pass through.
SPARE_PART = re.compile(r"mtp|nextn|draft|vis(ion|ual)|audio|image|multi_modal|mm_proj|pooler\.")


@dataclass(frozen=True)
class Binding:
    """A model, and where its tensors come from.

    Attributes:
        dropped: The source's tensors that the architecture does not use.
        unclaimed: Those of them that `sanitize` lets through, by the names that it gives them.
        streamed: For each parameter that is only renamed or stacked, the source's tensors.
    """

    model: LazyModel
    dropped: list[str]
    unclaimed: Tensors
    streamed: dict[str, set[str]]


class MissingTensors(SourceError):
    """The source lacks tensors, and has none that could be those under other names."""


def _spellings(names: list[str]) -> Iterator[dict[str, str]]:
    """New name -> name. transformers loads a base model's tensors with or without their prefix."""
    yield {name: name for name in names}
    for prefix in ("transformer.", "model."):
        if any(name.startswith(prefix) for name in names):
            yield {name.removeprefix(prefix): name for name in names}
        else:
            yield {name if "lm_head" in name else prefix + name: name for name in names}
    # transformers 5 saves a CLIP or SigLIP tower without the module that used to wrap it.
    yield {re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", n): n for n in names}


def _check_fit(architecture: Architecture, results: Tensors, expected: Shapes) -> None:
    if missing := sorted(expected.keys() - results.keys(), key=natural_key):
        lack = f"the weights lack {some_of(missing)}, which {architecture} needs for this config"
        if unknown := sorted(results.keys() - expected.keys(), key=natural_key):
            raise SourceError(f"{lack}, and have {some_of(unknown)}, which it does not read")
        raise MissingTensors(lack)
    for name, shape in expected.items():
        if (found := results[name].shape) != shape:
            raise SourceError(f"{name} has shape {found}, and the config says {shape}")


def _stand_in(tensor: LazyTensor) -> mx.array:
    """Takes no memory even if the model's code evaluates it. Every pass runs in float32."""
    dtype = mx.float32 if is_float(tensor.dtype) else tensor.dtype
    return mx.broadcast_to(mx.array(0, dtype), tensor.shape)


def _bind(
    architecture: Architecture, tensors: Tensors, spelling: dict[str, str], join: Join | None
) -> Binding:
    module, model_type = architecture.build(), architecture.config.get("model_type")
    with blaming(SourceError, f"{architecture.library} cannot read these {model_type} weights"):
        sanitized = sanitize_lazily(
            partial(architecture.sanitize, module),
            lambda weights: architecture.sanitize(architecture.build(), weights),
            {new: tensors[name] for new, name in spelling.items()},
        )
    expected = {name: array.shape for name, array in tree_flatten(module.parameters())}
    results = join(sanitized.tensors, expected) if join else sanitized.tensors
    _check_fit(architecture, results, expected)
    parts = {name: [name] for name in expected}
    for joined in sanitized.tensors.keys() - results.keys():
        parts.get(f"{joined.rpartition('.')[0]}.weight", []).append(joined)
    origins = {
        name: {spelling[source] for part in own for source in sanitized.origins[part]}
        for name, own in parts.items()
    }
    ordered = {name: results[name] for name in sorted(expected, key=natural_key)}
    module.load_weights([(name, _stand_in(tensor)) for name, tensor in ordered.items()])
    model = LazyModel(module, ordered, weighted_layers(module)).with_ties(sanitized.tensors)
    return Binding(
        model,
        sorted(tensors.keys() - set().union(*origins.values()), key=natural_key),
        {name: tensor for name, tensor in results.items() if name not in expected},
        {k: origins[k] for k, own in parts.items() if sanitized.streamed.issuperset(own)},
    )


def bind(architecture: Architecture, tensors: Tensors, join: Join | None = None) -> Binding:
    """`join` is for MLX's own quantized tensors, which stock loaders sanitize while packed."""
    failures: list[MlxqError] = []
    for spelling in _spellings(list(tensors)):
        try:
            return _bind(architecture, tensors, spelling, join)
        except SourceError as error:
            failures.append(error)
    raise failures[0]


def _is_inside(name: str, paths: set[str]) -> bool:
    """Whether it belongs to a layer of the model, or lies within one of its numbered blocks."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return name.rpartition(".")[0] in paths or bool(block and block[0] in paths)


def check_unused(architecture: Architecture, binding: Binding) -> list[str]:
    """Refuse to drop what the output depends on, and return the tensors that only may matter."""
    module, config = binding.model.module, architecture.config
    layers = {name.rpartition(".")[0] for name in binding.model.tensors} - {""}
    paths = layers | {path for path, _ in module.named_modules() if path[-1:].isdigit()}
    unclaimed = [name for name in binding.unclaimed if not _BUFFER.search(name)]
    inside = [name for name in unclaimed if _is_inside(name, paths)]
    # Some quantizers give every layer a bias, of zeros where the model has none.
    biases = {name: binding.unclaimed[name] for name in inside if name.endswith(".bias")}
    if needed := [name for name in inside if name not in biases or mx.any(biases[name].read())]:
        raise SourceError(
            f"{architecture} has no place for {some_of(needed)} under this config, and would "
            "compute something else without that"
        )
    doubtful = [name for name in unclaimed if name not in inside and not SPARE_PART.search(name)]
    if without_draft_layers(config) != config:  # They may be stored as further blocks.
        doubtful = [name for name in doubtful if not re.search(r"layers\.\d", name)]
    return doubtful
