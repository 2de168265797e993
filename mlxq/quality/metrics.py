"""How the figures of any task are shown. One that is not listed goes by its own name."""

from typing import Any

Metrics = dict[str, Any]
# A key -> its heading, and its format.
_MEASURES = {
    "bpw": ("bits/weight", ".3f"),
    "kl": ("KL", ".4g"),
    "kl_stderr": ("± error", ".2g"),
    "kl_p99": ("KL p99", ".3g"),
    "top1": ("top-1", ".1%"),
    "ppl": ("perplexity", ".2f"),
    "source_ppl": ("source's", ".2f"),
    "text_kl": ("KL on text", ".4g"),
    "image_kl": ("KL on pictures", ".4g"),
    "tau": ("rank agreement", ".4f"),
    "tau_stderr": ("± error", ".2g"),
    "score_error": ("score error", ".3g"),
    "source_spread": ("source's spread", ".3g"),
    "cosine": ("cosine", ".5f"),
    "cosine_stderr": ("± error", ".2g"),
    "cosine_min": ("least cosine", ".5f"),
}
# Those for which 1 is the best.
_SIMILARITIES = {"cosine", "tau"}
# What was scored, where that is not just windows of text.
COUNTS = ("pictures", "clips", "queries")
# Figures that are a KL for each of several parts, and their headings.
SPLITS = {"by_domain": "KL by domain", "by_position": "KL by position"}


def heading(key: str) -> str:
    return _MEASURES.get(key, (key,))[0]


def shown(key: str, value: float | None) -> str:
    return "-" if value is None else format(value, _MEASURES.get(key, (key, ".4g"))[1])


def extent(metrics: Metrics) -> str:
    """What these figures were measured on."""
    counted = [f"{metrics[key]} {key}" for key in COUNTS if key in metrics]
    if "tokens" in metrics:
        return " with ".join([f"{metrics['tokens']} tokens", *counted])
    text = f"{metrics['windows']} windows of {metrics['length']} tokens"
    return " and ".join([text] * (not counted or "text_kl" in metrics) + counted)


def inputs_of(metrics: Metrics) -> str:
    return "text with pictures" if "pictures" in metrics else "text alone"


def check_text(check: Metrics) -> str:
    """A smoke check's figures of the result."""
    own = (key for key, x in check.items() if isinstance(x, float) and not key.startswith("source"))
    return ", ".join(f"{heading(key)} {shown(key, check[key])}" for key in own)


def has_loss(metrics: Metrics | None) -> bool:
    """Whether there are figures, with a first one that was finite."""
    return next(iter((metrics or {}).values()), None) is not None


def main_loss(metrics: Metrics) -> tuple[str, float, float | None]:
    """The first figure as a loss: its name, its value and its standard error."""
    key, value = next(iter(metrics.items()))
    if key in _SIMILARITIES:
        return f"1 - {heading(key)} with the source", 1 - value, metrics.get(f"{key}_stderr")
    return f"{heading(key)} from the source", value, metrics.get(f"{key}_stderr")


def main_metric(metrics: Metrics) -> Metrics:
    """The first figure, and its standard error."""
    key = next(iter(metrics))
    return {name: metrics[name] for name in (key, f"{key}_stderr") if name in metrics}
