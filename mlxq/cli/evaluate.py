"""`mlxq evaluate`."""

from json import dumps
from pathlib import Path
from typing import Any

from mlxq.api.evaluate import Evaluation, evaluate_models
from mlxq.cli.terminal import TerminalProgress, print_table
from mlxq.quality.measures import COUNTS, SPLITS, chief_loss, extent, heading, shown
from mlxq.quality.plots import Point, check_picture, plot_loss_against_size
from mlxq.quality.report import figure


def _print_results(results: list[Evaluation]) -> None:
    rows = [{"name": r.checkpoint, "bpw": r.bpw, **r.figures} for r in results]
    unshown = ("name", "windows", "length", *COUNTS, *SPLITS)
    keys = [key for key, value in rows[0].items() if value is not None and key not in unshown]
    cells = [[row["name"], *(shown(key, row[key]) for key in keys)] for row in rows]
    print_table(["checkpoint", *map(heading, keys)], cells)
    print(extent(results[0].figures))
    for key in (key for key in SPLITS if key in rows[0]):
        print()
        cells = [[row["name"], *(shown("kl", x) for x in row[key].values())] for row in rows]
        print_table([SPLITS[key], *rows[0][key]], cells)


def run(
    progress: TerminalProgress, source: str, json: bool, plot: Path | None, **options: Any
) -> None:
    if plot:
        check_picture(plot)
    results = evaluate_models(source, progress=progress, **options)
    progress.finish()
    if json:
        for result in results:
            row = {"checkpoint": result.checkpoint, "bytes": result.bytes, "bpw": result.bpw}
            print(dumps({key: figure(x, 7) for key, x in (row | result.figures).items()}))
    else:
        _print_results(results)
    if plot:
        points = [Point(r.checkpoint, r.bpw, *chief_loss(r.figures)[1:]) for r in results]
        plot_loss_against_size(points, chief_loss(results[0].figures)[0], Path(source).name, plot)
