"""mlx-vlm's architectures: models with towers, and encoders that give embeddings."""

import copy
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.arch import config as configs
from mlxq.arch.architecture import Architecture
from mlxq.arch.library import mlx_vlm
from mlxq.plan.planner import Advice

_PARTS = {
    "VisionModel": "vision_config",
    "LanguageModel": "text_config",
    "AudioModel": "audio_config",
}


def vlm_package(config: configs.Config, embedding: bool) -> ModuleType | None:
    if (library := mlx_vlm()) is None:
        return None
    if embedding:
        renamed = library.embedding_loader.EMBEDDING_MODEL_REMAPPING
        config = config | {"model_type": renamed.get(config["model_type"], config["model_type"])}
    try:
        return library.utils.get_model_and_args(config)[0]
    except (ValueError, ImportError):
        return None


class MultimodalArchitecture(Architecture):
    """Text alone runs through it, so calibration sees the language model and not the towers."""

    task = "image-text-to-text"

    def __init__(self, config: configs.Config, package: Any) -> None:
        self.config, self._package = copy.deepcopy(config), package
        for section in configs.sections(self.config):
            configs.add_rope_settings(section)

    def infer_tie(self, tensor_names: Iterable[str]) -> None:
        """mlx-vlm's own `sanitize` methods see to that."""

    def _settings(self) -> Any:
        config, utils = copy.deepcopy(self.config), mlx_vlm().utils
        config.setdefault("text_config", config.pop("llm_config", {}))
        config = {"vision_config": {}, "audio_config": {}} | config
        names = ["text", "vision", "perceiver", "projector", "audio"]
        settings = self._package.ModelConfig.from_dict(config)
        return utils.update_module_configs(settings, self._package, config, names)

    def _build(self) -> nn.Module:
        return self._package.Model(self._settings())

    def sanitize(self, module: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        weights, settings = super().sanitize(module, weights), self._settings()
        for name, section in _PARTS.items():
            if hasattr(self._package, name) and hasattr(settings, section):
                part, own = getattr(self._package, name), getattr(settings, section)
                weights = mlx_vlm().utils.sanitize_weights(part, weights, own)
        return weights

    def forward(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        """As mlx-vlm's own generation calls it."""
        speaker = module.language_model
        if cache is None:
            features = vars(module.get_input_embeddings(tokens, None))
            output = speaker(tokens, **{k: v for k, v in features.items() if v is not None})
        else:
            if hasattr(speaker, "_position_ids"):
                speaker._position_ids = None  # Qwen's models would reuse those of another batch.
            output = speaker(tokens, cache=cache)
        return getattr(output, "logits", output)

    def make_cache(self, module: nn.Module) -> Any:
        return mlx_vlm().models.cache.make_prompt_cache(module.language_model)

    def advice(self, module: nn.Module, layers: dict[str, nn.Module]) -> dict[str, Advice]:
        def in_tower(path: str) -> bool:
            outside = "language_model" in module and not path.startswith(
                ("language_model.", "lm_head")
            )
            return outside or mlx_vlm().utils.skip_multimodal_module(path)

        tower = Advice(None, "a tower stays float unless --layer names it")
        own = {path: layer for path, layer in layers.items() if not in_tower(path)}
        speaker = module if hasattr(module, "quant_predicate") else module.get("language_model")
        return dict.fromkeys(filter(in_tower, layers), tower) | super().advice(speaker, own)

    def output_config(self, dtype: mx.Dtype) -> configs.Config:
        return configs.for_output(self.config, dtype)


class EmbeddingArchitecture(MultimodalArchitecture):
    task = "feature-extraction"
    output = "embeddings"

    def __init__(self, config: configs.Config, package: Any, pooling: Any) -> None:
        super().__init__(config, package)
        self._pooling = pooling

    @property
    def context_length(self) -> int:
        # RoBERTa counts its positions from 2.
        return super().context_length - 2 * ("roberta" in self.config["model_type"])

    def _build(self) -> nn.Module:
        module = super()._build()
        vars(module)["pooling_config"] = self._pooling
        return module

    def forward(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        return module(tokens, attention_mask=mx.ones_like(tokens)).text_embeds

    def advice(self, module: nn.Module, layers: dict[str, nn.Module]) -> dict[str, Advice]:
        return Architecture.advice(self, module, layers)
