"""Keeping an evaluation in its checkpoint's report, so that an upload need not repeat it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.quality.metrics import Metrics, has_loss
from mlxq.quality.report import Report, figure
from mlxq.runtime import Silence, SourceError
from mlxq.source.binding import BoundModel
from mlxq.source.same_source import difference_from_source
from mlxq.storage.formats.source import REPORT
from mlxq.storage.output.files import write_whole


def saved_with(reports: Sequence[Report], evaluations: Sequence[Metrics]) -> list[Report]:
    """Save the evaluations in the reports, and in their tables of sizes."""
    by_name = {x.output.name: y for x, y in zip(reports, evaluations, strict=True) if x.output}

    def row(size: dict[str, Any], metrics: Metrics) -> dict[str, Any]:
        # Figures can only be compared if both are on the built-in data.
        earlier = size["evaluation"] or {}
        kept = None if "data" in metrics or "data" in earlier else size["evaluation"]
        return size | {"evaluation": by_name.get(size["name"], kept)}

    results = []
    for report, metrics in zip(reports, evaluations, strict=True):
        assert report.output
        sizes = [row(size, metrics) for size in report.sizes or ()]
        results.append(replace(report, evaluation=metrics, sizes=sizes or None))
        write_whole(report.output / REPORT, results[-1].to_json())
    return results


def save_scores(source: BoundModel, scored: Sequence[tuple[BoundModel, Metrics]]) -> list[Path]:
    """Add what `evaluate` measured on its built-in data to the reports of these checkpoints.

    Return the folders that got figures: the user's own conversions of this very source.
    """
    reports = []
    evaluations = []
    for checkpoint, metrics in scored:
        folder = checkpoint.folder
        if folder.repo_id or folder.cached_repo_id or not os.access(folder.root, os.W_OK):
            continue
        with suppress(SourceError):
            report = Report.load(folder.root)
            saved = report.evaluation or {}
            is_fixed = "data" in saved or "max_size" in report.settings
            has_news = has_loss(figure(metrics)) and metrics.keys() - saved.keys()
            is_new = has_news and not is_fixed
            if is_new and not difference_from_source(source, checkpoint, report, Silence()):
                reports.append(report)
                evaluations.append(figure(metrics) | saved)
    return [report.output for report in saved_with(reports, evaluations) if report.output]
