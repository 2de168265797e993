"""Plots of each layer's error, and of loss against size."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mlxq.quality.report import LayerReport, Report
from mlxq.runtime import OptionError, OutputError
from mlxq.storage.output.files import replacing

_MARKERS = "osD^vP*X"
_LINES = ("-", "--", ":", "-.")
_MOST_MARKED_BLOCKS = 40
_MOST_SINGLE_LAYERS = 10
# In bits per weight. On a shorter axis, a few header bytes would look like a real size difference.
_LEAST_SIZE_SPAN = 1.0
# The figures for each kind of layer at each depth.
Series = dict[str, dict[int, list[float]]]


@dataclass(frozen=True)
class Point:
    """One checkpoint in a plot of loss against size. Those of a `series` are joined by a line."""

    series: str
    bpw: float
    loss: float
    stderr: float | None = None


def _new_figure(height: float = 4.6) -> Any:
    from matplotlib.figure import Figure  # Imported late, because it takes a third of a second.

    return Figure(figsize=(8.5, height), dpi=110, layout="constrained")


def check_plot_path(path: Path) -> None:
    """Refuse a bad path now, instead of after the measurement."""
    if path.suffix[1:].lower() not in _new_figure().canvas.get_supported_filetypes():
        raise OptionError(f"cannot tell an image format from {path.name!r}; use .png or .svg")
    if not path.absolute().parent.is_dir():
        raise OutputError(f"cannot write {path}: its folder does not exist")
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise OutputError(f"cannot write {path}: it is a folder, or is inside a read-only folder")


def _plain(text: str) -> str:
    """Escape text: matplotlib reads $ as a formula, and hides labels that start with _."""
    return re.sub("^_", " _", text).replace("$", r"\$")


def _tidy(axes: Any) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if count := len(axes.get_legend_handles_labels()[1]):
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        axes.legend(**place, frameon=False, fontsize=9 if count <= 12 else 7)


def _save(figure: Any, file: Path | BinaryIO) -> None:
    if isinstance(file, Path):
        with replacing(file) as unfinished:
            figure.savefig(unfinished, format=file.suffix[1:].lower())
    else:
        figure.savefig(file)


def _stacks(layers: list[LayerReport]) -> tuple[dict[str, Series], dict[str, float]]:
    """Return the SQNRs in each stack of blocks, such as a tower, and those outside any."""
    stacks: dict[str, Series] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    single = {}
    for layer in layers:
        sqnr = layer.weighted_sqnr_db or layer.sqnr_db or 0
        if match := re.search(r"(.*?)\.(\d+)\.(.*)", layer.path):
            stack, depth, name = match.groups()
            kind = re.sub(r"\b\d+\b", "*", name)
            stacks[stack][kind][int(depth)].append(sqnr)
        else:
            single[layer.path] = sqnr
    return stacks, single


def _draw_stack(axes: Any, name: str, series: Series) -> None:
    is_deep = max(map(len, series.values())) > _MOST_MARKED_BLOCKS
    for number, (kind, by_depth) in enumerate(series.items()):
        depths = sorted(by_depth)
        style = {"color": f"C{number % 10}", "linestyle": _LINES[number // 10 % len(_LINES)]}
        if not is_deep or len(depths) < 3:
            style["marker"] = _MARKERS[number % len(_MARKERS)]
        metrics = [min(by_depth[depth]) for depth in depths]
        axes.plot(depths, metrics, **style, markersize=4, linewidth=1.2, label=_plain(kind))
    axes.set(xlabel=f"depth in {_plain(name)}", ylabel="dB")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_single(axes: Any, metrics: dict[str, float]) -> None:
    """Draw a bar for each of the worst layers outside the blocks."""
    paths = sorted(metrics, key=metrics.__getitem__)[:_MOST_SINGLE_LAYERS]
    for row, path in enumerate(paths):
        axes.barh(-row, metrics[path], 0.75, color="0.85")
        axes.annotate(f" {_plain(path)}: {metrics[path]:.1f}", (0, -row), va="center", fontsize=8)
    axes.set(xlabel="dB, outside the blocks", yticks=[])


def plot_layer_errors(report: Report, title: str, path: Path) -> None:
    """Draw a panel for each stack of blocks, with a line over depth for each kind of layer."""
    check_plot_path(path)
    measured = [layer for layer in report.layers if layer.sqnr_db is not None]
    if not measured:
        raise OptionError(f"{title} has no measured layer errors to draw")
    stacks, single = _stacks(measured)
    heights = [max(2.8, 0.15 * len(series)) for series in stacks.values()]
    if single:
        heights.append(0.1 + 0.22 * min(len(single), _MOST_SINGLE_LAYERS))
    figure = _new_figure(sum(heights) + 0.55 * len(heights) + 0.4)
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, series) in zip(panels, stacks.items(), strict=False):
        _draw_stack(axes, name, series)
    if single:
        _draw_single(panels[-1], single)
    for axes in panels:
        _tidy(axes)
    weighted = any(layer.weighted_sqnr_db is not None for layer in measured)
    measure = "input-weighted SQNR" if weighted else "SQNR"
    figure.suptitle(f"{_plain(title)}: {measure} (higher is better)")
    _save(figure, path)


def _use_log_scale(axes: Any, ratio: float) -> None:
    """Use a log scale.

    The larger the `ratio` between the axis's ends, the fewer ticks per decade.
    """
    ticks: Sequence[int] = (1,)
    if ratio < 8:
        ticks = range(1, 10)
    elif ratio < 1e4:
        ticks = (1, 2, 5)
    axes.set_yscale("log")
    axes.yaxis.get_major_locator().set_params(subs=ticks, numticks=99)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def plot_loss_against_size(
    points: Sequence[Point], loss: str, title: str, file: Path | BinaryIO
) -> None:
    figure = _new_figure()
    axes = figure.subplots()
    for number, name in enumerate(dict.fromkeys(point.series for point in points)):
        line = sorted((point for point in points if point.series == name), key=lambda p: p.bpw)
        columns = zip(*((point.bpw, point.loss, point.stderr or 0) for point in line), strict=True)
        style = {"marker": _MARKERS[number % 8], "capsize": 3, "linewidth": 1.3}
        axes.errorbar(*columns, **style, label=_plain(name))
    losses = [point.loss for point in points]
    if 0 < 2 * min(losses) < max(losses):
        _use_log_scale(axes, max(losses) / min(losses))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    sizes = [point.bpw for point in points]
    if max(sizes) - min(sizes) < _LEAST_SIZE_SPAN:
        middle = (min(sizes) + max(sizes)) / 2
        axes.set_xlim(middle - 0.55 * _LEAST_SIZE_SPAN, middle + 0.55 * _LEAST_SIZE_SPAN)
    axes.set(xlabel="bits per weight", ylabel=f"{loss} (lower is better)", title=_plain(title))
    _tidy(axes)
    _save(figure, file)
