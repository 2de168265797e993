"""How a run on a source in files starts: all that can be refused is, and then it is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlxq.calibration.cache import NO_CACHE, StatisticsCache, StatisticsFile
from mlxq.calibration.sets import CalibrationSet
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.planning import Planned, narrows, plan_checkpoint, refuse_by_config
from mlxq.conversion.source import ModelSource
from mlxq.methods.method import Method
from mlxq.model.arch.drafter import draft_folder
from mlxq.runtime import OptionError, Progress, Silence, SourceError
from mlxq.runtime.ranks import Ranks
from mlxq.source.float16 import Float16Policy
from mlxq.source.open_model import OpenModel
from mlxq.storage.formats.records import name_of


@dataclass(frozen=True)
class Size:
    """One checkpoint that a run is asked for."""

    options: ConvertOptions
    output: Path


def shared_options(sizes: Sequence[Size]) -> ConvertOptions:
    """Return the options that hold for the whole run: those of a size that quantizes, if any."""
    return min((size.options for size in sizes), key=lambda options: options.stays_float)


def _open_cache(sizes: Sequence[Size], ranks: Ranks, progress: Progress) -> StatisticsCache:
    statistics = shared_options(sizes).statistics
    if statistics is None:
        return NO_CACHE
    path = Path(statistics).expanduser().absolute()
    for size in sizes:
        for folder in (size.output, draft_folder(size.output)):
            if path.resolve().is_relative_to(folder.resolve()):
                raise OptionError(
                    f"--statistics {path} would lie in the checkpoint; put it elsewhere"
                )
    return StatisticsFile(path, progress, ranks)


def read_inputs(
    opened: OpenModel,
    sizes: Sequence[Size],
    ranks: Ranks,
    progress: Progress,
    streams: bool = False,
) -> tuple[CalibrationSet, StatisticsCache]:
    """Check the options against the source's config, and read the user's calibration files.

    Args:
        streams: The float model must never be held whole, not even to sample text.
    """
    for size in sizes:
        refuse_by_config(opened, size.options)
    options = shared_options(sizes)
    cache = _open_cache(sizes, ranks, progress)
    request = options.calibration_request(
        lambda: opened.bind().model, progress, ranks, cache, streams
    )
    calibration = opened.task.calibration_set(request)
    cache.check_calibration(calibration.given)
    if options.distill and request.data is not None and calibration.too_small_to_distill():
        raise SourceError(
            f"{name_of(request.data)} holds too little for --distill, which tunes on one part and "
            "checks on another; give more, or leave --calibration out"
        )
    return calibration, cache


def plan_sizes(
    opened: OpenModel, sizes: Sequence[Size], method: Method, progress: Progress
) -> list[Planned]:
    return [plan_checkpoint(opened, size.options, size.output, method, progress) for size in sizes]


def plan_from_headers(opened: OpenModel, sizes: Sequence[Size], method: Method) -> list[Planned]:
    """Plan a twin of a source that is not downloaded yet, to refuse all that its headers can."""
    if opened.source.is_downloaded:
        return []
    return plan_sizes(opened.twin(), sizes, method, Silence())


def source_of(
    opened: OpenModel, options: ConvertOptions, calibration: CalibrationSet, cache: StatisticsCache
) -> ModelSource:
    """Return the pipeline's source for a model that has been downloaded."""
    float16 = Float16Policy(
        opened,
        is_chosen=options.dtype is not None,
        narrows=narrows(opened, options),
        runs_model=options.has_smoke_check() or options.must_run_the_model,
    )
    return ModelSource(opened.model, calibration, opened, cache, float16)
