"""Validating a run's inputs before any weights are downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlxq.calibration.cache import NO_CACHE, StatisticsCache, StatisticsFile
from mlxq.calibration.sets import CalibrationSet
from mlxq.conversion.draft import is_for_draft
from mlxq.conversion.sizes import Size, leading
from mlxq.model.arch.drafter import draft_folder
from mlxq.nn.module_tree import weighted_layers
from mlxq.runtime import OptionError, Progress, Silence, SourceError
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel, bind_model
from mlxq.source.opening import OpenedSource
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.records import name_of
from mlxq.tensor.names import natural_key


@dataclass(frozen=True)
class Inputs:
    """The data to calibrate on, and the cache of what is computed from it."""

    calibration: CalibrationSet
    cache: StatisticsCache


def _refuse_ignored_setting(opened: OpenedSource, context: int | None) -> None:
    ignored = opened.ignored_setting
    if ignored and not ignored.tokens:
        raise SourceError(
            f"config.json of {opened.folder} has {ignored.setting}, which {opened.architecture} "
            "ignores, so the result would not compute what the model was trained to; "
            "remove that setting from a local copy if the weights do not depend on it"
        )
    if ignored and context and context > ignored.tokens:
        raise OptionError(
            f"--context {context} is too long: {opened.architecture} ignores "
            f"{ignored.setting}, so this model is right only up to --context {ignored.tokens}"
        )


def check_against_config(opened: OpenedSource, size: Size) -> None:
    """Refuse the options that the source's config alone rules out."""
    options = size.options
    source_format = opened.source.format
    may_round = options.requantize or options.stays_float
    if source_format == MLX and not may_round:
        raise SourceError(
            f"{opened.folder} is already quantized, and quantizing it again adds to its loss; "
            "convert the float model, or pass --requantize or --dequantize"
        )
    if source_format and not may_round and (options.has_budget or opened.adapter):
        flag = "--adapter" if opened.adapter else "a size budget"
        raise OptionError(f"{flag} rounds a {source_format} source again; pass --requantize")
    _refuse_ignored_setting(opened, options.context)
    if options.has_budget and not opened.task.runs_alone:
        raise OptionError("a size budget measures the model, which does not run alone; use --bits")
    if options.distill and not opened.task.distills:
        raise OptionError("--distill compares logits, and this model gives none")
    if options.dequantize and not opened.source.is_encoded:
        raise OptionError(f"{opened.folder} is not quantized, so there is nothing to --dequantize")
    for scheme in [size.scheme, *(rule.scheme for rule in size.rules)]:
        if scheme:
            opened.task.check_scheme(scheme)
    if rules := [rule for rule in size.rules if not is_for_draft(rule)]:
        # Whether the model has its own head may depend on the tensors.
        paths = sorted({*weighted_layers(opened.architecture.build()), "lm_head"}, key=natural_key)
        for rule in rules:
            rule.matching(paths)


def _open_cache(sizes: Sequence[Size], ranks: Ranks, progress: Progress) -> StatisticsCache:
    statistics = leading(sizes).options.statistics
    if statistics is None:
        return NO_CACHE
    path = Path(statistics).expanduser().absolute()
    for size in sizes:
        for folder in (size.output, draft_folder(size.output)):
            if path.resolve().is_relative_to(folder.resolve()):
                raise OptionError(
                    f"--statistics {path} would be inside the checkpoint; put it elsewhere"
                )
    return StatisticsFile(path, progress, ranks)


def read_inputs(
    bound: BoundModel,
    sizes: Sequence[Size],
    ranks: Ranks,
    progress: Progress,
    streams: bool = False,
) -> Inputs:
    """Read the user's calibration data and statistics file. No weights are needed yet.

    Args:
        streams: Never hold the whole float model in memory, not even to sample text.
    """
    size = leading(sizes)
    cache = _open_cache(sizes, ranks, progress)
    request = size.calibration_request(
        lambda: bind_model(bound, Silence()).model, progress, ranks, cache, streams
    )
    calibration = bound.task.calibration_set(request)
    cache.check_calibration(calibration.given)
    if size.distill_tokens and request.data is not None and calibration.too_small_to_distill():
        raise SourceError(
            f"{name_of(request.data)} holds too little for --distill, which tunes on one part and "
            "validates on another; give more data, or leave --calibration out"
        )
    return Inputs(calibration, cache)
