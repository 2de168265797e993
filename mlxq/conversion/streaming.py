"""`--stream`: whether a conversion reads its source from the Hub, and how much it will fetch."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from mlxq.calibration.statistics import PASS_TOKENS
from mlxq.conversion.planning import Planned, narrows
from mlxq.conversion.sizes import leading
from mlxq.conversion.stages.calibrate import read_grid_previews, solves_during_pass
from mlxq.plan.plan import Plan
from mlxq.quality.agreement import read_compared_values
from mlxq.runtime import Progress, Silence, size_text
from mlxq.runtime.clock import TimeEstimator
from mlxq.source.binding import BoundModel
from mlxq.source.stock_checks import keep_compared_values
from mlxq.storage.hub.download import HubFolder
from mlxq.storage.hub.pieces import RemoteTensor, spool_bytes
from mlxq.storage.hub.ranges import ByteRange
from mlxq.tensor.names import parameter_name

# Extra free space to leave after a download, for small files and for other programs.
_SPARE_SHARE = 0.02
# How often each kind of work reads the source. A backward pass reads a weight twice, and a
# distillation validates five times in two steps each.
_SENSITIVITY_PASSES = 4
_VALIDATION_PASSES = 10
_EVALUATION_PASSES = 4
_DISTILL_STEP_TOKENS = 1024
# Every pass begins by loading the parameters that are not weights of layers, such as norms.
_MOST_KEPT_VALUES = 1 << 25


def _has_tied_head(opened: BoundModel, plan: Plan) -> bool:
    has_own_head = any(path.endswith("lm_head") for path in plan.layers)
    return not has_own_head and bool(opened.model.embeddings & plan.solved.keys())


def _source_passes(opened: BoundModel, planned: Sequence[Planned]) -> int:
    """Estimate how many times the run reads its source, and so how much it will fetch."""
    size = leading([x.size for x in planned])
    options, method, plan, count = size.options, size.method, planned[0].plan, len(planned)
    samples_text = options.calibration is None and opened.task.distills
    passes = count if method.sequential else 1
    if narrows(opened, options):
        passes += 2
    elif plan.dtype == mx.float16 and (size.checks or size.runs_model or options.dtype):
        passes += 1
    if not solves_during_pass(opened, size) and (size.calibrates or size.runs_model):
        passes += 1 + size.checks
    if method.sequential:
        passes += samples_text + count * _has_tied_head(opened, plan)
        passes += count * (size.checks and method.may_be_worse_than_rounding)
    else:
        passes += math.ceil((options.calibration_tokens or 1) / PASS_TOKENS) - 1
    if any(each.measures_sensitivity for each in planned):
        passes += _SENSITIVITY_PASSES + method.sequential
    if size.distill_tokens:
        steps = math.ceil(size.distill_tokens / _DISTILL_STEP_TOKENS)
        passes += samples_text + count * (steps + _VALIDATION_PASSES)
    if options.exact_errors:
        passes += count
    if size.evaluates:
        passes += (_EVALUATION_PASSES + opened.task.distills) * (1 + count)
    return passes


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _uncached_files(opened: BoundModel) -> list[str]:
    return [name for name in opened.source.weight_files if not (opened.folder.root / name).exists()]


def _output_bytes(planned: Sequence[Planned]) -> int:
    return sum(x.nbytes for x in planned)


def _does_not_fit(opened: BoundModel, planned: Sequence[Planned], progress: Progress) -> bool:
    """Return whether the Hub client's cache lacks space for a download. If so, give a note."""
    cache = _existing(opened.folder.root)
    source = _uncached_bytes(opened)
    needed = source
    if cache.stat().st_dev == _existing(planned[0].size.output).stat().st_dev:
        needed += _output_bytes(planned)
    free = shutil.disk_usage(cache).free
    if needed * (1 + _SPARE_SHARE) <= free:
        return False
    progress.note(
        f"The source's {size_text(source)} do not fit on disk with the result, as "
        f"{size_text(free)} is free: streaming it from the Hub."
    )
    return True


def _is_due(opened: BoundModel, planned: Sequence[Planned], progress: Progress) -> bool:
    """Whether uncached files are streamed, since that was requested or they do not fit."""
    options = planned[0].size.options
    if not (isinstance(opened.folder, HubFolder) and _uncached_files(opened)):
        if options.stream:
            progress.note("The source is on disk already, so nothing is streamed.")
        return False
    if options.stream is None and not options.tasks:  # `--tasks` loads it in another process.
        return _does_not_fit(opened, planned, progress)
    return bool(options.stream)


def _remote_tensors(opened: BoundModel) -> list[RemoteTensor]:
    return [
        RemoteTensor(name, ByteRange(file, offset, offset + nbytes))
        for file in _uncached_files(opened)
        for name, (offset, nbytes) in opened.source.places(file).items()
    ]


def _uncached_bytes(opened: BoundModel) -> int:
    return sum(map(opened.folder.size, _uncached_files(opened)))


def _spool_room(opened: BoundModel, planned: Sequence[Planned]) -> int:
    wanted = spool_bytes(_remote_tensors(opened))
    free = shutil.disk_usage(_existing(planned[0].size.output.parent)).free
    spare = max(0, free - _output_bytes(planned))
    return max(min(wanted, spare // 2), math.ceil(wanted / 16))


def download_costs(opened: BoundModel, planned: Sequence[Planned]) -> tuple[int, int]:
    """Return the bytes that a run will fetch, and the temporary disk space that this takes."""
    if not _is_due(opened, planned, Silence()):
        return _uncached_bytes(opened), 0
    return _source_passes(opened, planned) * _uncached_bytes(opened), _spool_room(opened, planned)


def _rehearse_scattered_reads(opened: BoundModel, planned: Sequence[Planned]) -> None:
    """Make the reads that jump around the model, while they still give zeros.

    The stream then fetches them in bulk, instead of making a request or loading a block for each.
    """
    model = opened.model
    weights = set(map(parameter_name, model.layers))
    with opened.folder.keeping_reads():
        for name, tensor in model.tensors.items():
            if name not in weights and tensor.size <= _MOST_KEPT_VALUES:
                tensor.read()
        read_grid_previews(opened, [x.plan for x in planned])
        for each in planned:  # The result's float tensors are verified against the source's.
            quantized = set(map(parameter_name, each.plan.quantized))
            floats = {name: x for name, x in model.tensors.items() if name not in quantized}
            read_compared_values(floats, floats)
    keep_compared_values(opened.base)


@contextmanager
def streaming_if_due(
    opened: BoundModel, planned: Sequence[Planned], scratch: Path, progress: TimeEstimator
) -> Iterator[None]:
    """Stream the weight files that are not cached, if that was requested or they do not fit."""
    if not _is_due(opened, planned, progress):
        yield
        return
    assert isinstance(opened.folder, HubFolder)
    passes = _source_passes(opened, planned)
    total = passes * _uncached_bytes(opened)
    room = _spool_room(opened, planned)
    times = f", which is {passes} times the source" if passes > 1 else ""
    progress.note(
        f"Streaming will fetch about {size_text(total)}{times}, and hold up to "
        f"{size_text(room)} of it on disk."
    )
    _rehearse_scattered_reads(opened, planned)
    with opened.folder.streaming(_remote_tensors(opened), room, scratch) as stream:
        progress.watch_download(lambda: stream.fetched, total)
        yield
