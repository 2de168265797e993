"""A config together with mlx-vlm's code for it."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch import config as configs
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.library import mlx_vlm
from mlxq.model.arch.opening import Opened, open_in_mlx_vlm
from mlxq.model.arch.private import continue_text, lm_classes, without_positions
from mlxq.model.arch.transformers_view import add_layer_types
from mlxq.nn.module_tree import parameter_shapes
from mlxq.runtime import SourceError, blaming
from mlxq.tensor import matrix_scales

_PARTS = dict(VisionModel="vision_config", LanguageModel="text_config", AudioModel="audio_config")


def _has_package(model_type: str) -> bool:
    """Check that the package exists. mlx-vlm would log an error, setting up the root logger."""
    parents = ("mlx_vlm.models", "mlx_vlm.speculative.drafters")
    return any(find_spec(f"{parent}.{model_type}") for parent in parents)


def vlm_package(config: configs.Config) -> ModuleType | None:
    """Return mlx-vlm's code for a config, if the library is installed and has any."""
    library = mlx_vlm()
    try:
        if library is None or not _has_package(library.utils.get_model_type(config)):
            return None
        package, _ = library.utils.get_model_and_args(config)
    except (ValueError, ImportError):
        return None
    return package if hasattr(package, "Model") and hasattr(package, "ModelConfig") else None


class MultimodalArchitecture(Architecture):
    library = "mlx-vlm"
    has_towers = True

    def __init__(self, config: configs.Config, package: Any, repair: bool = True) -> None:
        self._takes_mlx_lms_scales: bool | None = None
        self._package = package
        super().__init__(config, package.Model, None, repair)

    def _repair(self, section: configs.Config) -> None:
        class_name = "ModelConfig" if section is self.config else "TextConfig"
        known = configs.field_names(getattr(self._package, class_name, None))
        # Apps run the language model with mlx-lm, which may read other settings.
        in_mlx_lm = lm_classes(section)
        known_to_both = known & configs.field_names(in_mlx_lm[1]) if in_mlx_lm else known
        if not (configs.has_rope_by_layer(section) and "rope_parameters" in known_to_both):
            configs.add_rope_settings(section)
        configs.add_scaling_to_rope_parameters(section)
        configs.add_yarn_settings(section)
        add_layer_types(section, known)
        configs.add_expert_count(section, known)
        if in_mlx_lm:
            configs.add_global_heads(section, configs.field_names(in_mlx_lm[1]))
            configs.add_feed_forward_width(section, configs.field_names(in_mlx_lm[1]))

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        module = mlx_vlm().utils.load_model(folder, lazy=True, strict=strict)
        return self._without_unwanted_towers(module)

    def open_as_user(self, folder: Path, trusted: bool) -> Opened:
        return open_in_mlx_vlm(folder, trusted)

    def _settings(self) -> Any:
        config = copy.deepcopy(self.config)
        utils = mlx_vlm().utils
        config.setdefault("text_config", config.pop("llm_config", {}))
        config = {"vision_config": {}, "audio_config": {}} | config
        names = ["text", "vision", "perceiver", "projector", "audio"]
        settings = self._package.ModelConfig.from_dict(config)
        return utils.update_module_configs(settings, self._package, config, names)

    def _without_unwanted_towers(self, module: nn.Module) -> nn.Module:
        """Remove the towers, in the same way as the loader removes parts that have no tensors."""
        if self.has_towers or "language_model" not in module:
            return module
        for name, part in list(module.items()):
            is_beside = isinstance(part, nn.Module) and name not in ("language_model", "lm_head")
            if is_beside and parameter_shapes(part):
                setattr(module, name, None)
        return module

    def _build(self) -> nn.Module:
        return self._without_unwanted_towers(self._package.Model(self._settings()))

    def sanitize(self, module: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        weights = super().sanitize(module, weights)
        settings = self._settings()
        for name, section in _PARTS.items():
            if hasattr(self._package, name) and hasattr(settings, section):
                part = getattr(self._package, name)
                part_settings = getattr(settings, section)
                weights = mlx_vlm().utils.sanitize_weights(part, weights, part_settings)
        return weights

    def logits(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        """Call the language model as mlx-vlm's own generation does."""
        if cache is None:
            module = without_positions(module)
            features = vars(module.get_input_embeddings(tokens, None))
            given = {name: value for name, value in features.items() if value is not None}
            output = module.language_model(tokens, **given)
        else:
            continue_text(module.language_model, len(tokens))
            output = module.language_model(tokens, cache=cache)
        return getattr(output, "logits", output)

    def make_cache(self, module: nn.Module) -> Any:
        return mlx_vlm().models.cache.make_prompt_cache(module.language_model)

    def kept_in_own_type(self, module: nn.Module, names: Iterable[str]) -> set[str]:
        """Also keep router biases, which need more than 16 bits. Not every port declares that."""
        names = list(names)
        routing = {name for name in names if name.endswith(("correction_bias", "expert_bias"))}
        return routing | super().kept_in_own_type(module, names)

    def matrix_scale_name(self, module: nn.Module, path: str, layer: nn.Module) -> str:
        is_stack = isinstance(layer, mlx_vlm().models.switch_layers.SwitchLinear)
        if not lm_classes(self.config):
            return matrix_scales.FACTOR if is_stack or type(layer) is nn.Linear else ""
        # The result must also open in mlx-lm, so use mlx-lm's name only if `sanitize` knows it.
        if is_stack and self._takes_mlx_lms_scales is None:
            self._takes_mlx_lms_scales = False
            with suppress(SourceError), blaming(SourceError, "sanitize needs other tensors"):
                given = {f"{path}.{matrix_scales.LARGEST}": mx.ones(len(layer.weight))}
                renamed = self.sanitize(self.build(), given)
                self._takes_mlx_lms_scales = f"{path}.{matrix_scales.FACTOR}" in renamed
        return matrix_scales.LARGEST if is_stack and self._takes_mlx_lms_scales else ""

    def attach_matrix_scales(self, module: nn.Module, factors: dict[str, mx.array]) -> None:
        weights = {f"{path}.{matrix_scales.FACTOR}": factor for path, factor in factors.items()}
        mlx_vlm().utils.replace_scaled_quantized_linears(module, weights)

    def stop_tokens(self) -> Any:
        """Return mlx-vlm's own stop tokens, which any top-level ones would replace."""
        return getattr(self._settings(), "eos_token_id", None) or super().stop_tokens()

    def lost_towers(self, module: nn.Module) -> list[str]:
        return []
