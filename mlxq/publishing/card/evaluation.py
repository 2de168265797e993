"""Presenting an evaluation on a card: first the figures that users choose by, and then the KL."""

from mlxq.model.memory.macs import macs_for
from mlxq.publishing.card.markdown import literal, plain, table
from mlxq.quality import behaviour
from mlxq.quality.metrics import (
    WHAT_KL_IS,
    Metrics,
    extent,
    has_loss,
    loss_text,
    main_loss,
    replies_text,
    shown,
    split_text,
)
from mlxq.quality.report import Report
from mlxq.runtime import size_text

STOCK = "stock rounding"


def _size_rows(report: Report, models: int) -> list[list[str]]:
    sizes = [report.source_bytes, *[report.output_bytes] * models]
    rows = [["Size", *map(size_text, sizes)]]
    if need := report.usual_memory:
        besides = need["bytes"] - report.output_bytes
        rows.append(
            [f"At {need['context']:,} tokens, runs on", *(macs_for(x + besides) for x in sizes)]
        )
    return rows


def _prediction_rows(models: list[Metrics]) -> list[list[str]]:
    rows = []
    if "top1" in models[0]:
        shares = (shown("top1", x.get("top1")) for x in models)
        rows.append(["Same first choice as the source (top-1)", "100%", *shares])
    if "ppl" in models[0]:
        perplexities = [models[0]["source_ppl"], *(x.get("ppl") for x in models)]
        rows.append(["Perplexity (lower is better)", *(shown("ppl", x) for x in perplexities)])
    return rows


def _probe_rows(models: list[Metrics]) -> list[list[str]]:
    rows = []
    for name, result in models[0].get(behaviour.PROBES_KEY, {}).items():
        if behaviour.NOT_APPLICABLE not in result:
            results = (metrics.get(behaviour.PROBES_KEY, {}).get(name, {}) for metrics in models)
            right = (
                behaviour.right_text(x, "checkpoint") if "count" in x else "-" for x in results
            )
            label = f"{behaviour.what_it_asks(name).capitalize()} ({literal(name)})"
            rows.append([label, behaviour.right_text(result, "source"), *right])
    return rows


def _probe_notes(results: behaviour.ProbeResults) -> list[str]:
    skipped: dict[str, list[str]] = {}
    for name, result in results.items():
        if reason := result.get(behaviour.NOT_APPLICABLE):
            skipped.setdefault(reason, []).append(literal(name))
    notes = [
        f"Not applicable: {', '.join(x)}, since {plain(reason)}." for reason, x in skipped.items()
    ]
    if sum(map(len, skipped.values())) < len(results):
        notes.insert(
            0,
            "The counts are model-written items that greedy decoding gets right. A count is "
            "marked as a loss only if it is lower than the source's by more than chance would "
            "explain.",
        )
    return [" ".join(notes)] if notes else []


def _tasks(results: behaviour.TaskResults) -> list[str]:
    rows = [
        [
            literal(task),
            literal(metric),
            *(behaviour.score_text(x, side) for side in ("source", "checkpoint")),
        ]
        for task, metric, x in behaviour.task_scores(results)
    ]
    if not rows:
        return []
    return [
        "Scores by lm-evaluation-harness, with their standard errors:",
        table(["task", "metric", "source", "this model"], rows),
    ]


def _loss(metrics: Metrics) -> str:
    measure = main_loss(metrics)[0].replace("KL", "KL divergence")
    stock = metrics.get("stock")
    beside = f", where {STOCK} to the same size gives {loss_text(stock)}" if stock else ""
    data = "the publisher's own data" if "data" in metrics else "built-in data"
    lines = [
        f"- {measure}, with its standard error: {loss_text(metrics)}{beside}. "
        f"Measured as by `mlxq evaluate`, on {extent(metrics)} of {data}."
    ]
    if domains := split_text(metrics.get("by_domain", {})):
        lines.append(f"- By domain: {domains}")
    if replies := replies_text(metrics):
        lines.append(f"- On the replies of built-in, model-written conversations: {replies}")
    return "\n".join(lines)


def evaluation_paragraphs(report: Report) -> list[str]:
    """Return the paragraphs on a report's evaluation, if it has one."""
    metrics = report.evaluation
    if not metrics:
        return []
    if not has_loss(metrics):
        return ["**The evaluation gave figures that are not finite.**"]
    models = [metrics, *filter(None, [metrics.get("stock")])]
    headings = ["", "source", "this model", STOCK][: 2 + len(models)]
    rows = [*_size_rows(report, len(models)), *_prediction_rows(models), *_probe_rows(models)]
    return [
        table(headings, rows),
        *_probe_notes(metrics.get(behaviour.PROBES_KEY, {})),
        *_tasks(metrics.get(behaviour.TASKS_KEY, {})),
        *([WHAT_KL_IS] if "kl" in metrics else []),
        _loss(metrics),
    ]
