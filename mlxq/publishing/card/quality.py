"""A card's quality section. An upload rewrites it without the smoke check's figures."""

import io
from urllib.parse import quote

from huggingface_hub import constants

from mlxq.model.memory.macs import macs_for
from mlxq.publishing.card.evaluation import STOCK, evaluation_paragraphs
from mlxq.publishing.card.markdown import literal, table
from mlxq.quality.behaviour import tool_call_verdict
from mlxq.quality.metrics import (
    WHAT_KL_IS,
    Metrics,
    check_text,
    extent,
    has_loss,
    inputs_of,
    loss_text,
    main_loss,
)
from mlxq.quality.plots import Point, plot_loss_against_size
from mlxq.quality.report import Report
from mlxq.runtime import size_text
from mlxq.storage.formats.source import REPORT

PLOT = "mlxq_sizes.png"

# The repo of each size that is on the Hub, by the size's name.
Links = dict[str, str]


def _smoke_check(check: Metrics, with_figures: bool) -> list[str]:
    verdict = "**found this model badly damaged**" if check["damaged"] else "passed"
    if with_figures:
        verdict += (
            f" ({check_text(check).replace('KL ', 'KL divergence ')}). It only catches a broken "
            "model, and its figures cannot be compared with those of a proper evaluation, such as "
            "`mlxq evaluate`'s."
        )
        if "kl" in check:
            verdict += f" {WHAT_KL_IS}"
    lines = [f"- Smoke check against the source, on {extent(check)}: {verdict}"]
    if call := tool_call_verdict(check):
        lines.append(f"- The smoke check's tool call: {call}")
    if not check.get("source_works", True):
        lines.append("- **The source itself, as read, predicts text little better than chance.**")
    if parts := check.get("unmeasured"):
        names = ", ".join(map(literal, parts))
        lines.append(
            f"- Quantized, and not measured, since {inputs_of(check)} does not reach it: {names}"
        )
    return lines


def _findings(report: Report, public: bool) -> list[str]:
    lines = []
    if report.check:
        lines += _smoke_check(report.check, with_figures=not (public or report.evaluation))
    elif not report.evaluation:
        lines.append("- Not compared with the source end to end")
    tuning = report.distillation
    if tuning and not public:
        before = tuning["kl_before"]
        after = tuning["kl_after"]
        lines.append(f"- Distillation took the held-out KL from {before:.3g} to {after:.3g}")
    if report.mean_sqnr_db is not None:
        rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
        lines.append(f"- Mean SQNR of the weights: {report.mean_sqnr_db:.1f} dB, from {rows}")
    if report.verified:
        parts = f", {report.opened_text}" if report.opened else ""
        lines.append(f"- Loaded strictly by stock {report.library} after the conversion{parts}")
    return lines


def _compared(report: Report, public: bool) -> tuple[str, list[Metrics | None]]:
    """Return the kind of metrics that the sizes are compared by, and each size's metrics."""
    sizes = report.sizes or []
    key = "evaluation" if public or any(size["evaluation"] for size in sizes) else "check"
    return key, [size[key] if has_loss(size[key]) else None for size in sizes]


def _link(name: str, links: Links | None) -> str:
    if links is None:
        return f"[{literal(name)}](../{quote(name)})"
    if name not in links:
        return literal(name)
    return f"[{literal(links[name])}]({constants.ENDPOINT}/{quote(links[name])})"


def _sizes(report: Report, links: Links | None) -> list[str]:
    sizes = report.sizes
    if not sizes:
        return []
    kind, metrics = _compared(report, public=links is not None)
    columns = {
        "model": [_link(size["name"], links) for size in sizes],
        "size": [size_text(size["bytes"]) for size in sizes],
        "bits per weight": [f"{size['bpw']:.2f}" for size in sizes],
    }
    if all(size.get("read_bytes") for size in sizes):
        columns["read for each token"] = [size_text(size["read_bytes"]) for size in sizes]
    needs = [{x["context"]: x["bytes"] for x in size["memory"] or ()} for size in sizes]
    if contexts := sorted(set(needs[0]).intersection(*needs)):
        context = contexts[len(contexts) // 2]
        columns[f"at {context:,} tokens"] = [macs_for(need[context]) for need in needs]
    measured = next(filter(None, metrics), None)
    notes = []
    if measured:
        columns[main_loss(measured)[0]] = [*map(loss_text, metrics)]
        if kind == "check":
            notes.append(
                "These are rough figures from the smoke check. An upload measures them properly."
            )
        notes.append(f"![Loss against size]({PLOT})")
    stock = [each and each.get("stock") for each in metrics]
    if any(stock):
        columns[STOCK] = [*map(loss_text, stock)]
    return ["### All sizes", table([*columns], zip(*columns.values(), strict=True)), *notes]


def sizes_plot(report: Report, public: bool) -> bytes | None:
    kind, metrics = _compared(report, public)
    measured = [(size, x) for size, x in zip(report.sizes or [], metrics, strict=True) if x]
    if not measured:
        return None
    points = [Point("mlxq", size["bpw"], *main_loss(x)[1:]) for size, x in measured]
    stock = [(size, x["stock"]) for size, x in measured if has_loss(x.get("stock"))]
    points += [Point(STOCK, size["bpw"], *main_loss(x)[1:]) for size, x in stock]
    title = report.source.rpartition("/")[2]
    if kind == "check":
        title += " (smoke check)"
    image = io.BytesIO()
    plot_loss_against_size(points, main_loss(measured[0][1])[0], title, image)
    return image.getvalue()


def quality_section(report: Report, links: Links | None = None) -> str:
    """Return the section for a folder or, with `links`, for the Hub."""
    findings = "\n".join(_findings(report, public=links is not None))
    paragraphs = [*evaluation_paragraphs(report), findings, *_sizes(report, links)]
    pointer = f"`{REPORT}` has the figures for each layer."
    return "\n\n".join(["## Quality", *filter(None, paragraphs), pointer])
