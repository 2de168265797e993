"""The model card of a converted checkpoint."""

import json
import re
from collections import Counter
from typing import Any

import yaml

from mlxq.formats.folder import Folder
from mlxq.formats.source import REPORT, Source
from mlxq.formats.text import read_text
from mlxq.hub.card_quality import quality_section
from mlxq.hub.markdown import literal, macs_for, table
from mlxq.quality.report import Report
from mlxq.runtime import Progress, SourceError, size_text
from mlxq.tasks.task import Task

CARD = "README.md"
_KEPT = ("license", "license_name", "license_link", "language", "tags", "pipeline_tag")
# The source's repo may hold these formats. The checkpoint does not.
_OTHER_FORMATS = {"onnx", "transformers.js", "openvino", "gguf", "pytorch", "tf", "jax"}
_BEYOND_TEXT = re.compile("image|vis(ion|ual)|video|audio|speech|modal|any-to|vlm", re.IGNORECASE)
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


def with_model_name(card: str, name: str) -> str:
    """The card with its usage snippet loading `name`."""
    return _MODEL_LINE.sub(lambda _: f"MODEL = {json.dumps(name)}", card, count=1)


def _memory(report: Report) -> str:
    if not report.memory:
        weights = (
            f"The weights take {size_text(report.output_bytes)}: {macs_for(report.output_bytes)}"
        )
        return f"{weights}. What the model's input needs comes on top."
    rows = [
        [f"{x['context']:,}", size_text(x["bytes"]), macs_for(x["bytes"])] for x in report.memory
    ]
    return table(["context in tokens", "memory", "runs on"], rows) + (
        "\n\nThis is a prediction for text, from the model's shapes: the weights, the KV cache and "
        "the reading of a prompt, within the share of memory that macOS gives the GPU by default."
    )


def _draft(report: Report) -> list[str]:
    if "draft" not in report.settings:
        return []
    return [
        "## Speculative decoding",
        "Its draft head, for mlx-vlm's `--draft-model`, is a model of its own, with `-mtp` after "
        "this one's name.",
    ]


def _front_matter(data: dict[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(data, sort_keys=False).rstrip()}\n---"


def draft_card(source: str, inherited: dict[str, Any]) -> str:
    """The card of a draft head's own folder."""
    licence = {key: value for key, value in inherited.items() if key.startswith("license")}
    paragraphs = [
        _front_matter(licence | {"library_name": "mlx", "tags": ["mlx", "mlxq"]}),
        f"# The draft head of {literal(source)}",
        "Converted for MLX with mlxq. It writes no text alone: give it to mlx-vlm as "
        "`--draft-model`, beside the model that has this name without `-mtp`.\n",
    ]
    return "\n\n".join(paragraphs)


def _metadata(report: Report, inherited: dict[str, Any], base_model: str | None) -> dict[str, Any]:
    tags = inherited.get("tags", [])
    tags = [*([tags] if isinstance(tags, str) else tags), "mlx", "mlxq"]
    tags = [tag for tag in dict.fromkeys(tags) if tag.lower() not in _OTHER_FORMATS]
    data: dict[str, Any] = {"pipeline_tag": report.task} if report.task != Task.name else {}
    data |= inherited | {"library_name": "mlx", "tags": tags}
    if report.settings.get("text_only"):
        data["tags"] = [tag for tag in tags if not _BEYOND_TEXT.search(tag)]
        if _BEYOND_TEXT.search(str(data.get("pipeline_tag"))):
            data["pipeline_tag"] = report.task
    if base_model:
        data["base_model"] = base_model
    if report.layers_quantized:
        data["base_model_relation"] = "quantized"
    return data


def model_card(
    report: Report, name: str, usage: str, inherited: dict[str, Any], base_model: str | None
) -> str:
    """`name` is what the usage snippet loads: the Hub id to be, or the folder's name."""
    commit = f" at commit {literal(report.source_commit)}" if report.source_commit else ""
    schemes = Counter(layer.scheme for layer in report.layers)
    recipe = [f"- {key}: {literal(value)}" for key, value in report.settings.items()]
    counts = ", ".join(f"{n} layers {scheme}" for scheme, n in schemes.most_common())
    paragraphs = [
        _front_matter(_metadata(report, inherited, base_model)),
        f"# {literal(name.rpartition('/')[2])}",
        f"{literal(base_model or report.source)}{commit}, converted for MLX with mlxq: "
        f"{size_text(report.output_bytes)}, {report.bits_per_weight:.2f} bits per weight.",
        "## Recipe",
        "\n".join([*recipe, f"- schemes (bits/group): {counts}"]),
        "## Memory",
        _memory(report),
        "## Quality",
        quality_section(report, name, public=False),
        f"`{REPORT}` has the figures for each layer.",
        *_draft(report),
        f"## Use\n\n```python\n{with_model_name(usage, name)}\n```\n",
    ]
    return "\n\n".join(paragraphs)
