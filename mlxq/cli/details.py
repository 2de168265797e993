"""The tables and lines that `mlxq convert` adds with `--verbose`."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mlxq.cli.terminal import number, print_lines, print_table
from mlxq.quality.report import LayerReport, Report
from mlxq.runtime import size_text


def grouped(names: Iterable[str]) -> list[str]:
    """Show names that differ only in their numbers as one: `layers.*.mlp (30)`."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)].append(name)
    return [", ".join(same) if len(same) < 3 else f"{k} ({len(same)})" for k, same in alike.items()]


def _print_layers(layers: list[LayerReport]) -> None:
    rows = []
    for x in layers:
        errors = [number(error, ".2e") for error in (x.mse, x.rmse, x.max_error)]
        ratios = [number(ratio, ".1f") for ratio in (x.sqnr_db, x.weighted_sqnr_db)]
        rows.append([x.path, x.scheme, size_text(x.bytes), *errors, *ratios])
    headings = ["layer", "scheme", "size", "MSE", "RMSE", "max error", "SQNR dB", "weighted"]
    print_table(headings, rows, text_columns=2)


def print_schemes(report: Report) -> None:
    groups = defaultdict(list)
    for layer in report.layers:
        groups[layer.scheme, layer.reason].append(layer.path)
    rows = [[s, "\n".join(grouped(p)), why or "the default"] for (s, why), p in groups.items()]
    print_table(["scheme", "layers", "why"], rows, text_columns=3)


def _lines_on_the_work(report: Report) -> dict[str, str]:
    lines = {
        "Settings": ", ".join(f"{key} {value}" for key, value in report.settings.items()),
        "Weights": f"{report.output_bytes} bytes",
    }
    if report.dropped:
        lines["Dropped"] = ", ".join(report.dropped)
    if report.mean_sqnr_db is not None:
        rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
        lines["Mean SQNR"] = f"{report.mean_sqnr_db:.1f} dB; the errors are from {rows}"
    if verified := report.verified:
        sides = " and ".join(f"{n} tensors of the {side}" for side, n in verified.items() if n)
        loads = f"stock {report.library} loads it strictly, {report.opened_text}"
        lines["Verified"] = f"{loads}, and agrees on {sides}"
    return lines | {"Made with": report.versions_text, "Made by": report.arguments_text}


def print_details(report: Report) -> None:
    _print_layers(report.layers)
    print()
    print_schemes(report)
    print()
    print_lines(_lines_on_the_work(report), unbroken=["Made by"])
    print()
