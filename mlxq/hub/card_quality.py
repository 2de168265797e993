"""What a card says of quality. An upload writes it anew, without the figures of a smoke check."""

import io
import re
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants

from mlxq.hub.markdown import literal, macs_for, table
from mlxq.quality.measures import Figures, check_text, chief_loss, extent, inputs_of
from mlxq.quality.plots import Point, plot_loss_against_size
from mlxq.quality.report import Report
from mlxq.runtime import size_text

PLOT = "mlxq_sizes.png"
_OPEN, _CLOSE = "<!-- mlxq writes what follows -->", "<!-- up to here -->"
_SECTION = re.compile(f"^{_OPEN}$.*?^{_CLOSE}$", re.MULTILINE | re.DOTALL)
_SIZE = re.compile(r"-\d+bit$")
_STOCK = "stock rounding"


def _loss_text(figures: Figures | None) -> str:
    if not _has_loss(figures):
        return "-"
    assert figures
    _, loss, error = chief_loss(figures)
    return f"{loss:.3g}" + (f" ± {error:.2g}" if error is not None else "")


def _has_loss(figures: Figures | None) -> bool:
    return bool(figures) and next(iter((figures or {}).values())) is not None


def _evaluation(figures: Figures) -> list[str]:
    if not _has_loss(figures):
        return ["- **The evaluation gave figures that are not finite.**"]
    measure, stock = chief_loss(figures)[0].replace("KL", "KL divergence"), figures.get("stock")
    beside = f", where {_STOCK} to the same size gives {_loss_text(stock)}" * bool(stock)
    lines = [
        f"- {measure}, with its standard error: {_loss_text(figures)}{beside}. "
        f"Measured as by `mlxq evaluate`, on {extent(figures)} of built-in data."
    ]
    if parts := [f"{k} {x:.3g}" for k, x in figures.get("by_domain", {}).items() if x is not None]:
        lines.append(f"- By domain: {', '.join(parts)}")
    return lines


def _smoke_check(check: Figures, with_figures: bool) -> list[str]:
    verdict = "**found this model badly damaged**" if check["damaged"] else "passed"
    figures = (
        f" ({check_text(check).replace('KL ', 'KL divergence ')}). It only catches a broken model, "
        "and its figures cannot be compared with those of a proper evaluation, such as "
        "`mlxq evaluate`'s."
    )
    lines = [
        f"- Smoke check against the source, on {extent(check)}: {verdict}{figures * with_figures}"
    ]
    if not check.get("source_works", True):
        lines.append("- **The source itself, as read, predicts text little better than chance.**")
    if parts := check.get("unmeasured"):
        names = ", ".join(map(literal, parts))
        lines.append(
            f"- Quantized, and not measured, since {inputs_of(check)} does not reach it: {names}"
        )
    return lines


def _findings(report: Report, public: bool) -> list[str]:
    lines = _evaluation(report.evaluation) if report.evaluation else []
    lines += _smoke_check(report.check, not (public or lines)) if report.check else []
    lines = lines or ["- Not compared with the source end to end"]
    if (tuning := report.distillation) and not public:
        before, after = tuning["kl_before"], tuning["kl_after"]
        lines.append(f"- Distillation took the held-out KL from {before:.3g} to {after:.3g}")
    if report.mean_sqnr_db is not None:
        rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
        lines.append(f"- Mean SQNR of the weights: {report.mean_sqnr_db:.1f} dB, from {rows}")
    if report.verified:
        parts = f", {report.opened_text}" if report.opened else ""
        lines.append(f"- Loaded strictly by stock {report.library} after the conversion{parts}")
    return lines


def _compared(report: Report, public: bool) -> tuple[str, list[Figures | None]]:
    """The figures of each size, all of one kind."""
    sizes = report.sizes or []
    key = "evaluation" if public or any(size["evaluation"] for size in sizes) else "check"
    return key, [size[key] if _has_loss(size[key]) else None for size in sizes]


def _link(size: dict[str, Any], name: str, public: bool) -> str:
    """On the Hub, the sizes are taken to differ only in the ends of their names."""
    if not public:
        return f"[{literal(size['name'])}](../{quote(size['name'])})"
    if not _SIZE.search(name):
        return literal(size["name"])
    repo = f"{_SIZE.sub('', name)}-{size['name'].rpartition('-')[2]}"
    return f"[{literal(repo)}]({constants.ENDPOINT}/{quote(repo)})"


def _sizes(report: Report, name: str, public: bool) -> list[str]:
    if not (sizes := report.sizes):
        return []
    kind, figures = _compared(report, public)
    columns = {
        "model": [_link(size, name, public) for size in sizes],
        "size": [size_text(size["bytes"]) for size in sizes],
        "bits per weight": [f"{size['bpw']:.2f}" for size in sizes],
    }
    if all(size["memory"] for size in sizes):
        needs = [size["memory"][len(size["memory"]) // 2] for size in sizes]
        columns[f"at {needs[0]['context']:,} tokens"] = [macs_for(need["bytes"]) for need in needs]
    measured, notes = next(filter(None, figures), None), []
    if measured:
        columns[chief_loss(measured)[0]] = [*map(_loss_text, figures)]
        rough = "These figures are the smoke check's, and rough. An upload measures them properly."
        notes = [*[rough] * (kind == "check"), f"![Loss against size]({PLOT})"]
    if any(stock := [each and each.get("stock") for each in figures]):
        columns[_STOCK] = [*map(_loss_text, stock)]
    return ["### All sizes", table([*columns], zip(*columns.values(), strict=True)), *notes]


def sizes_plot(report: Report, public: bool) -> bytes | None:
    kind, figures = _compared(report, public)
    measured = [(size, x) for size, x in zip(report.sizes or [], figures, strict=True) if x]
    if not measured:
        return None
    points = [Point("mlxq", size["bpw"], *chief_loss(x)[1:]) for size, x in measured]
    stock = [(size, x["stock"]) for size, x in measured if _has_loss(x.get("stock"))]
    points += [Point(_STOCK, size["bpw"], *chief_loss(x)[1:]) for size, x in stock]
    title = report.source.rpartition("/")[2] + " (smoke check)" * (kind == "check")
    plot_loss_against_size(points, chief_loss(measured[0][1])[0], title, picture := io.BytesIO())
    return picture.getvalue()


def quality_section(report: Report, name: str, public: bool) -> str:
    """`name` is the checkpoint's repo, or else its folder."""
    return "\n\n".join(
        [_OPEN, "\n".join(_findings(report, public)), *_sizes(report, name, public), _CLOSE]
    )


def for_the_hub(card: str, report: Report, repo_id: str) -> str:
    """Whatever its author has written around that section stays."""
    return _SECTION.sub(lambda _: quality_section(report, repo_id, public=True), card, count=1)
