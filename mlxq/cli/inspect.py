"""`mlxq inspect`."""

from collections import Counter
from dataclasses import asdict
from json import dumps
from pathlib import Path

from mlxq.cli.terminal import TerminalProgress, number, print_table
from mlxq.evaluation.inspection import Inspection, inspect_checkpoint
from mlxq.quality.plots import plot_layer_errors
from mlxq.runtime import OptionError, size_text


def _print_inspection(inspection: Inspection) -> None:
    rows = []
    for x in inspection.tensors:
        sqnr = [number(x.sqnr_db, ".1f")] if inspection.report else []
        rows.append([x.name, x.scheme, " x ".join(map(str, x.shape)), size_text(x.bytes), *sqnr])
    headings = ["layer", "scheme", "shape", "size", *(["SQNR dB"] if inspection.report else [])]
    print_table(headings, rows, text_columns=2)
    print()
    if inspection.report and inspection.report.errors_from == "sample":
        print("SQNR is as the conversion measured it, on a sample of rows.")
    for scheme, count in Counter(tensor.scheme for tensor in inspection.tensors).most_common():
        size = sum(tensor.bytes for tensor in inspection.tensors if tensor.scheme == scheme)
        print(f"{scheme}: {count} tensors, {size_text(size)}")
    print(
        f"{inspection.name}: {size_text(inspection.bytes)}, {inspection.parameters:,} parameters, "
        f"{8 * inspection.bytes / max(inspection.parameters, 1):.3f} bits per weight"
    )


def run(
    progress: TerminalProgress, checkpoint: str, revision: str | None, json: bool, plot: Path | None
) -> None:
    inspection = inspect_checkpoint(checkpoint, revision, progress)
    if plot:
        if inspection.report is None:
            raise OptionError(
                f"{inspection.name} has no report from mlxq convert, so there are no errors to "
                "draw; `mlxq evaluate --plot` compares it with its source"
            )
        plot_layer_errors(inspection.report, inspection.name, plot)
    if json:
        for tensor in inspection.tensors:
            print(dumps(asdict(tensor)))
    else:
        _print_inspection(inspection)
