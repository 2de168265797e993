"""A config, and mlx-lm's code for it."""

import copy
import importlib.util
import sys
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.arch import config as configs
from mlxq.arch.advice import protected_layers
from mlxq.arch.library import mlx_lm
from mlxq.formats.source import Source
from mlxq.plan.planner import Advice
from mlxq.runtime.errors import OptionError, SourceError
from mlxq.tensor.scheme import Scheme


def lm_classes(config: configs.Config) -> tuple[type, type] | None:
    """mlx-lm's Model and ModelArgs, if it has them."""
    try:
        return mlx_lm().utils._get_classes(config)
    except (ValueError, AttributeError, KeyError, TypeError):
        return None


def custom_classes(source: Source) -> tuple[type, type]:
    """The classes of the repo's own `model_file`. This runs its code."""
    name = source.config["model_file"]
    if name not in source.folder.names:
        raise SourceError(f"{source.folder} lacks its model_file {name!r}")
    mlx_lm()
    spec = importlib.util.spec_from_file_location("mlxq_custom_model", source.folder.path(name))
    if spec is None or spec.loader is None:
        raise SourceError(f"the model_file {name!r} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model, module.ModelArgs


class Architecture:
    """A text generator of mlx-lm's. `task` tells the subclasses apart."""

    task = "text-generation"
    # What `forward` gives: "logits" or "embeddings".
    output = "logits"

    def __init__(self, config: configs.Config, model_class: type, arguments: type) -> None:
        self.config = mlx_lm().utils._decode_tagged_floats(copy.deepcopy(config))
        self._model_class, self._arguments = model_class, arguments
        for section in configs.sections(self.config):
            own = (model_class, arguments) if section is self.config else lm_classes(section)
            if "rope_parameters" not in configs.field_names(own and own[1]):
                configs.add_rope_settings(section)
            configs.add_window_pattern(section, own and own[1])

    @property
    def context_length(self) -> int:
        keys = ("max_position_embeddings", "n_positions")
        return int(configs.setting(self.config, *keys) or 1 << 30)

    @property
    def writes_text(self) -> bool:
        return self.output == "logits"

    @property
    def language_sections(self) -> list[configs.Config]:
        return configs.sections(self.config)

    def infer_tie(self, tensor_names: Iterable[str]) -> None:
        """With no tie flag the libraries' defaults differ, so let the tensors decide."""
        key = "tie_word_embeddings"
        if key in configs.field_names(self._arguments) and self.config.get(key) is None:
            heads = ("lm_head.weight", "output.weight", "embed_out.weight")
            self.config[key] = not any(name.endswith(heads) for name in tensor_names)

    def build(self) -> nn.Module:
        """The module tree. Its parameters are lazy, so it takes no memory."""
        try:
            return self._build().eval()
        except Exception as error:  # Each architecture objects to a config in its own way.
            raise SourceError(
                f"config.json does not describe a valid {self.config.get('model_type')} model: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _build(self) -> nn.Module:
        configs.add_required(self.config, self._arguments)
        return self._model_class(self._arguments.from_dict(copy.deepcopy(self.config)))  # type: ignore[attr-defined]

    def sanitize(self, module: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return module.sanitize(weights) if hasattr(module, "sanitize") else weights

    def forward(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        return module(tokens) if cache is None else module(tokens, cache=cache)

    def make_cache(self, module: nn.Module) -> Any:
        return mlx_lm().models.cache.make_prompt_cache(module)

    def may_cast(self, module: nn.Module, name: str) -> bool:
        predicate = getattr(module, "cast_predicate", None)
        return predicate is None or bool(predicate(name))

    def advice(self, module: nn.Module, layers: dict[str, nn.Module]) -> dict[str, Advice]:
        return protected_layers(module, layers)

    def output_config(self, dtype: mx.Dtype) -> configs.Config:
        config = configs.for_output(self.config, dtype)
        if "vision_tower" not in getattr(self.build(), "model", {}):
            config.pop("vision_config", None)
        return mlx_lm().utils._encode_tagged_floats(config)


def mixed_schemes(
    recipe: str, module: nn.Module, layers: dict[str, nn.Module], group_size: int
) -> dict[str, Scheme]:
    """What one of mlx_lm.convert's `--quant-predicate` recipes gives each layer."""
    mlx_lm()
    from mlx_lm.convert import mixed_quant_predicate_builder

    try:
        predicate = mixed_quant_predicate_builder(recipe, module, group_size)
        return {path: Scheme.for_mlx(**predicate(path, layer)) for path, layer in layers.items()}
    except ValueError as error:
        raise OptionError(f"{recipe} does not suit this model ({error}); use --layer") from None
