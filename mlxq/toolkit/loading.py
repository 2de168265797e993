"""Loading a model into memory: as stored, cast to another float type, or quantized."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.conversion.inputs import read_inputs
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.planning import download, preview
from mlxq.conversion.sinks.memory import MemorySink
from mlxq.conversion.sizes import Size, resolve
from mlxq.conversion.stages.allocate import allocate
from mlxq.conversion.stages.calibrate import calibrate
from mlxq.conversion.stages.fine_tune import check_fine_tune_is_kept
from mlxq.conversion.stages.quantize import Target, quantize
from mlxq.conversion.stages.verify import expected_tensors, measure_layers, verify_source
from mlxq.model.arch.lora import attach_adapter, is_attachable
from mlxq.model.arch.tokenizer import load_stock_tokenizer
from mlxq.model.engine.materialize import materialize
from mlxq.nn.loading import load_weights
from mlxq.nn.module_tree import is_packed, leaves
from mlxq.plan.plan import LayerPlan, Plan
from mlxq.plan.precision import stored_dtype
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.runtime.arguments import MOST_TOKENS, PathLike, check_range
from mlxq.runtime.ranks import ALONE
from mlxq.runtime.streams import evaluated
from mlxq.source.binding import BoundModel, download_and_bind
from mlxq.source.float16 import cast_model, insist_on_float16, measure_headroom
from mlxq.source.opening import OpenedSource, Provenance, open_model
from mlxq.source.stock_checks import as_stock_reads_it
from mlxq.source.update_rounding import UpdateRounding
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.source import CONFIG, LAYERS
from mlxq.storage.formats.text import parse_json
from mlxq.storage.hub.addresses import locate
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.scheme import Scheme
from mlxq.toolkit.saving import restore_saved

# The options that apply even if nothing is quantized.
_WITHOUT_A_SIZE = ("dtype", "text_only", "drop")


def _loading_size(options: Mapping[str, Any]) -> Size:
    given = {name: value for name, value in options.items() if value is not None}
    size = resolve(ConvertOptions(**given, draft=False))
    for name in size.options.among(list(given)):
        if not size.options.names_a_size and name not in _WITHOUT_A_SIZE:
            raise OptionError(f"{name} is for quantizing, which needs a size such as bits=4")
    return size


def _load_quantized(opened: OpenedSource, size: Size, progress: Progress) -> nn.Module:
    """Quantize while loading. Only a few rows of the source's floats are in memory at a time."""
    bound, planned = preview(opened, [size], progress)
    inputs = read_inputs(bound, [size], ALONE, progress, streams=True)
    bound, planned = download(bound, planned, progress)
    verify_source(bound, progress)
    calibrated = calibrate(bound, inputs, planned, None, ALONE, progress)
    [plan] = allocate(bound, inputs, planned, calibrated, None, ALONE, progress)
    sink = MemorySink()
    target = Target(plan, sink, progress)
    quantize(bound.model, [target], size.method, calibrated.feed)
    measure_layers(bound.model, target, size.method, calibrated.feed)
    check_fine_tune_is_kept(bound, expected_tensors(bound.model, target), plan, size.method)
    return materialize(replace(bound.model, tensors=sink.tensors), packed=plan.quantized)


def _load_cast(bound: BoundModel, dtype: mx.Dtype, progress: Progress) -> nn.Module:
    """Return the model with its floats in another type. Quantized layers keep their codes."""
    if dtype == mx.float16 and stored_dtype(bound.model.tensors.values()) != dtype:
        headroom = measure_headroom(bound, progress, reads_weights=False)
        insist_on_float16(bound.task, headroom, progress)
    return materialize(cast_model(bound, dtype))


def _load_stored(bound: BoundModel, lazy: bool) -> nn.Module:
    """Return the model as it is stored. Only formats that the stock loader reads load lazily."""
    source = bound.source
    is_native = source.format == MLX or not source.is_encoded
    if not (lazy and is_native and source.stock_settings() is not None) or bound.adapter:
        return materialize(bound.model)
    with (
        as_stock_reads_it(bound) as folder,
        blaming(SourceError, f"cannot load {bound.folder} lazily"),
    ):
        return bound.task.load_stock(folder, True)


