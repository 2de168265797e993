"""A source together with the stock libraries' code for it. No weights are downloaded."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.nn as nn

from mlxq.model.arch import config as configs
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.custom_code import run_model_file
from mlxq.model.arch.multimodal import MultimodalArchitecture, vlm_package
from mlxq.model.arch.private import lm_classes
from mlxq.model.arch.tokenizer_file import tokenizer_json
from mlxq.model.arch.unused import TOWER
from mlxq.runtime import SourceError
from mlxq.storage.formats.adapters.files import with_trained_files
from mlxq.storage.formats.companions import TOKENIZER, has_vocabulary
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.shards import DENSE_MODULE
from mlxq.storage.formats.source import CONFIG, Source

_TOWER_SETTING = r"(vision|audio)_(config|\w*layers)"
_LANGUAGE_TENSOR = re.compile(
    r"(model\.)?(language_model|text_model|layers|embed_tokens|norm|lm_head|mtp)\."
)


def _custom_classes(source: Source) -> tuple[type, type]:
    """Return the classes of the repo's own `model_file`. This runs its code."""
    name = source.config["model_file"]
    if name not in source.folder.names:
        raise SourceError(f"{source.folder} lacks its model_file {name!r}")
    module = run_model_file(source.folder.path(name))
    return module.Model, module.ModelArgs


def _for_mlx_lm(config: configs.Config) -> configs.Config:
    """Nest a language model's config, if mlx-lm only knows it under the whole model's type."""
    kind = config["model_type"]
    whole = kind if lm_classes(config) else kind.removesuffix("_text")
    classes = None if "text_config" in config else lm_classes(config | {"model_type": whole})
    if not classes or "text_config" not in configs.field_names(classes[1]):
        return config
    # A flat config that declares a tower also works in mlx-vlm, and mlx-lm accepts it unchanged.
    return config if "vision_config" in config else configs.nested(config, whole)


def _lacks_a_setting(arguments: type, config: configs.Config) -> bool:
    """Whether layers share their token selection, as in GLM-5.2, but mlx-lm cannot do that."""
    pattern = config.get("indexer_types") or config.get("index_topk_pattern") or ""
    if pattern:
        shares = "shared" in pattern or "S" in pattern
    else:
        shares = config.get("index_topk_freq", 1) != 1
    return shares and "indexer_types" not in configs.field_names(arguments)


@dataclass
class Origin:
    """The information that a task uses to claim a model, and to find the model's other files.

    Attributes:
        trusted: The repo's own code may run.
        repair: Adjust the config so that the stock loader interprets it as transformers does.
        trained: The tokenizer files, templates and settings that replace the source's own.
        text_only: Use only the language model, without its towers.
    """

    source: Source
    trusted: bool
    repair: bool
    trained: dict[str, bytes] = field(default_factory=dict)
    text_only: bool = False

    def __post_init__(self) -> None:
        config = self.source.config
        configs.check_limits(config)
        if self.has_custom_code and not self.trusted:
            raise SourceError(
                f"{self.source.folder} builds its model with its own code (model_file "
                f"{config['model_file']!r}); read it, and pass --trust-remote-code to run it"
            )
        kind = config.get("model_type")
        if not self.has_custom_code and not (kind and isinstance(kind, str)):
            raise SourceError(f"config.json of {self.source.folder} names no model_type")

    @property
    def has_custom_code(self) -> bool:
        return self.source.config.get("model_file") is not None

    @cached_property
    def mlx_lm(self) -> Architecture | None:
        config = self.source.config
        if self.has_custom_code:
            return Architecture(config, *_custom_classes(self.source), self.repair)
        config = config if self.source.format == MLX else _for_mlx_lm(config)
        classes = lm_classes(config)
        if not classes or _lacks_a_setting(classes[1], config):
            return None
        return Architecture(config, *classes, self.repair)

    @cached_property
    def mlx_vlm(self) -> MultimodalArchitecture | None:
        config = self.source.config
        if self.has_custom_code:
            return None
        package = vlm_package(config)
        if package is None and config["model_type"].endswith("_text"):
            config = configs.nested(config, config["model_type"].removesuffix("_text"))
            config |= configs.default_tower(config["model_type"])
            package = vlm_package(config)
        if package is None:
            return None
        architecture = MultimodalArchitecture(config, package, self.repair)
        # Some releases of transformers saved a tower inside the language model.
        has_towers = any(
            TOWER.search(name) or not _LANGUAGE_TENSOR.match(name) for name in self._tensor_names
        )
        architecture.has_towers = has_towers and not self.text_only
        return architecture

    @cached_property
    def _tensor_names(self) -> list[str]:
        return self.source.tensor_names()

    @cached_property
    def vlm_module(self) -> nn.Module | None:
        """mlx-vlm's module tree. Unlike the package name, it shows what kind of model this is."""
        return self.mlx_vlm.build() if self.mlx_vlm else None

    @cached_property
    def has_tower(self) -> bool:
        """Whether the source has both a tower's config and its tensors.

        Some keep only the config.
        """
        is_announced = any(v for k, v in self.source.config.items() if re.match(_TOWER_SETTING, k))
        return is_announced and any(map(TOWER.search, self._tensor_names))

    @property
    def pooling(self) -> dict[str, Any] | None:
        """How sentence-transformers turns the model's outputs into one vector."""
        folder = self.source.folder
        name = "1_Pooling/config.json"
        return folder.json(name) if self.source.owns_folder and name in folder.names else None

    @property
    def dense_modules(self) -> list[str]:
        """The configs of the projections that sentence-transformers keeps in folders."""
        names = self.source.folder.names if self.source.owns_folder else []
        return [name for name in names if DENSE_MODULE.match(name) and name.endswith(f"/{CONFIG}")]

    @property
    def has_tokenizer(self) -> bool:
        return self.source.has_tokenizer or has_vocabulary(self.trained)

    @property
    def has_vocabulary(self) -> bool:
        return self.source.has_vocabulary or has_vocabulary(self.trained)

    def companions(self) -> dict[str, bytes]:
        """Return the files that accompany the weights, such as the tokenizer and the licence."""
        return with_trained_files(self.source.companions(), self.trained)

    @cached_property
    def _added_tokenizer(self) -> dict[str, bytes]:
        files = self.companions()
        if TOKENIZER in files or not self.has_vocabulary:
            return {}
        content = tokenizer_json(files, self.source.config, self.trusted)
        return {TOKENIZER: content} if content else {}

    def result_companions(self) -> dict[str, bytes]:
        """Return `companions`, with the `tokenizer.json` that apps outside Python need."""
        return self.companions() | self._added_tokenizer
