"""`--stream`: whether a conversion reads its source from the Hub, and how much it will fetch."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlxq.conversion.forecast import source_passes
from mlxq.conversion.planning import Planned
from mlxq.conversion.start import Size, shared_options
from mlxq.runtime import Progress, size_text
from mlxq.runtime.clock import TimeEstimator
from mlxq.source.open_model import OpenModel
from mlxq.storage.hub.download import HubFolder
from mlxq.storage.hub.spool import RemoteTensor
from mlxq.storage.hub.stream import spool_bytes
from mlxq.storage.output.shards import Layout

# Left free beside a downloaded source and the result, for their small files and for other programs.
_SPARE_SHARE = 0.02


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _uncached_files(opened: OpenModel) -> list[str]:
    return [name for name in opened.source.weight_files if not (opened.folder.root / name).exists()]


def _output_bytes(planned: Sequence[Planned]) -> int:
    return sum(x.budget.limit if x.budget else Layout(x.plan.stored()).nbytes for x in planned)


def _does_not_fit(opened: OpenModel, planned: Sequence[Planned], progress: Progress) -> bool:
    """Tell, with a note, whether the Hub client's cache lacks the room for a download."""
    cache = _existing(opened.folder.root)
    source = sum(map(opened.folder.size, _uncached_files(opened)))
    needed = source
    if cache.stat().st_dev == _existing(planned[0].reporter.output).stat().st_dev:
        needed += _output_bytes(planned)
    free = shutil.disk_usage(cache).free
    if needed * (1 + _SPARE_SHARE) <= free:
        return False
    progress.note(
        f"The source's {size_text(source)} do not fit on disk with the result, as "
        f"{size_text(free)} is free: streaming it from the Hub."
    )
    return True


@contextmanager
def streaming_if_due(
    opened: OpenModel, sizes: Sequence[Size], planned: Sequence[Planned], progress: TimeEstimator
) -> Iterator[None]:
    """Stream the weight files that are not cached, if that is asked for or they do not fit.

    Args:
        planned: The plans that were made from the headers.
    """
    options = shared_options(sizes)
    folder = opened.folder
    files = _uncached_files(opened)
    if not (isinstance(folder, HubFolder) and files):
        if options.stream:
            progress.note("The source is on disk already, so nothing is streamed.")
        yield
        return
    is_due = options.stream
    if is_due is None and not options.tasks:  # mlx-lm's adapter loads the source from its files.
        is_due = _does_not_fit(opened, planned, progress)
    if not is_due:
        yield
        return

    tensors = [
        RemoteTensor(name, file, offset, nbytes)
        for file in files
        for name, (offset, nbytes) in opened.source.places(file).items()
    ]
    scratch = _existing(sizes[0].output.parent)
    spare = max(0, shutil.disk_usage(scratch).free - _output_bytes(planned))
    room = max(min(spool_bytes(tensors), spare // 2), math.ceil(spool_bytes(tensors) / 16))
    passes = source_passes(planned[0].reporter.opened, [x.plan for x in planned], options)
    total = passes * sum(map(folder.size, files))
    times = f", which is {passes} times the source" if passes > 1 else ""
    progress.note(
        f"Streaming will fetch about {size_text(total)}{times}, and hold up to "
        f"{size_text(room)} of it on disk."
    )
    with folder.streaming(tensors, room, scratch) as stream:
        progress.watch_download(lambda: stream.fetched, total)
        yield
