"""Choosing the code for a source, before any weights are downloaded."""

import inspect
import re

import mlx.core as mx

from mlxq.arch.advice import tower_layers
from mlxq.arch.architecture import Architecture, custom_classes, lm_classes
from mlxq.arch.config import check_limits
from mlxq.arch.library import mlx_vlm
from mlxq.arch.multimodal import (
    EmbeddingArchitecture,
    MultimodalArchitecture,
    OtherArchitecture,
    TextOnlyArchitecture,
    vlm_package,
)
from mlxq.formats.source import Source
from mlxq.nn._modules import weighted_layers
from mlxq.runtime.errors import SourceError, blaming
from mlxq.runtime.progress import Progress

_POOLING = "1_Pooling/config.json"
_TOWER = re.compile("vis(ion|ual)|audio")
_INSTALL = "`pip install 'mlxq[vlm]'`"


def _has_tower(source: Source) -> bool:
    """A text-only conversion may have left the tower's config behind, and not its tensors."""
    if not any(
        value
        for key, value in source.config.items()
        if re.match(r"(vision|audio)_(config|\w*layers)", key)
    ):
        return False
    return any(_TOWER.search(n) for file in source.weight_files for n in source.folder.header(file))


def _embeds_text(architecture: EmbeddingArchitecture) -> bool:
    module = architecture.build()
    if "attention_mask" not in inspect.signature(module.__call__).parameters:
        return False
    try:
        with blaming(SourceError, "it does not"):
            return architecture.forward(module, mx.array([[0, 1]])).ndim > 1
    except SourceError:
        return False


def _from_mlx_vlm(source: Source, pools: bool) -> Architecture | None:
    """What kind a model is shows in the model itself: the packages follow no one pattern."""
    config, names = source.config, source.folder.names
    if (package := vlm_package(config, embedding=pools) or vlm_package(config, True)) is None:
        return None
    pooling = source.folder.json(_POOLING) if pools else None
    (embedder := EmbeddingArchitecture(config, package, pooling)).repair_config()
    if not pools and not _embeds_text(embedder):
        if not hasattr(module := embedder.build(), "language_model"):
            return OtherArchitecture(config, package)
        towers = tower_layers(module, weighted_layers(module))
        return (MultimodalArchitecture if towers else TextOnlyArchitecture)(config, package)
    if dense := [name for name in names if re.match(r"\d+_Dense/", name)]:
        raise SourceError(
            f"{source.folder} has {dense[0]}, a layer that no stock checkpoint can hold"
        )
    return EmbeddingArchitecture(config, package, pooling)


def find_architecture(source: Source, trust_remote_code: bool, progress: Progress) -> Architecture:
    """With the config as the source has it."""
    check_limits(config := source.config)
    if config.get("model_file") is not None:
        if not trust_remote_code:
            raise SourceError(
                f"{source.folder} builds its model with its own code (model_file "
                f"{config['model_file']!r}); read it, and pass --trust-remote-code to run it"
            )
        return Architecture(config, *custom_classes(source))
    if not isinstance(model_type := config.get("model_type"), str):
        raise SourceError(f"config.json of {source.folder} names no model_type")
    if head := re.search(
        r"\w+For(\w+Classification|QuestionAnswering)", str(config.get("architectures"))
    ):
        raise SourceError(f"{source.folder} is a {head[0]}, whose head the output would lack")
    classes, pools = lm_classes(config), source.owns_folder and _POOLING in source.folder.names
    if classes and not pools and not _has_tower(source):
        return Architecture(config, *classes)
    if architecture := _from_mlx_vlm(source, pools):
        return architecture
    remedy = "mlx-vlm lacks this model" if mlx_vlm() else f"{_INSTALL} keeps that"
    if classes:
        lost = "pooling" if pools else "vision or audio tower"
        progress.warn(f"Only the language model is used, without its {lost}: {remedy}.")
        return Architecture(config, *classes)
    if mlx_vlm():
        raise SourceError(
            f"neither mlx-lm nor mlx-vlm has model_type {model_type!r}; newer ones may"
        )
    raise SourceError(
        f"mlx-lm has no model_type {model_type!r}; if it is a vision or an embedding model, run "
        f"{_INSTALL} to get mlx-vlm"
    )
