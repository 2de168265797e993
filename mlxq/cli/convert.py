"""`mlxq convert`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mlxq.api.convert import convert_model
from mlxq.cli.commands import budget_command, command_to_try
from mlxq.cli.terminal import TerminalProgress, number, print_table
from mlxq.cli.upload import print_how_to_open, print_plan
from mlxq.methods.table import METHODS, RTN
from mlxq.quality.metrics import check_text, extent, main_metric
from mlxq.quality.report import LayerReport, Report
from mlxq.runtime import OptionError, size_text


def _grouped(names: Iterable[str]) -> list[str]:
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


def _print_schemes(report: Report) -> None:
    groups = defaultdict(list)
    for layer in report.layers:
        groups[layer.scheme, layer.reason].append(layer.path)
    rows = [[s, "\n".join(_grouped(p)), why or "the default"] for (s, why), p in groups.items()]
    print_table(["scheme", "layers", "why"], rows, text_columns=3)


def _print_report(report: Report, source: str, options: dict[str, Any], verbose: bool) -> None:
    dry_run = options["dry_run"]
    if dry_run or any(layer.reason for layer in report.layers):
        _print_schemes(report)
        print()
    rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
    if layers := report.layers if verbose else report.worst_layers():
        if report.errors_from:
            print(f"{'All' if verbose else 'Worst'} layers, with errors from {rows}:")
        _print_layers(layers)
        print()
    lines = {
        "Size": f"{size_text(report.source_bytes)} -> {size_text(report.output_bytes)} "
        f"({report.output_bytes} bytes), compression ratio {report.compression_ratio:.2f}, "
        f"{report.bits_per_weight:.3f} bits per weight",
        "Settings": ", ".join(f"{key} {value}" for key, value in report.settings.items()),
        "Layers": f"{report.layers_quantized} quantized, {report.layers_kept} kept as float; "
        "norms, biases and the like stay float, having no quantized form",
    }
    if report.fit:
        lines["Memory"] = str(report.fit)
    if report.dropped:
        lines["Dropped"] = ", ".join(report.dropped if verbose else _grouped(report.dropped))
    if report.mean_sqnr_db is not None:
        lines["Mean SQNR"] = f"{report.mean_sqnr_db:.1f} dB, from {rows}"
    if check := report.check:
        verdict = ": BADLY DAMAGED" if check["damaged"] else ""
        if not check.get("source_works", True):
            verdict += "; THE SOURCE DOES NOT WORK"
        scope = f"in a smoke check on {extent(check)}"
        lines["Check"] = f"{check_text(check)} {scope}{verdict}"
    if better := budget_command(report, source, options):
        lines["Head"] = (
            f"{report.head_share:.0%} of that loss is in the output head. At the same size, a "
            "budget gives it more bits and loses less:"
        )
        lines["Instead"] = better
    if metrics := report.evaluation:
        lines["Evaluated"] = f"{check_text(main_metric(metrics))} on {extent(metrics)}"
    if verified := report.verified:
        sides = " and ".join(f"{n} tensors of the {side}" for side, n in verified.items() if n)
        loads = f"stock {report.library} loads it strictly, {report.opened_text}"
        lines["Verified"] = f"{loads}, and agrees on {sides}"
    if tuning := report.distillation:
        lines["Distilled"] = f"held-out KL {tuning['kl_before']:.3g} -> {tuning['kl_after']:.3g}"
    if counts := report.layers_by_rank:
        method = METHODS.get(report.settings.get("method", ""), RTN)
        what = "its rows of " if method.sequential else ""
        shares = (f"rank {rank} solved {what}{n} layers" for rank, n in enumerate(counts))
        lines["Ranks"] = ", ".join(shares)
    if dry_run:
        lines["Dry run"] = f"nothing was written to {report.output}"
    else:
        lines["Output"] = str(report.output)
        lines["Try it"] = command_to_try(report, source, options["trust_remote_code"])
    if report.url:
        lines["Uploaded"] = report.url
    for label, text in lines.items():
        print(f"{label + ':':<11}{text}")
    if dry_run and report.upload:
        print()
        print_plan(report.upload)


def run(
    progress: TerminalProgress,
    source: str | None,
    hf_path: str | None,
    quantize: bool,
    verbose: bool,
    **options: Any,
) -> None:
    sources = {name for name in (source, hf_path) if name is not None}
    if len(sources) != 1:
        raise OptionError("give one source: a folder or a Hub id; see `mlxq convert --help`")
    if quantize and options["dequantize"]:
        raise OptionError("--quantize cannot be combined with --dequantize")
    source = sources.pop()
    result = convert_model(source, progress=progress, distributed=True, **options)
    progress.finish()
    reports = result if isinstance(result, list) else [result]
    for place, report in enumerate(reports):
        if report.output:
            if place:
                print()
            _print_report(report, source, options, verbose)
    if not options["dry_run"]:
        print_how_to_open([report.upload for report in reports if report.upload])
