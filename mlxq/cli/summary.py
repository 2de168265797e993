"""What `mlxq convert` prints at its end. It has to fit a terminal of 80 by 24."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from json import dumps
from typing import Any

from mlxq.cli.details import grouped, print_details, print_schemes
from mlxq.cli.next_steps import next_steps, short_path
from mlxq.cli.terminal import print_lines, print_table
from mlxq.cli.upload import print_plan
from mlxq.methods.table import METHODS, RTN
from mlxq.model.memory.macs import mac_text, smallest_mac
from mlxq.quality import behaviour
from mlxq.quality.metrics import (
    check_text,
    extent,
    has_loss,
    heading,
    loss_text,
    main_loss,
    replies_text,
    shown,
)
from mlxq.quality.report import Report, figure
from mlxq.runtime import size_text, some_of
from mlxq.storage.formats.families import SIZE_SUFFIX

_COMMANDS = ("Try it", "Serve it", "Instead", "Best", "Output", "Uploaded")
_WHAT_THEY_MEAN = "KL is 0 for an exact copy, and 1 for a badly damaged model"


def _mac(needed: int) -> str:
    memory = smallest_mac(needed)
    return mac_text(memory) if memory else "none"


def _evaluation_lines(metrics: dict[str, Any]) -> dict[str, str]:
    lines = {}
    stock = metrics.get("stock", {})
    if has_loss(metrics):
        beside = f" (stock rounding: {loss_text(stock)})" if stock else ""
        lines["Evaluated"] = f"{main_loss(metrics)[0]} {loss_text(metrics)}{beside}"
    for key, label in (("top1", "Top-1"), ("ppl", "Perplexity")):
        if key in metrics:
            others = {"source": metrics.get(f"source_{key}"), "stock rounding": stock.get(key)}
            beside = ", ".join(f"{name}: {shown(key, x)}" for name, x in others.items() if x)
            lines[label] = shown(key, metrics[key]) + (f" ({beside})" if beside else "")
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
    return lines


def _check_lines(check: dict[str, Any]) -> dict[str, str]:
    verdict = ": BADLY DAMAGED" if check["damaged"] else ""
    if not check.get("source_works", True):
        verdict += "; THE SOURCE DOES NOT WORK"
    lines = {"Check": f"{check_text(check)} in a smoke check on {extent(check)}{verdict}"}
    if "kl" in check:
        lines["Meaning"] = _WHAT_THEY_MEAN
    if call := behaviour.tool_call_verdict(check):
        lines["Tool call"] = call
    return lines


def _size_lines(report: Report) -> dict[str, str]:
    sizes = f"{size_text(report.source_bytes)} -> {size_text(report.output_bytes)}"
    schemes = Counter(layer.scheme for layer in report.layers if layer.quantized)
    kinds = f"; {some_of([kind for kind, _ in schemes.most_common()], 2)}" if schemes else ""
    lines = {
        "Size": f"{sizes}, compression ratio {report.compression_ratio:.2f}, "
        f"{report.bits_per_weight:.2f} bits per weight",
        "Layers": f"{report.layers_quantized} quantized, {report.layers_kept} kept as float{kinds}",
        "Runs on": report.macs_text,
    }
    if report.context_limit:
        lines["Context"] = report.context_limit.limit_text(report.library)
    if report.fit:
        lines["Memory"] = str(report.fit)
    if report.dropped:
        lines["Dropped"] = some_of(grouped(report.dropped), 1)
    if report.verified and not report.opened:
        lines["Verified"] = f"stock {report.library} loads it, {report.opened_text}"
    if counts := report.layers_by_rank:
        method = METHODS.get(report.settings.get("method", ""), RTN)
        what = "its rows of " if method.sequential else ""
        shares = (f"rank {rank} solved {what}{n} layers" for rank, n in enumerate(counts))
        lines["Ranks"] = ", ".join(shares)
    return lines


def _quality_lines(report: Report) -> dict[str, str]:
    lines = _evaluation_lines(report.evaluation) if report.evaluation else {}
    if report.check and (report.is_damaged or not report.evaluation):
        lines |= _check_lines(report.check)
    if tuning := report.distillation:
        lines["Distilled"] = f"held-out KL {tuning['kl_before']:.3g} -> {tuning['kl_after']:.3g}"
    if report.url:  # It is too late for advice.
        return lines
    if report.budget_command:
        lines["Head"] = f"causes {report.head_share:.0%} of that loss; a budget gives it more bits"
        lines["Instead"] = report.budget_command
    if report.best_command:
        lines["Less loss"] = "--best loses the least at this size, but can take hours"
        lines["Best"] = report.best_command
    return lines


def _size_columns(reports: Sequence[Report]) -> dict[str, list[str]]:
    columns = {
        "size": [size_text(report.output_bytes) for report in reports],
        "bits": [f"{report.bits_per_weight:.2f}" for report in reports],
    }
    if reports[0].read_bytes:
        columns["read/token"] = [size_text(report.read_bytes or 0) for report in reports]
    return columns


def _needs(reports: Sequence[Report]) -> dict[int, list[int]]:
    """Return each size's memory, at the context lengths that all of them have a figure for."""
    needs = [{x["context"]: x["bytes"] for x in report.memory or ()} for report in reports]
    contexts = sorted(set(needs[0]).intersection(*needs))
    return {context: [need[context] for need in needs] for context in contexts}


