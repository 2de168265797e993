"""Loading a model into memory: as it is stored, in another float type, or through the pipeline."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.run import run
from mlxq.conversion.sinks.memory import MemorySink
from mlxq.conversion.start import Size, plan_from_headers, plan_sizes, read_inputs, source_of
from mlxq.model.arch.lora import attach_adapter, is_attachable
from mlxq.model.arch.tokenizer import load_stock_tokenizer
from mlxq.model.engine.materialize import materialize
from mlxq.nn.loading import load_weights
from mlxq.plan.precision import stored_dtype
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.runtime.arguments import MOST_TOKENS, PathLike, check_range
from mlxq.runtime.ranks import ALONE
from mlxq.runtime.streams import evaluated
from mlxq.source.float16 import cast_model, insist_on_float16, measure_headroom
from mlxq.source.open_model import OpenModel, Provenance
from mlxq.source.stock_checks import as_stock_reads_it
from mlxq.source.update_rounding import UpdateRounding
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.source import CONFIG, LAYERS
from mlxq.storage.hub.download import locate
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.toolkit.saving import restore_saved

# The options that mean something where nothing is quantized.
_WITHOUT_A_SIZE = ("dtype", "text_only", "drop")


def _loading_options(options: Mapping[str, Any]) -> ConvertOptions:
    given = {name: value for name, value in options.items() if value is not None}
    asked = ConvertOptions(**given, draft=False)
    for name in given:
        if not asked.names_a_size and name not in _WITHOUT_A_SIZE and asked.is_given(name):
            raise OptionError(f"{name} is for quantizing, which needs a size such as bits=4")
    return asked


def _load_quantized(opened: OpenModel, options: ConvertOptions, progress: Progress) -> nn.Module:
    """Quantize while loading. The source's floats pass through memory a few rows at a time."""
    sizes = [Size(options, Path(os.devnull))]
    method = options.chosen_method
    calibration, cache = read_inputs(opened, sizes, ALONE, progress, streams=True)
    plan_from_headers(opened, sizes, method)
    opened.download()
    [planned] = plan_sizes(opened, sizes, method, progress)
    source = source_of(opened, options, calibration, cache)
    sink = MemorySink()
    [result] = run(
        source, [planned.plan], [sink], method=method, progress=progress, budget=planned.budget
    )
    return materialize(replace(opened.model, tensors=sink.tensors), packed=result.plan.quantized)


def _load_cast(opened: OpenModel, dtype: mx.Dtype, progress: Progress) -> nn.Module:
    """Return the model with its floats in another type. Layers that have codes keep them."""
    opened.download()
    if dtype == mx.float16 and stored_dtype(opened.model.tensors.values()) != dtype:
        headroom = measure_headroom(opened, progress, reads_weights=False)
        insist_on_float16(opened.task, headroom, progress)
    return materialize(cast_model(opened, dtype))


def _load_stored(opened: OpenModel, lazy: bool) -> nn.Module:
    """Return the model as it is stored. Only what the stock loader reads can wait to be read."""
    source = opened.download().source
    is_native = source.format == MLX or not source.is_encoded
    if not (lazy and is_native and source.stock_settings() is not None) or opened.adapter:
        return materialize(opened.model)
    _ = opened.model  # This settles the config, and refuses what an eager load would.
    with (
        as_stock_reads_it(opened) as folder,
        blaming(SourceError, f"cannot load {opened.folder} lazily"),
    ):
        return opened.task.load_stock(folder, True)


def _weights_for(model: nn.Module, opened: OpenModel) -> dict[str, mx.array]:
    """Read the source's own files through the model's `sanitize`, as a stock loader does."""
    source = opened.source
    tensors = source.stored_tensors() if source.format == MLX else source.tensors()
    arrays = {name: evaluated(x.read().astype(x.dtype)) for name, x in tensors.items()}
    if isinstance(model, opened.architecture.model_class):
        return opened.architecture.sanitize(model, arrays)
    return model.sanitize(arrays) if hasattr(model, "sanitize") else arrays


