"""Merging an adapter into the float source of the checkpoint that it was trained on.

A quantized weight is on a grid, and a fine-tune's update is far smaller than the grid's step, so
rounding their sum gives the same codes back. Float weights are spread over the step, so an update
changes as many codes as its size warrants. The report of an mlxq checkpoint names its source.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.sizes import Size
from mlxq.model.arch.unused import Omissions
from mlxq.plan.precision import stored_dtype
from mlxq.quality.report import PLACEHOLDER, Report
from mlxq.runtime import HubError, Progress, Silence, SourceError, size_text
from mlxq.source.binding import BoundModel, bind_model, download_and_bind
from mlxq.source.opening import OpenedSource, open_model
from mlxq.source.same_source import difference_from_source
from mlxq.source.update_rounding import UpdateRounding
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.recipe import RECIPE
from mlxq.storage.formats.source import REPORT
from mlxq.storage.hub.addresses import hub_address
from mlxq.storage.hub.download import HubFolder
from mlxq.tensor.dtypes import dtype_name

# Settings of a report that are options too.
_CONTENT = ("text_only", "drop")
_METHOD = ("method", "seed", "distill", "distill_tokens")
_SCHEME = ("bits", "group_size", "mode")


def _report(checkpoint: OpenedSource) -> Report:
    return Report.load(checkpoint.folder.path(REPORT).parent)


def _candidates(checkpoint: OpenedSource, report: Report) -> Iterator[Folder]:
    """Yield where the source may be. A report has only the name of a local one, not its path."""
    if report.source_commit:
        address = hub_address(report.arguments[0]) if report.arguments else None
        with suppress(HubError):
            file = address["file"] if address else None
            yield HubFolder(report.source, report.source_commit, file, checkpoint.progress)
    elif not checkpoint.folder.repo_id:
        # Several sizes are one level deeper than a single one.
        places = [*checkpoint.folder.root.parents[:2], Path.cwd()]
        paths = dict.fromkeys(place / Path(report.source).name for place in places)
        yield from (Folder(path) for path in paths if path.is_dir())


def _mismatch(source: BoundModel, checkpoint: OpenedSource) -> str | None:
    result = download_and_bind(checkpoint, Silence())
    return difference_from_source(source, result, _report(checkpoint), Silence())


def check_float_source(opened: BoundModel) -> None:
    """After the download, refuse a recorded source that the checkpoint was not made from."""
    checkpoint = opened.trained_on
    if checkpoint and (difference := _mismatch(opened.base, checkpoint)):
        raise SourceError(
            f"{checkpoint.folder} was not converted from {opened.folder}, as its {REPORT} says: "
            f"{difference}; give its float model as the source, with the same --adapter"
        )


@dataclass(frozen=True)
class FloatSource:
    """The float model that `checkpoint` was converted from."""

    source: BoundModel
    checkpoint: OpenedSource
    report: Report

    def _same_schemes(self) -> dict[str, Any]:
        if RECIPE in self.checkpoint.folder.names:
            return {"recipe": self.checkpoint.folder.path(RECIPE)}
        settings = self.report.settings
        keys = ("group_size", "quant_predicate") if "quant_predicate" in settings else _SCHEME
        same = {key: settings[key] for key in keys if key in settings}
        return {key: value for key, value in same.items() if (key, value) != ("mode", "affine")}

    def options(self, size: Size) -> dict[str, Any]:
        """Return the checkpoint's own settings, for the options that the user left open."""
        asked = size.options
        settings = self.report.settings
        same = {key: settings[key] for key in _CONTENT if key in settings}
        if "--no-draft" in (self.report.arguments or ()) and asked.draft is None:
            same["draft"] = False
        if settings["dtype"] != dtype_name(stored_dtype(self.source.model.tensors.values())):
            same["dtype"] = settings["dtype"]
        if not asked.names_a_size:
            same |= self._same_schemes()
            if asked.method is None and asked.calibration is None:
                same |= {key: settings[key] for key in _METHOD if key in settings}
                if "calibration" not in settings and "calibration_tokens" in settings:
                    same["calibration_tokens"] = settings["calibration_tokens"]
        same = {name: value for name, value in same.items() if not asked.is_given(name)}
        if not asked.names_a_size and "recipe" not in same:  # Later rules win.
            same["layers"] = [*settings.get("layers", ()), *map(str, size.layer_rules)]
        return same | {"requantize": False, "revision": None}

    def announce(self, asked: ConvertOptions, progress: Progress) -> None:
        folder = self.source.folder
        missing = (x for x in self.source.source.weight_files if not (folder.root / x).exists())
        size = sum(map(folder.size, missing))
        download = f"{size_text(size)} will be downloaded" if size else "Nothing is downloaded"
        plan = "" if asked.names_a_size else " with the same plan"
        progress.note(
            f"Merging the adapter into {folder}, the float source of {self.checkpoint.folder}, and "
            f"quantizing that{plan}: rounding quantized weights again would erase the fine-tune. "
            f"{download}."
        )
        if self.report.settings.get("calibration") == PLACEHOLDER and asked.calibration is None:
            progress.note(
                "The checkpoint was calibrated on your own data; pass --calibration again."
            )


