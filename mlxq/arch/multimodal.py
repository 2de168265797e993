"""mlx-vlm's architectures: models with towers, and encoders that give embeddings."""

import copy
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.arch import config as configs
from mlxq.arch.architecture import Architecture
from mlxq.arch.library import mlx_lm, mlx_vlm
from mlxq.runtime.errors import SourceError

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
        package = library.utils.get_model_and_args(config)[0]
    except (ValueError, ImportError):
        return None
    return package if hasattr(package, "Model") and hasattr(package, "ModelConfig") else None


class MultimodalArchitecture(Architecture):
    """A generator. Text alone runs through it, so calibration does not see any tower."""

    library = "mlx-vlm"
    task = "image-text-to-text"

    def __init__(self, config: configs.Config, package: Any) -> None:
        self.config = mlx_lm().utils._decode_tagged_floats(copy.deepcopy(config))
        self._package, self._model_class = package, package.Model

    def repair_config(self) -> None:
        for section in configs.sections(self.config):
            configs.add_rope_settings(section)

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        return mlx_vlm().utils.load_model(folder, lazy=True, strict=strict)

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

    def kept_in_own_type(self, module: nn.Module, names: Iterable[str]) -> set[str]:
        """Routers choose by differences that 16 bits cannot hold, and not every port says so."""
        names = list(names)
        routing = {name for name in names if name.endswith(("correction_bias", "expert_bias"))}
        return routing | super().kept_in_own_type(module, names)

    def _stop_tokens(self) -> Any:
        """Those at the top replace the ones that mlx-vlm would have added of itself."""
        return getattr(self._settings(), "eos_token_id", None) or super()._stop_tokens()

    def _lost_towers(self, module: nn.Module) -> list[str]:
        return []


class TextOnlyArchitecture(MultimodalArchitecture):
    """A generator without towers, which mlx-lm lacks."""

    task = "text-generation"


class OtherArchitecture(MultimodalArchitecture):
    """A model that text does not run through, such as an image encoder. It can only be rounded."""

    task, output = "other", None

    def forward(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        raise SourceError(f"{self.config['model_type']} neither writes nor embeds text")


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

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        return mlx_vlm().embedding_loader.load_embedding_model(folder, lazy=True, strict=strict)

    def _build(self) -> nn.Module:
        module = super()._build()
        vars(module)["pooling_config"] = self._pooling
        return module

    def forward(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        return module(tokens, attention_mask=mx.ones_like(tokens)).text_embeds
