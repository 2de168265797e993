"""Attaching an mlx-lm adapter to a model as separate layers, as `mlx_lm.load` does."""

import mlx.nn as nn

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.library import mlx_lm
from mlxq.nn.module_tree import parameter_shapes
from mlxq.runtime import SourceError, blaming, some_of
from mlxq.storage.formats.adapters.adapter import Adapter
from mlxq.storage.formats.folder import Folder

_WEIGHTS = "adapters.safetensors"


def is_attachable(folder: Folder, architecture: Architecture) -> bool:
    """Return whether mlx-lm can attach this adapter to this model. Other adapters are merged."""
    adapter = Adapter(folder)
    has_its_file = _WEIGHTS in folder.names and folder.chosen in (None, _WEIGHTS)
    is_mlx_lms = has_its_file and not (adapter.is_peft or adapter.is_early_mlx_vlm)
    return is_mlx_lms and architecture.library == Architecture.library


def attach_adapter(model: nn.Module, folder: Folder) -> None:
    """Attach an adapter.

    Refuse a tensor that matches no layer, which mlx-lm would skip silently.
    """
    mlx_lm()
    from mlx_lm.tuner.utils import load_adapters

    before = parameter_shapes(model)
    with blaming(SourceError, f"the adapter {folder} does not fit this model"):
        load_adapters(model, str(folder.root))
    after = parameter_shapes(model)
    stored = folder.header(_WEIGHTS)
    misfits = [x for x in stored if x not in after or before.get(x, after[x]) != stored[x].shape]
    if misfits:
        raise SourceError(f"the adapter {folder} does not fit this model: {some_of(misfits)}")