def find_float_source(checkpoint: OpenedSource) -> FloatSource | None:
    """Return the source of an mlxq checkpoint, if it is a float model that can be reached."""
    if checkpoint.source.format != MLX or REPORT not in checkpoint.folder.names:
        return None
    report = _report(checkpoint)
    settings = report.settings
    if "adapter" in settings:  # Its source lacks that earlier fine-tune.
        return None
    omissions = Omissions(bool(settings.get("text_only")), tolerated=True)
    for folder in _candidates(checkpoint, report):
        with suppress(HubError, SourceError):
            source = open_model(
                folder, Silence(), checkpoint.trust_remote_code, omissions=omissions
            )
            if source.source.format:
                continue
            bound = bind_model(source, Silence())
            if folder.repo_id or not _mismatch(bound, checkpoint):
                return FloatSource(bound, checkpoint, report)
    return None


def _names_own_scheme(base: OpenedSource, size: Size) -> bool:
    """Whether the requested size only repeats the MLX checkpoint's own scheme."""
    options = size.options
    is_plain = not (options.has_budget or options.best or options.quant_predicate or size.rules)
    return is_plain and not options.stays_float and size.scheme == base.source.mlx_scheme


def _rounding(base: OpenedSource, sizes: Sequence[Size]) -> UpdateRounding:
    if all(dtype_name(size.options.dtype) == "float32" for size in sizes):
        return UpdateRounding.NONE
    for size in sizes:
        options = size.options
        solves = options.among(("best", "method", "calibration", "statistics", "distill"))
        # An MLX checkpoint either keeps all its grids, or is quantized from scratch.
        resizes = base.source.format == MLX and (options.names_a_size or size.rules)
        if solves or resizes or options.has_budget or options.stays_float:
            return UpdateRounding.FLOATS
    return UpdateRounding.CODES


def open_for_merging(
    base: OpenedSource, sizes: list[Size], progress: Progress
) -> tuple[OpenedSource, list[Size]]:
    """Return the model to convert, with its adapter, and the sizes resolved again for it.

    Args:
        base: The source that the user gave, without the adapter.
    """
    found = None if any(size.options.stays_float for size in sizes) else find_float_source(base)
    if len(sizes) == 1 and _names_own_scheme(base, sizes[0]):
        unsized = [sizes[0].with_options(bits=None, group_size=None, mode=None)]
        sizes = unsized if found or _rounding(base, unsized) == UpdateRounding.CODES else sizes
    if found:
        found.announce(sizes[0].options, progress)
        sizes = [size.with_options(**found.options(size)) for size in sizes]
    target = found.source if found else base
    opened = open_model(
        target.folder,
        progress,
        base.trust_remote_code,
        adapter=sizes[0].options.adapter,
        omissions=sizes[0].omissions,
        trained_on=base if found else None,
        rounding=_rounding(target, sizes),
    )
    return opened, sizes
