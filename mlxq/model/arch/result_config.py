"""A result's config.json: the source's config, minus dropped parts, plus the quantization."""

import copy
from collections.abc import Callable, Mapping
from functools import partial

import mlx.nn as nn

from mlxq.model.arch import config as configs
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.config import Config
from mlxq.model.arch.private import encode_floats
from mlxq.nn.module_tree import parameter_shapes, takes_mode
from mlxq.plan.plan import Plan
from mlxq.runtime import SourceError

# mlx-swift-lm's text models of these families look layers up without `language_model.`.
_UNPREFIXED_IN_SWIFT = ("gemma", "mistral", "ministral")


def _shapes(architecture: Architecture, config: Config) -> object:
    try:
        return parameter_shapes(architecture.with_config(config).build())
    except SourceError:
        return None


def float_config(architecture: Architecture, module: nn.Module) -> Config:
    """Return the source's config, without the parts that `module` lacks."""
    config = copy.deepcopy(architecture.config)
    if config.get("eos_token_id") is None:  # mlx-lm does not look for it in text_config.
        stops = architecture.stop_tokens()
        if stops is not None:
            config["eos_token_id"] = stops
    changes: list[Callable[[Config], Config]] = [configs.without_draft_layers]
    changes += [partial(configs.without, key) for key in architecture.lost_towers(module)]
    for change in changes:
        bare = change(config)
        if bare != config and _shapes(architecture, bare) == _shapes(architecture, config):
            config = bare
    return encode_floats(config)


def result_config(config: Config, layers: Mapping[str, nn.Module], plan: Plan) -> Config:
    """Add the plan's entries to a `float_config`, in a form that every stock loader can use."""
    config = configs.for_output(config, plan.dtype)
    entries = plan.config_entries()
    if not entries:
        return config
    for path, scheme in plan.quantized.items():
        # Loaders pass a layer's entry on unchanged, but add a mode for a layer without an entry.
        if scheme.is_integer and not takes_mode(layers[path]):
            entries[path] = {"group_size": scheme.group_size, "bits": scheme.bits}
    if str(config.get("model_type")).startswith(_UNPREFIXED_IN_SWIFT):
        for path, entry in list(entries.items()):
            entries.setdefault(path.removeprefix("language_model."), entry)
    return config | {"quantization": entries, "quantization_config": entries}
