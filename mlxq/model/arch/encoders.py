"""mlx-vlm's embedding models and rerankers, each of which has a loader of its own."""

from pathlib import Path
from typing import Any

import mlx.nn as nn

from mlxq.model.arch import config as configs
from mlxq.model.arch.library import mlx_vlm
from mlxq.model.arch.multimodal import MultimodalArchitecture, vlm_package
from mlxq.model.arch.opening import Opened, open_embedder, open_reranker
from mlxq.model.arch.origin import Origin

_COLBERT = "1_Dense/config.json"


class _Encoder(MultimodalArchitecture):
    @property
    def context_length(self) -> int:
        # RoBERTa counts its positions from 2.
        unused = 2 if "roberta" in self.config["model_type"] else 0
        return super().context_length - unused


class EmbedderArchitecture(_Encoder):
    pooling: Any = None

    def _build(self) -> nn.Module:
        module = super()._build()
        vars(module)["pooling_config"] = self.pooling
        return module

    def open_as_user(self, folder: Path, trusted: bool) -> Opened:
        return open_embedder(folder, trusted)

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        return mlx_vlm().embedding_loader.load_embedding_model(folder, lazy=True, strict=strict)


class RerankerArchitecture(_Encoder):
    def _build(self) -> nn.Module:
        settings = self._settings()
        settings.num_labels = 1
        return self.model_class(settings)

    def open_as_user(self, folder: Path, trusted: bool) -> Opened:
        return open_reranker(folder, trusted)

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        load = mlx_vlm().reranker_loader.load_sequence_classification_model
        return load(folder, lazy=True, strict=strict)


def embedder_of(origin: Origin) -> EmbedderArchitecture | None:
    config = origin.source.config
    renamed = mlx_vlm().embedding_loader.EMBEDDING_MODEL_REMAPPING
    if _COLBERT in origin.dense_modules:
        width = origin.source.folder.json(_COLBERT).get("out_features")
        config = config | {"embedding_dim": width}
        renamed = renamed | {"lfm2": "lfm2_colbert"}
    kind = renamed.get(config["model_type"], config["model_type"])
    if origin.pooling is not None and vlm_package(config | {"model_type": f"{kind}_embedding"}):
        # It is published under its generator's model type, which would make the loader build the
        # generator.
        kind = f"{kind}_embedding"
        config = config | {"model_type": kind}
    package = vlm_package(config | {"model_type": kind})
    if package is None:
        return None
    architecture = EmbedderArchitecture(config, package, origin.repair)
    architecture.pooling = origin.pooling
    return architecture


def reranker_of(config: configs.Config) -> RerankerArchitecture | None:
    """Return the code for a classifier with one label, if the loader supports its family."""
    labels = config.get("num_labels") or len(config.get("id2label") or [0])
    if "ForSequenceClassification" not in str(config.get("architectures")) or labels != 1:
        return None
    package = vlm_package(config | {"model_type": config["model_type"].replace("-", "_")})
    if not hasattr(package, "SequenceClassificationModel"):
        return None
    architecture = RerankerArchitecture(config, package)
    architecture.model_class = package.SequenceClassificationModel  # type: ignore[union-attr]
    return architecture
