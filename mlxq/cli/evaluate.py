"""`mlxq evaluate`."""

from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Any

from mlxq.api.evaluate import Evaluation, evaluate_models
from mlxq.cli.terminal import TerminalProgress, number, print_table
from mlxq.quality.plots import Point, new_figure, plot_loss_against_size
from mlxq.quality.report import figure

_COLUMNS = {
    "bpw": ("bits/weight", ".3f"),
    "kl": ("KL", ".4g"),
    "kl_stderr": ("± error", ".2g"),
    "kl_p99": ("KL p99", ".3g"),
    "top1": ("top-1", ".1%"),
    "ppl": ("perplexity", ".2f"),
    "source_ppl": ("source's", ".2f"),
    "cosine": ("cosine", ".5f"),
    "cosine_stderr": ("± error", ".2g"),
    "cosine_min": ("least cosine", ".5f"),
}


def _print_results(results: list[Evaluation]) -> None:
    shown = {k: v for k, v in _COLUMNS.items() if getattr(results[0], k) is not None}
    rows = [
        [result.checkpoint, *(number(getattr(result, k), style) for k, (_, style) in shown.items())]
        for result in results
    ]
    print_table(["checkpoint", *(heading for heading, _ in shown.values())], rows)
    print(f"{results[0].windows} windows of {results[0].length} tokens")


def run(
    progress: TerminalProgress, source: str, json: bool, plot: Path | None, **options: Any
) -> None:
    if plot:
        new_figure(plot)
    results = evaluate_models(source, progress=progress, **options)
    progress.finish()
    if json:
        for result in results:
            other_kind = ("cosine",) if result.cosine is None else ("kl", "top1", "ppl", "source_")
            scores = asdict(result).items()
            print(dumps({k: figure(v, 7) for k, v in scores if not k.startswith(other_kind)}))
    else:
        _print_results(results)
    if plot:
        points = [
            Point(r.checkpoint, r.bpw, r.kl or 1 - (r.cosine or 1), r.kl_stderr or r.cosine_stderr)
            for r in results
        ]
        loss = "KL from the source" if results[0].cosine is None else "1 - cosine with the source"
        plot_loss_against_size(points, loss, Path(source).name, plot)