def _weights_for(model: nn.Module, opened: OpenedSource) -> dict[str, mx.array]:
    """Read the source's own files through the model's `sanitize`, as a stock loader does."""
    source = opened.source
    tensors = source.stored_tensors() if source.format == MLX else source.tensors()
    arrays = {name: evaluated(x.read().astype(x.dtype)) for name, x in tensors.items()}
    if isinstance(model, opened.architecture.model_class):
        return opened.architecture.sanitize(model, arrays)
    return model.sanitize(arrays) if hasattr(model, "sanitize") else arrays


def _load_module(
    opened: OpenedSource, model: nn.Module | None, size: Size, lazy: bool, progress: Progress
) -> nn.Module:
    if LAYERS in opened.folder.names:
        opened.source.download()
        return restore_saved(opened.architecture.build() if model is None else model, opened.folder)
    if model is not None:
        opened.source.download()
        return load_weights(model, _weights_for(model, opened))
    if size.options.names_a_size:
        model = _load_quantized(opened, size, progress)
    elif size.options.dtype is not None:
        dtype = FLOATS[dtype_name(size.options.dtype)]
        model = _load_cast(download_and_bind(opened, progress), dtype, progress)
    else:
        model = _load_stored(download_and_bind(opened, progress), lazy)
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
        raise OptionError(f"{folder} has no {CONFIG}, so adapter_path cannot be used")


def load_model(
    where: PathLike,
    model: nn.Module | None,
    options: Mapping[str, Any],
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    adapter: PathLike | None = None,
    lazy: bool = False,
    tokenizer_config: Mapping[str, Any] | None,
    model_config: Mapping[str, Any],
    progress: Progress,
) -> tuple[nn.Module, Any]:
    """Return the model and the tokenizer. `mlxq.load` documents the arguments."""
    size = _loading_size(options)
    folder = locate(where, revision)
    _refuse_combinations(folder, model, size.options, adapter)
    if LAYERS in folder.names and CONFIG not in folder.names:
        if model is None:
            raise SourceError(f"{folder} has no {CONFIG}; build the model, and pass it as model=")
        return restore_saved(model, folder).eval(), None

    # If the program supplies its own model, it decides which parts of the source to use.
    omissions = replace(size.omissions, tolerated=model is not None)
    open_source = partial(
        open_model, folder, progress, trust_remote_code, omissions=omissions, settings=model_config
    )
    opened = open_source()
    attached = None if adapter is None else locate(adapter)
    if attached and not is_attachable(attached, opened.architecture):
        if model is not None or LAYERS in folder.names:
            raise OptionError(
                f"{attached} can only be merged into a stock checkpoint, as it is read"
            )
        rounding = UpdateRounding.FLOATS if size.options.names_a_size else UpdateRounding.NONE
        opened = open_source(adapter=adapter, rounding=rounding)
        attached = None

    model = _load_module(opened, model, size, lazy, progress)
    if attached:
        attach_adapter(model, attached)
    vars(model)[Provenance.KEY] = Provenance.of(opened, model_config)
    return model.eval(), opened.task.preprocessor(tokenizer_config)


def config_of(model: nn.Module) -> dict[str, Any]:
    """Return the config of a model from `load_model`, with the schemes that its layers have."""
    provenance = vars(model).get(Provenance.KEY)
    if provenance is None:
        return {}
    task = provenance.task
    config = copy.deepcopy(task.architecture.config)
    generation = task.origin.companions().get("generation_config.json", b"{}")
    if stops := parse_json(generation.decode(), "generation_config.json").get("eos_token_id"):
        config["eos_token_id"] = stops
    layers = {
        path: LayerPlan((), Scheme.for_mlx(x.bits, x.group_size, x.mode) if is_packed(x) else None)
        for path, x in leaves(model).items()
        if is_packed(x) or hasattr(x, "to_quantized")
    }
    if entries := Plan(None, layers).with_commonest_default().config_entries():
        config["quantization"] = config["quantization_config"] = entries
    return config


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
    opened = open_model(checkpoint, progress, trust_remote_code, revision)
    load = partial(_load_module, opened, None, resolve(ConvertOptions()), False, progress)
    language_model = opened.task.causal_lm(load).eval()
    tokenizer = load_stock_tokenizer(opened.task.origin, opened.architecture)
    return language_model.stream(tokenizer, prompt, max_tokens, temperature, raw)
