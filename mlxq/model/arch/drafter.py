"""A model's multi-token-prediction head, in the form of an mlx-vlm drafter."""

import copy
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.config import Config
from mlxq.model.arch.graph import Arrays
from mlxq.model.arch.library import mlx_vlm
from mlxq.model.arch.multimodal import MultimodalArchitecture
from mlxq.runtime import SourceError, blaming
from mlxq.tensor.lazy import LazyTensor

# The prefix of the head's layers in rules and reports.
DRAFT = "mtp."
# The suffix of the head's folder name and repo name.
DRAFT_SUFFIX = "-mtp"


class NoDrafter(SourceError):
    """No stock library supports a draft head for this model."""


def _drafters() -> Any:
    mlx_vlm()
    return import_module("mlx_vlm.speculative.drafters")


def load_stock_drafter(folder: Path) -> nn.Module:
    """Load a drafter strictly, without reading any weights yet."""
    return _drafters().load_drafter(str(folder), lazy=True)[0]


class DraftArchitecture(MultimodalArchitecture):
    """A drafter with its own `config`. Its `sanitize` is the library's preparation of the head.

    Args:
        whole: The config of the model that has the head.
        is_mlx: MLX wrote the tensors, so their norms are already shifted.
    """

    def __init__(
        self, splitter: Any, whole: Config, tensors: Mapping[str, LazyTensor], is_mlx: bool
    ) -> None:
        self._splitter = splitter
        self._whole = whole
        self._is_mlx = is_mlx
        zeros = {name: mx.zeros(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        config = self._prepared(zeros, whole, is_mlx)[0]
        super().__init__(config, mlx_vlm().utils.get_model_and_args(config)[0], repair=False)

    def _prepared(self, weights: Arrays, whole: Config, is_mlx: bool) -> tuple[Config, Arrays]:
        """Run the library's own preparation on these arrays, instead of on files."""
        splitter = self._splitter

        class FromArrays(type(splitter)):  # type: ignore[misc]
            supports_mlx_source = False

            def iter_selected(self, *_: Any) -> list[tuple[None, list[str]]]:
                return [(None, list(weights))]

            def load_shard(self, *_: Any) -> Arrays:
                return weights

            def transform(self, tensors: Arrays, config: Config, _: bool) -> Arrays:
                return splitter.transform(tensors, config, is_mlx)

        return FromArrays().prepare(Path(), source_config=copy.deepcopy(whole))

    def _build(self) -> nn.Module:
        return self._package.Model(self._package.ModelConfig.from_dict(copy.deepcopy(self.config)))

    def sanitize(self, module: nn.Module, weights: Arrays) -> Arrays:
        return self._prepared(weights, self._whole, self._is_mlx)[1]

    def routers(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not self._splitter.should_quantize_key(f"{path}.weight")]


def draft_head(
    config: Config, tensors: Mapping[str, LazyTensor], is_mlx: bool
) -> tuple[DraftArchitecture, dict[str, LazyTensor]]:
    """Return the drafter, and those of the source's `tensors` that belong to it."""
    with blaming(SourceError, "mlx-vlm cannot make a drafter of it"):
        splitter = _drafters().get_mtp_splitter(source_config=config)
        if splitter is None:
            raise NoDrafter(f"mlx-vlm has no drafter for {config.get('model_type')}")
        text_config = splitter.read_text_config(config)
        head = {name: x for name, x in tensors.items() if splitter.select_keys(name, text_config)}
        if not head:
            raise NoDrafter("mlx-vlm finds no draft head among its tensors")
        return DraftArchitecture(splitter, config, head, is_mlx), head


def draft_folder(checkpoint: Path) -> Path:
    """Return the folder beside a checkpoint that holds its draft head.

    The head is never stored in the model's own shards. The loaders of many apps mistake a Qwen3.5
    with `mtp.*` tensors for an unconverted one, and shift its norms a second time.
    """
    return checkpoint.with_name(checkpoint.name + DRAFT_SUFFIX)
