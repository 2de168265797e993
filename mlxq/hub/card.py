"""The model card of a converted checkpoint."""

import json
import re
from collections import Counter
from typing import Any

import yaml

from mlxq.formats.folder import Folder
from mlxq.formats.source import REPORT, Source
from mlxq.formats.text import read_text
from mlxq.quality.measures import check_text, extent, inputs_of
from mlxq.quality.report import Report
from mlxq.runtime import Progress, SourceError, size_text
from mlxq.tasks.task import Task

CARD = "README.md"
_KEPT = ("license", "license_name", "license_link", "language", "tags", "pipeline_tag")
_MAX_FRONT_MATTER = 1_000_000
_MODEL_LINE = re.compile(r'^MODEL = ".*"$', re.MULTILINE)


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(x, str) and x not in ("null", "~") for x in items)


def source_metadata(source: Source, progress: Progress) -> dict[str, Any]:
    """What carries over from the source's own card."""
    stated = {key: value for key, value in source.stated_metadata.items() if _is_text(value)}
    return stated | (_card_metadata(source.folder, progress) if source.owns_folder else {})


def _card_metadata(folder: Folder, progress: Progress) -> dict[str, Any]:
    if CARD not in folder.names:
        return {}
    too_large = SourceError(f"its metadata is over the limit of {size_text(_MAX_FRONT_MATTER)}")
    try:
        found = re.match(r"\s*---[ \t]*\n(.*?)\n---", read_text(folder.path(CARD)), re.DOTALL)
        if found and len(found[1]) > _MAX_FRONT_MATTER:
            raise too_large
        # BaseLoader keeps every value a string: to the others, the language `no` is False.
        data = yaml.load(found[1], yaml.BaseLoader) if found else None
        kept = {k: data[k] for k in _KEPT if isinstance(data, dict) and _is_text(data.get(k))}
        # An alias repeats a value of any length for a few bytes.
        texts = (text for x in kept.values() for text in ([x] if isinstance(x, str) else x))
        if sum(map(len, texts)) > _MAX_FRONT_MATTER:
            raise too_large
    except (SourceError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        progress.warn(f"The source's README.md is unreadable, so the card has no licence: {cause}")
        return {}
    return kept


def _literal(text: object) -> str:
    """A code span, in which nothing is Markdown or HTML."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def with_model_name(card: str, name: str) -> str:
    """The card with its usage snippet loading `name`."""
    return _MODEL_LINE.sub(lambda _: f"MODEL = {json.dumps(name)}", card, count=1)


def _smoke_check(check: dict[str, Any]) -> list[str]:
    figures = check_text(check).replace("KL ", "KL divergence ")
    verdict = "**found this model badly damaged**" if check["damaged"] else "passed"
    lines = [
        f"- Smoke check against the source, on {extent(check)}: {verdict} ({figures}). It "
        "only catches a broken model, and its figures cannot be compared with those of a proper "
        "evaluation, such as `mlxq evaluate`'s."
    ]
    if not check.get("source_works", True):
        lines.append("- **The source itself, as read, predicts text little better than chance.**")
    if parts := check.get("unmeasured"):
        names = ", ".join(map(_literal, parts))
        lines.append(
            f"- Quantized, and not measured, since {inputs_of(check)} does not reach it: {names}"
        )
    return lines


def _quality(report: Report) -> list[str]:
    lines = _smoke_check(check) if (check := report.check) else []
    if tuning := report.distillation:
        before, after = tuning["kl_before"], tuning["kl_after"]
        lines.append(f"- Distillation took the held-out KL from {before:.3g} to {after:.3g}")
    if report.mean_sqnr_db is not None:
        rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
        lines.append(f"- Mean SQNR of the weights: {report.mean_sqnr_db:.1f} dB, from {rows}")
    if report.verified:
        lines.append(f"- Loaded strictly by stock {report.library} after the conversion")
    return lines if check else [*lines, "- Not compared with the source end to end"]


def _draft(report: Report) -> list[str]:
    texts = {
        "inside": "The checkpoint holds its draft head: give mlx-vlm this same model as "
        "`--draft-model`. Use an up-to-date loader: older ones take a Qwen with `mtp.*` tensors "
        "for an unconverted one, and shift its norms a second time.",
        "beside": "Its draft head, for mlx-vlm's `--draft-model`, is a model of its own, with "
        "`-mtp` after this one's name.",
    }
    place = report.settings.get("draft")
    return [f"## Speculative decoding\n\n{texts[place]}"] if place in texts else []


def model_card(
    report: Report, name: str, usage: str, inherited: dict[str, Any], base_model: str | None
) -> str:
    """`name` is what the usage snippet loads: the Hub id to be, or the folder's name."""
    tags = inherited.get("tags", [])
    tags = [*([tags] if isinstance(tags, str) else tags), "mlx", "mlxq"]
    data: dict[str, Any] = {"pipeline_tag": report.task} if report.task != Task.name else {}
    data |= inherited | {"library_name": "mlx"}
    data["tags"] = list(dict.fromkeys(tags))
    if base_model:
        data["base_model"] = base_model
    if report.layers_quantized:
        data["base_model_relation"] = "quantized"
    commit = f" at commit {_literal(report.source_commit)}" if report.source_commit else ""
    schemes = Counter(layer.scheme for layer in report.layers)
    recipe = [f"- {key}: {_literal(value)}" for key, value in report.settings.items()]
    counts = ", ".join(f"{n} layers {scheme}" for scheme, n in schemes.most_common())
    paragraphs = [
        f"---\n{yaml.safe_dump(data, sort_keys=False).rstrip()}\n---",
        f"# {_literal(name.rpartition('/')[2])}",
        f"{_literal(base_model or report.source)}{commit}, converted for MLX with mlxq: "
        f"{size_text(report.output_bytes)}, {report.bits_per_weight:.2f} bits per weight.",
        "## Recipe",
        "\n".join([*recipe, f"- schemes (bits/group): {counts}"]),
        "## Quality",
        "\n".join(_quality(report)),
        f"`{REPORT}` has the figures for each layer.",
        *_draft(report),
        f"## Use\n\n```python\n{with_model_name(usage, name)}\n```\n",
    ]
    return "\n\n".join(paragraphs)
