"""Saving a model from memory, and restoring a saved one."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxq.model.arch import config as configs
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.config import setting
from mlxq.model.arch.result_config import float_config, result_config
from mlxq.nn.module_tree import is_packed, leaves
from mlxq.nn.quantized_forms import record_of
from mlxq.plan.plan import LayerPlan, Plan, TensorSpec
from mlxq.plan.precision import stored_dtype
from mlxq.runtime import OptionError, Progress, Silence, SourceError, is_machine_failure
from mlxq.runtime.arguments import PathLike
from mlxq.source.binding import bind_model
from mlxq.source.opening import OpenedSource, Provenance
from mlxq.source.stock_checks import verify_checkpoint, verify_opening
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.local_paths import without_local_paths
from mlxq.storage.formats.manifest import Lineage, Manifest
from mlxq.storage.formats.mlx_checkpoint import read_mlx
from mlxq.storage.formats.source import CONFIG, LAYERS, OWN_SHARDS
from mlxq.storage.formats.tables import head_name
from mlxq.storage.formats.text import check_version, json_bytes
from mlxq.storage.output.files import write_files
from mlxq.storage.output.shards import Layout, open_shards
from mlxq.storage.output.staging import publish, staging
from mlxq.tensor import matrix_scales
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme
from mlxq.toolkit.saved_state import State, needs_mlxq, restore, state_of

VERSION = 1
_RANGES = "mlxq_ranges.npz"
_MLP_WIDTH_KEY = re.compile("intermediate|inner|ffn|ff_dim|mlp_dim|hidden_dim")


def _float_shapes(state: State) -> dict[str, tuple[int, ...]]:
    shapes = {name: array.shape for name, array in state.arrays.items()}
    for path, described in state.layers.items():
        held = {key: described[key] for key in ("weight", "bias") if key in described}
        shapes |= {f"{path}.{key}": tuple(each["shape"]) for key, each in held.items()}
    return shapes


def _fit_config(
    opened: OpenedSource, architecture: Architecture, shapes: dict[str, tuple[int, ...]]
) -> Architecture:
    """Put the widths of pruned MLPs into the config, and make sure that it builds this model."""
    architecture = architecture.with_settings()  # A copy, whose config is changed below.

    def misfits() -> dict[str, tuple[int, ...]]:
        built = tree_flatten(architecture.build().parameters())
        return {name: array.shape for name, array in built if shapes.get(name) != array.shape}

    widths = {}
    for name, built in misfits().items():
        if name in shapes and len(built) > 1 and built[-1] != shapes[name][-1]:
            widths[built[-1]] = shapes[name][-1]
    for section in configs.sections(architecture.config):
        for key, value in section.items():
            if _MLP_WIDTH_KEY.search(key) and isinstance(value, int) and value in widths:
                section[key] = widths[value]
    if left := misfits():
        raise OptionError(
            f"no config of {opened.folder} gives {next(iter(left))} the shape that it has here, so "
            "only your own code can load this model; save it with source=False"
        )
    return architecture


def _config(model: nn.Module, state: State, opened: OpenedSource) -> configs.Config:
    architecture = opened.architecture.with_inferred_tie(state.arrays)
    if head_name(state.arrays) and setting(architecture.config, "tie_word_embeddings"):
        # Only the source's tensors show whether its tie flag is true.
        architecture = bind_model(opened, Silence()).architecture
    shapes = _float_shapes(state)
    architecture = _fit_config(opened, architecture, shapes)
    layers = {}
    for path, x in leaves(model).items():
        scheme = Scheme.for_mlx(x.bits, x.group_size, x.mode) if is_packed(x) else None
        if scheme or hasattr(x, "to_quantized"):
            scale_name = next((key for key in matrix_scales.NAMES if scheme and key in x), "")
            layers[path] = LayerPlan(shapes[f"{path}.weight"], scheme, scale_name=scale_name)
    dtype = stored_dtype(map(LazyTensor.of, state.arrays.values()))
    plan = Plan(None, layers, dtype=dtype).with_commonest_default()
    return result_config(float_config(architecture, model), leaves(architecture.build()), plan)


def _expected_tensors(model: nn.Module, state: State) -> dict[str, LazyTensor]:
    tensors = {name: LazyTensor.of(array) for name, array in state.arrays.items()}
    packed = {path: layer for path, layer in leaves(model).items() if is_packed(layer)}
    return read_mlx(tensors, {path: {"group_size": x.group_size} for path, x in packed.items()})


def save_model(
    model: nn.Module, folder: PathLike, source: PathLike | bool | None, overwrite: bool
) -> Path:
    """Write a model, and return its folder. `mlxq.save` documents the arguments."""
    state = state_of(model)
    files: dict[str, bytes] = {}
    inputs: list[Path] = []
    opened = None
    provenance = vars(model).get(Provenance.KEY) if source in (None, True) else None
    if not isinstance(source, bool | None):
        provenance = Provenance(os.fspath(source), None, False)
    if provenance:
        opened = provenance.open()
        # The task that the model was loaded with has the files of any adapter that was merged.
        files = provenance.task.origin.result_companions()
        files = without_local_paths(files | {CONFIG: json_bytes(_config(model, state, opened))})
        inputs = [opened.source.location]
    specs = {name: TensorSpec(array.shape, array.dtype) for name, array in state.arrays.items()}
    # mlx-lm only looks for model*.safetensors, so it will refuse a model that it would run wrongly.
    layout = Layout(specs, OWN_SHARDS) if needs_mlxq(model) else Layout(specs)
    described = {"version": VERSION, "shards": list(layout.sizes), "layers": state.layers}
    with staging(Path(folder).expanduser().absolute(), inputs, overwrite) as stage:
        stage.begin()
        stage.check_space(layout.nbytes)
        with open_shards(stage.checkpoint, layout) as writer:
            for name, array in state.arrays.items():
                writer.write(name, 0, array)
        if state.ranges:
            ranges: dict[str, Any] = {name: np.array(a) for name, a in state.ranges.items()}
            np.savez(stage.checkpoint / _RANGES, **ranges)
        write_files(stage.checkpoint, files | {LAYERS: json_bytes(described)})
        if opened and not needs_mlxq(model):
            verify_checkpoint(
                opened.task, stage.checkpoint, _expected_tensors(model, state), Silence()
            )
            verify_opening(opened.task, stage.checkpoint, Progress())
        # The model may have been trained since it was loaded, so it counts as a local source.
        stage.seal(Manifest(replace(opened.lineage(), is_local=True) if opened else Lineage()))
        publish([stage])
    return stage.output


def restore_saved(model: nn.Module, folder: Folder) -> nn.Module:
    """Restore the layers and arrays that `save_model` wrote into a newly built float model."""
    described = folder.json(LAYERS)
    check_version(described, VERSION, f"{LAYERS} of {folder}")
    try:
        shards = [name for name in folder.names if name in described["shards"]]
        if missing := set(described["shards"]) - set(shards):
            raise SourceError(f"{folder} lacks {min(missing)}; download it again")
        folder.fetch(shards)
        arrays = {k: e.lazy().read() for name in shards for k, e in folder.header(name).items()}
        ranges = mx.load(str(folder.path(_RANGES))) if _RANGES in folder.names else {}
        mx.eval(arrays, ranges)
        if any(map(record_of, model.modules())):
            raise ValueError("it is quantized already; pass a freshly built one")
        return restore(model, State(arrays, described["layers"], ranges))
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if is_machine_failure(error):
            raise
        raise SourceError(f"{folder} does not fit this model: {error}") from error
