"""What `mlxq convert` prints at its end."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from mlxq.cli.terminal import number, print_table
from mlxq.cli.upload import print_plan
from mlxq.methods.table import METHODS, RTN
from mlxq.model.memory.macs import mac_text, smallest_mac
from mlxq.quality import behaviour
from mlxq.quality.metrics import (
    WHAT_KL_IS,
    check_text,
    extent,
    has_loss,
    loss_text,
    main_loss,
    replies_text,
    shown,
)
from mlxq.quality.report import LayerReport, Report
from mlxq.runtime import size_text
from mlxq.runtime.commands import command_line


def _mac(needed: int) -> str:
    memory = smallest_mac(needed)
    return mac_text(memory) if memory else "none"


def print_sizes(reports: Sequence[Report]) -> None:
    """Print the table of sizes. For a model without a KV cache, only the weights count."""
    contexts = [f"{need['context']:,}" for need in reports[0].memory or ()]
    rows = []
    for report in reports:
        needs = [need["bytes"] for need in report.memory or ()]
        macs = " / ".join(map(_mac, needs or [report.output_bytes]))
        name = report.output.name if report.output else ""
        size = [size_text(report.output_bytes), f"{report.bits_per_weight:.2f}"]
        rows.append([name, *size, *map(size_text, needs), macs])
    memory = [f"memory at {context}" for context in contexts]
    print_table(["checkpoint", "size", "bits/weight", *memory, "smallest Mac"], rows)
    if contexts:
        print("The memory and the smallest Mac are predicted for each context, in tokens.")


_LEAST_LABEL_WIDTH = 10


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


def _command_to_try(report: Report, source: str, trusted: bool) -> str:
    output = str(report.output)
    operands = {"generate": [output, "--prompt", "Hello"], "evaluate": [source, output]}
    arguments = operands.get(report.command, [output])
    if trusted and report.command in operands:
        arguments.append("--trust-remote-code")
    return command_line(report.command, *arguments)


def _evaluation_lines(metrics: dict[str, Any]) -> dict[str, str]:
    lines = {}
    stock = metrics.get("stock", {})
    if "top1" in metrics:
        beside = f", where stock rounding has {shown('top1', stock['top1'])}" if stock else ""
        lines["Top-1"] = f"{shown('top1', metrics['top1'])} agreement with the source{beside}"
    if "ppl" in metrics:
        beside = f", and stock rounding {shown('ppl', stock['ppl'])}" if stock else ""
        source = shown("ppl", metrics["source_ppl"])
        lines["Perplexity"] = (
            f"{shown('ppl', metrics['ppl'])}, where the source has {source}{beside}"
        )
    if replies := replies_text(metrics):
        lines["Replies"] = f"KL on {replies}"
    if probes := metrics.get(behaviour.PROBES_KEY):
        lines["Probes"] = behaviour.probes_text(probes)
    if tasks := metrics.get(behaviour.TASKS_KEY):
        lines["Tasks"] = "; ".join(
            f"{task} {metric} {behaviour.score_text(x, 'checkpoint')} "
            f"(source {behaviour.score_text(x, 'source')})"
            for task, metric, x in behaviour.task_scores(tasks)
        )
    if has_loss(metrics):
        lines["Evaluated"] = f"{main_loss(metrics)[0]} {loss_text(metrics)}, on {extent(metrics)}"
    return lines


def _lines_to_choose_by(report: Report) -> dict[str, str]:
    lines = {
        "Size": f"{size_text(report.source_bytes)} -> {size_text(report.output_bytes)} "
        f"({report.output_bytes} bytes), compression ratio {report.compression_ratio:.2f}, "
        f"{report.bits_per_weight:.3f} bits per weight",
        "Runs on": report.macs_text,
    }
    if report.context_limit:
        lines["Context"] = report.context_limit.limit_text(report.library)
    if report.fit:
        lines["Memory"] = str(report.fit)
    if report.evaluation:
        lines |= _evaluation_lines(report.evaluation)
    if check := report.check:
        verdict = ": BADLY DAMAGED" if check["damaged"] else ""
        if not check.get("source_works", True):
            verdict += "; THE SOURCE DOES NOT WORK"
        lines["Check"] = f"{check_text(check)} in a smoke check on {extent(check)}{verdict}"
        if call := behaviour.tool_call_verdict(check):
            lines["Tool call"] = call
        if "kl" in check:
            lines["Meaning"] = (
                f"Top-1 is how often it picks the same next token as its source. {WHAT_KL_IS}"
            )
    if report.budget_command:
        lines["Head"] = (
            f"{report.head_share:.0%} of that loss is in the output head. At the same size, a "
            "budget gives it more bits and loses less:"
        )
        lines["Instead"] = report.budget_command
    if report.best_command:
        lines["Best"] = f"for the least loss at this size, in up to hours: {report.best_command}"
    return lines


def _lines_on_the_work(report: Report, verbose: bool, rows: str) -> dict[str, str]:
    lines = {
        "Settings": ", ".join(f"{key} {value}" for key, value in report.settings.items()),
        "Layers": f"{report.layers_quantized} quantized, {report.layers_kept} kept as float; "
        "norms, biases and other small tensors stay float",
    }
    if report.dropped:
        lines["Dropped"] = ", ".join(report.dropped if verbose else _grouped(report.dropped))
    if report.mean_sqnr_db is not None:
        lines["Mean SQNR"] = f"{report.mean_sqnr_db:.1f} dB, from {rows}"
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
    return lines


def _print_lines(lines: dict[str, str]) -> None:
    labels = [f"{label}:" for label in lines]
    width = max(_LEAST_LABEL_WIDTH, *map(len, labels))
    for label, text in zip(labels, lines.values(), strict=True):
        print(label.ljust(width), text)


def print_report(
    report: Report, source: str, is_dry_run: bool, is_trusted: bool, verbose: bool
) -> None:
    _print_lines(_lines_to_choose_by(report))
    print()
    if is_dry_run or any(layer.reason for layer in report.layers):
        _print_schemes(report)
        print()
    rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
    if layers := report.layers if verbose else report.worst_layers():
        if report.errors_from:
            print(f"{'All' if verbose else 'Worst'} layers, with errors from {rows}:")
        _print_layers(layers)
        print()
    lines = _lines_on_the_work(report, verbose, rows)
    if is_dry_run:
        lines["Dry run"] = f"nothing was written to {report.output}"
    else:
        lines["Made with"] = report.versions_text
        lines["Made by"] = report.arguments_text
        lines["Output"] = str(report.output)
        lines["Try it"] = _command_to_try(report, source, is_trusted)
    if report.url:
        lines["Uploaded"] = report.url
    _print_lines(lines)
    if is_dry_run and report.upload:
        print()
        print_plan(report.upload)


def print_planned_sizes(reports: list[Report]) -> None:
    print_sizes(reports)
    _print_lines({"Dry run": "nothing was written"})
    for report in reports:
        if report.upload:
            print()
            print_plan(report.upload)
