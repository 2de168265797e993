"""`mlxq evaluate`."""

from json import dumps
from pathlib import Path
from typing import Any

from mlxq.cli.terminal import TerminalProgress, print_table
from mlxq.evaluation.scoring import Score, evaluate
from mlxq.quality import behaviour
from mlxq.quality.metrics import COUNTS, SPLITS, extent, heading, main_loss, shown
from mlxq.quality.plots import Point, check_plot_path, plot_loss_against_size
from mlxq.quality.report import figure
from mlxq.runtime.long_work import long_work


def _print_probes(scores: list[Score]) -> None:
    rows = []
    skipped = []
    for name, first in scores[0].metrics[behaviour.PROBES_KEY].items():
        if behaviour.NOT_APPLICABLE in first:
            skipped.append(f"{name} is not applicable: {first[behaviour.NOT_APPLICABLE]}")
            continue
        for score in scores:
            result = score.metrics[behaviour.PROBES_KEY][name]
            right = (behaviour.right_text(result, side) for side in ("source", "checkpoint"))
            rows.append([name, score.name, *right, behaviour.interval_text(result)])
    print()
    if rows:
        headings = ["probe", "checkpoint", "source right", "it right", "difference, 95% interval"]
        print_table(headings, rows, text_columns=2)
    for line in skipped:
        print(line)


def _print_tasks(scores: list[Score]) -> None:
    results = [score.metrics[behaviour.TASKS_KEY] for score in scores]
    rows = []
    for task, metric, first in behaviour.task_scores(results[0]):
        others = (behaviour.score_text(result[task][metric], "checkpoint") for result in results)
        rows.append([task, metric, behaviour.score_text(first, "source"), *others])
    print()
    print_table(
        ["task", "metric", "source", *(score.name for score in scores)], rows, text_columns=2
    )


def _print_tables(scores: list[Score]) -> None:
    rows = [{"bpw": score.bpw, **score.metrics} for score in scores]
    unshown = (
        "windows",
        "length",
        "kv_bits",
        behaviour.PROBES_KEY,
        behaviour.TASKS_KEY,
        *COUNTS,
        *SPLITS,
    )
    keys = [key for key, value in rows[0].items() if value is not None and key not in unshown]
    cells = []
    for score, row in zip(scores, rows, strict=True):
        cells.append([score.name, *(shown(key, row[key]) for key in keys)])
    print_table(["checkpoint", *map(heading, keys)], cells)
    print(extent(scores[0].metrics))
    for key, title in SPLITS.items():
        if key in scores[0].metrics:
            cells = [[x.name, *(shown("kl", kl) for kl in x.metrics[key].values())] for x in scores]
            print()
            print_table([title, *scores[0].metrics[key]], cells)
    if behaviour.PROBES_KEY in scores[0].metrics:
        _print_probes(scores)
    if behaviour.TASKS_KEY in scores[0].metrics:
        _print_tasks(scores)


def _print_json(scores: list[Score]) -> None:
    for score in scores:
        row = {"checkpoint": score.name, "bytes": score.bytes, "bpw": score.bpw} | score.metrics
        print(dumps(figure(row, digits=7)))


def run(
    progress: TerminalProgress, source: str, json: bool, plot: Path | None, **options: Any
) -> None:
    if plot:
        check_plot_path(plot)
    with long_work():
        scores = evaluate(source, progress=progress, saves=True, **options)
    progress.finish()
    if json:
        _print_json(scores)
    else:
        _print_tables(scores)
    if plot:
        points = [Point(score.name, score.bpw, *main_loss(score.metrics)[1:]) for score in scores]
        loss_name = main_loss(scores[0].metrics)[0]
        plot_loss_against_size(points, loss_name, Path(source).name, plot)
