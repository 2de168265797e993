"""A model's multi-token-prediction head, as the drafter that mlx-vlm makes of it."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.arch.config import Config
from mlxq.arch.graph import Arrays, Graph
from mlxq.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.arch.multimodal import MultimodalArchitecture
from mlxq.nn._modules import weighted_layers
from mlxq.runtime import SourceError, blaming, replaced
from mlxq.tensor.lazy import LazyTensor

# Where a checkpoint holds the head, and what rules and reports call it in any case.
DRAFT = "mtp."


class NoDrafter(SourceError):
    """No stock library could have run a head of this model."""


def _drafters() -> Any:
    mlx_vlm()
    return import_module("mlx_vlm.speculative.drafters")


def load_stock_drafter(folder: Path, prefix: str) -> nn.Module:
    """Strictly, unread, and with `prefix` before its parameters' names."""

    def unread(_: object, file: Path, keys: list[str]) -> Arrays:
        arrays = mx.load(str(file))
        return {key: arrays[key] for key in keys}

    with replaced(_drafters().mtp_split.MTPSplitter, "load_shard", unread):
        drafter, _ = _drafters().load_drafter(str(folder), lazy=True)
    if not prefix:
        return drafter
    (holder := nn.Module())[prefix.rstrip(".")] = drafter
    return holder


class DraftArchitecture(MultimodalArchitecture):
    """Its `config` is the drafter's own, and its `sanitize` is how the library prepares it.

    Args:
        whole: The config of the model that has the head.
        is_mlx: MLX wrote the tensors, so that their norms have been shifted already.
    """

    def __init__(
        self, splitter: Any, whole: Config, tensors: Mapping[str, LazyTensor], is_mlx: bool
    ) -> None:
        self._splitter, self._whole, self._is_mlx = splitter, whole, is_mlx
        zeros = {name: mx.zeros(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        config = self._prepared(zeros, whole, is_mlx)[0]
        super().__init__(config, mlx_vlm().utils.get_model_and_args(config)[0], repair=False)

    def _prepared(self, weights: Arrays, whole: Config, is_mlx: bool) -> tuple[Config, Arrays]:
        """The library's own steps, with these arrays in place of its reading of files."""
        steps, transform = copy.copy(self._splitter), self._splitter.transform
        steps.supports_mlx_source = False
        steps.iter_selected = lambda *_: [(None, list(weights))]
        steps.load_shard = lambda *_: weights
        steps.transform = lambda tensors, config, _: transform(tensors, config, is_mlx)
        return steps.prepare(Path(), source_config=copy.deepcopy(whole))

    def _build(self) -> nn.Module:
        return self._package.Model(self._package.ModelConfig.from_dict(copy.deepcopy(self.config)))

    def sanitize(self, module: nn.Module, weights: Arrays) -> Arrays:
        return self._prepared(weights, self._whole, self._is_mlx)[1]

    def routers(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not self._splitter.should_quantize_key(f"{path}.weight")]

    def loads_from_checkpoint(self) -> bool:
        """Whether the library takes the head, in any schemes, from among the model's tensors."""
        own, module = {"group_size": 32, "bits": 3, "mode": "affine"}, self.build()
        paths = [
            path for path, x in weighted_layers(module).items() if x.weight.shape[-1] % 32 == 0
        ]
        nn.quantize(module, **own, class_predicate=lambda path, _: path in paths)
        stored = {DRAFT + name: mx.zeros_like(x) for name, x in tree_flatten(module.parameters())}
        entries = {"group_size": 64, "bits": 4} | {DRAFT + path: own for path in paths}
        with suppress(SourceError), blaming(SourceError, "it does not"):
            given = {name: copy.copy(array) for name, array in stored.items()}
            config, found = self._prepared(given, self._whole | {"quantization": entries}, True)
            graph = Graph(stored, found)
            unchanged = {DRAFT + name: graph.made_by(name, ()) for name in found}
            has_entries = all(config.get("quantization", {}).get(path) == own for path in paths)
            return has_entries and unchanged == {name: name for name in stored}
        return False


def draft_head(
    config: Config, tensors: Mapping[str, LazyTensor], is_mlx: bool
) -> tuple[DraftArchitecture, dict[str, LazyTensor]]:
    """The drafter, and those of the source's `tensors` that are its."""
    if not mlx_vlm():
        raise SourceError(f"it needs mlx-vlm, from {INSTALL_VLM}")
    with blaming(SourceError, "mlx-vlm cannot make a drafter of it"):
        if (splitter := _drafters().get_mtp_splitter(source_config=config)) is None:
            raise NoDrafter(f"mlx-vlm has no drafter for {config.get('model_type')}")
        text = splitter.read_text_config(config)
        if not (
            own := {name: t for name, t in tensors.items() if splitter.select_keys(name, text)}
        ):
            raise NoDrafter("mlx-vlm finds no draft head among its tensors")
        return DraftArchitecture(splitter, config, own, is_mlx), own
