"""Pictures of what was lost. They need matplotlib, the `plot` extra."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.quality.report import Report
from mlxq.runtime import OptionError, OutputError

_MARKERS = "osD^vP*X"


@dataclass(frozen=True)
class Point:
    """Points of one `series` are joined by a line."""

    series: str
    bpw: float
    loss: float
    stderr: float | None = None


def new_figure(path: Path) -> Any:
    """Refuses at once what would only fail after the measuring."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OptionError("--plot needs matplotlib; run `pip install matplotlib`") from None
    figure = Figure(figsize=(8.5, 4.6), dpi=110, layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise OptionError(f"cannot tell a picture format from {path.name!r}; use .png or .svg")
    if not path.absolute().parent.is_dir():
        raise OutputError(f"cannot write {path}: its folder does not exist")
    return figure


def _plain(text: str) -> str:
    """matplotlib reads $ as the start of a formula, and hides labels that start with _."""
    return re.sub("^_", " _", text).replace("$", r"\$")


def _finish(figure: Any, axes: Any, path: Path) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    try:
        figure.savefig(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def plot_layer_errors(report: Report, title: str, path: Path) -> None:
    """A line over depth for each kind of layer, and a level line for those outside the blocks."""
    figure = new_figure(path)
    axes = figure.subplots()
    measured = [layer for layer in report.layers if layer.sqnr_db is not None]
    if not measured:
        raise OptionError(f"{title} has no measured layer errors to draw")
    weighted = any(layer.weighted_sqnr_db is not None for layer in measured)
    series = defaultdict(list)
    for layer in measured:
        found = re.search(r"\.(\d+)\.(.*)", layer.path)
        name, depth = (found[2], int(found[1])) if found else (layer.path, None)
        series[name].append((depth, layer.weighted_sqnr_db or layer.sqnr_db))
    for number, (name, points) in enumerate(series.items()):
        style = {"color": f"C{number % 10}", "label": _plain(name), "linewidth": 1.3}
        if points[0][0] is None:
            axes.axhline(points[0][1], linestyle="--", **style)
        else:
            marker = _MARKERS[number % 8]
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, **style)
    kind = "input-weighted SQNR" if weighted else "SQNR"
    axes.set(xlabel="depth (block)", ylabel=f"{kind} in dB (higher is better)", title=_plain(title))
    axes.xaxis.get_major_locator().set_params(integer=True)
    _finish(figure, axes, path)


def plot_loss_against_size(points: Sequence[Point], loss: str, title: str, path: Path) -> None:
    figure = new_figure(path)
    axes = figure.subplots()
    for number, name in enumerate(dict.fromkeys(point.series for point in points)):
        own = sorted((point for point in points if point.series == name), key=lambda p: p.bpw)
        columns = zip(*((point.bpw, point.loss, point.stderr or 0) for point in own), strict=True)
        style = {"marker": _MARKERS[number % 8], "capsize": 3, "linewidth": 1.3}
        axes.errorbar(*columns, **style, label=_plain(name))
    if all(point.loss > 0 for point in points):
        axes.set_yscale("log")
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    axes.set(xlabel="bits per weight", ylabel=f"{loss} (lower is better)", title=_plain(title))
    _finish(figure, axes, path)