def _load_module(
    opened: OpenModel,
    model: nn.Module | None,
    options: ConvertOptions,
    lazy: bool,
    progress: Progress,
) -> nn.Module:
    if LAYERS in opened.folder.names:
        model = opened.architecture.build() if model is None else model
        return restore_saved(model, opened.download().folder)
    if model is not None:
        return load_weights(model, _weights_for(model, opened.download()))
    if options.names_a_size:
        model = _load_quantized(opened, options, progress)
    elif options.dtype is not None:
        model = _load_cast(opened, FLOATS[dtype_name(options.dtype)], progress)
    else:
        model = _load_stored(opened, lazy)
    opened.task.make_ready(model)
    return model


def _refuse_combinations(
    folder: Folder, model: nn.Module | None, options: ConvertOptions, adapter: PathLike | None
) -> None:
    changes = options.names_a_size or options.dtype is not None
    if changes and model is not None:
        raise OptionError("with model=, load the floats and then call mlxq.quantize_model")
    if changes and LAYERS in folder.names:
        raise OptionError(f"{folder} is from mlxq.save; load it, and then call mlxq.quantize_model")
    if adapter is not None and CONFIG not in folder.names and LAYERS in folder.names:
        raise OptionError(f"{folder} has no {CONFIG}, so it takes no adapter_path")


def load_model(
    where: PathLike,
    model: nn.Module | None,
    options: Mapping[str, Any],
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    adapter: PathLike | None = None,
    lazy: bool = False,
    tokenizer_config: Mapping[str, Any] | None = None,
    progress: Progress,
) -> tuple[nn.Module, Any]:
    """Return the model and the tokenizer. `mlxq.load` documents the arguments."""
    asked = _loading_options(options)
    folder = locate(where, revision)
    _refuse_combinations(folder, model, asked, adapter)
    if LAYERS in folder.names and CONFIG not in folder.names:
        if model is None:
            raise SourceError(f"{folder} has no {CONFIG}; build the model, and pass it as model=")
        return restore_saved(model, folder).eval(), None

    # What a program's own model lacks of the source is the program's business.
    omissions = replace(asked.omissions, tolerated=model is not None)
    open_model = partial(OpenModel, folder, progress, trust_remote_code, omissions=omissions)
    opened = open_model()
    attached = None if adapter is None else locate(adapter)
    if attached and not is_attachable(attached, opened.architecture):
        if model is not None or LAYERS in folder.names:
            raise OptionError(
                f"{attached} can only be merged into a stock checkpoint, as it is read"
            )
        rounding = UpdateRounding.FLOATS if asked.names_a_size else UpdateRounding.NONE
        opened = open_model(adapter=adapter, rounding=rounding)
        attached = None

    model = _load_module(opened, model, asked, lazy, progress)
    if attached:
        attach_adapter(model, attached)
    vars(model)[Provenance.KEY] = Provenance.of(opened)
    return model.eval(), opened.task.preprocessor(tokenizer_config)


def generate_text(
    checkpoint: PathLike,
    prompt: str,
    *,
    revision: str | None,
    trust_remote_code: bool,
    max_tokens: int,
    temperature: float,
    raw: bool,
) -> Iterator[str]:
    """Yield a checkpoint's answer to a prompt, piece by piece."""
    check_range("--max-tokens", max_tokens, 1, MOST_TOKENS)
    check_range("--temperature", temperature, 0, 100)
    progress = Progress()
    opened = OpenModel(checkpoint, progress, trust_remote_code, revision)
    load = partial(_load_module, opened, None, ConvertOptions(), False, progress)
    language_model = opened.task.causal_lm(load).eval()
    tokenizer = load_stock_tokenizer(opened.task.origin, opened.architecture)
    return language_model.stream(tokenizer, prompt, max_tokens, temperature, raw)