def _name(report: Report) -> str:
    return report.output.name if report.output else ""


def _print_columns(columns: dict[str, list[str]], notes: Sequence[str]) -> None:
    print_table([*columns], zip(*columns.values(), strict=True))
    print(*notes, sep="\n")


def _print_sizes(reports: Sequence[Report]) -> None:
    """Print one row for each size. For a model without a KV cache, only the weights count."""
    columns = {"checkpoint": list(map(_name, reports)), **_size_columns(reports)}
    is_evaluated = all(report.evaluation for report in reports)
    metrics = [(x.evaluation if is_evaluated else x.check) or {} for x in reports]
    notes = []
    if measured := next(filter(None, metrics), None):
        key = next(iter(measured))
        columns[heading(key)] = [shown(key, x.get(key)) for x in metrics]
        kind = "an evaluation" if is_evaluated else "a smoke check"
        notes.append(f"{heading(key)} is from {kind} on {extent(measured)}.")
    needs = _needs(reports)
    usual = (reports[0].usual_memory or {}).get("context")
    context = usual if usual in needs else min(needs, default=None)
    needed = needs[context] if context else [report.output_bytes for report in reports]
    columns["Mac"] = list(map(_mac, needed))
    if context:
        notes.append(f"The Mac is the smallest that runs it with a context of {context:,} tokens.")
    notes += (f"{_name(report)} is BADLY DAMAGED." for report in reports if report.is_damaged)
    _print_columns(columns, notes)


def _print_planned_sizes(reports: Sequence[Report]) -> None:
    """Leave the model's name out of the rows, to make room for the memory."""
    model = SIZE_SUFFIX.sub("-", _name(reports[0]))
    columns = {"": [_name(x).removeprefix(model) for x in reports], **_size_columns(reports)}
    needs = _needs(reports)
    columns |= {f"{context:,}": list(map(size_text, x)) for context, x in needs.items()}
    by_size = zip(*needs.values(), strict=True) if needs else ([x.output_bytes] for x in reports)
    columns["Mac"] = ["/".join(map(_mac, x)).replace(" GB/", "/") for x in by_size]
    notes = ["The memory and the smallest Mac are predicted for each context, in tokens."]
    _print_columns(columns, notes if needs else ["The Mac is the smallest that holds the weights."])


def _cost_lines(report: Report) -> dict[str, str]:
    if not (costs := report.costs):
        return {}
    download, scratch = (
        size_text(x) if x else "none" for x in (costs.download_bytes, costs.scratch_bytes)
    )
    return {
        "Download": download,
        "Needs": f"about {size_text(costs.memory_bytes)} of memory while it converts",
        "Scratch": f"{scratch} on disk, besides the result" if costs.scratch_bytes else scratch,
    }


def print_dry_run(reports: Sequence[Report], verbose: bool) -> None:
    first = reports[0]
    for report in reports if verbose else ():
        print_details(report)
    lines = {}
    if len(reports) > 1:
        _print_planned_sizes(reports)
        print()
    else:
        if not verbose:
            print_schemes(first)
            print()
        lines = _size_lines(first)
        lines["Size"] += f" ({first.output_bytes} bytes)"
        if first.read_bytes:
            lines["Speed"] = f"each generated token reads {size_text(first.read_bytes)} of weights"
    where = f" to {short_path(first.output)}" if first.output and len(reports) == 1 else ""
    print_lines(lines | _cost_lines(first) | {"Dry run": f"nothing was written{where}"})
    for report in reports:
        if report.upload:
            print()
            print_plan(report.upload)


def print_summary(reports: Sequence[Report], source: str, trusted: bool, verbose: bool) -> None:
    first = reports[0]
    assert first.output
    for report in reports if verbose else ():
        print_details(report)
    if len(reports) > 1:
        _print_sizes(reports)
        lines = {"Output": short_path(first.output.parent)}
    else:
        print_lines(_size_lines(first) | _quality_lines(first), _COMMANDS)
        lines = {"Output": short_path(first.output)}
    if urls := [report.url for report in reports if report.url]:
        lines["Uploaded"] = f"\n{'':11}".join(urls)
    print()
    print_lines(lines | next_steps(first, source, trusted), _COMMANDS)


def print_json(reports: Sequence[Report]) -> None:
    plain = ("bits_per_weight", "output_bytes", "parameters", "read_bytes", "settings", "memory")
    results = ("check", "evaluation", "url", "was_finished", "warnings")
    for report in reports:
        row = {"output": str(report.output)} | {x: getattr(report, x) for x in (*plain, *results)}
        row |= {
            "fit": report.fit and asdict(report.fit),
            "costs": report.costs and asdict(report.costs),
        }
        print(dumps(figure(row, digits=7), default=str))
