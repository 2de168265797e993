"""The model card of a converted checkpoint."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import yaml

from mlxq.model.memory.macs import macs_for
from mlxq.publishing.card.markdown import code_block, literal, table
from mlxq.publishing.card.quality import Links, quality_section, with_public_quality
from mlxq.quality.report import Report, with_placeholders
from mlxq.runtime import size_text
from mlxq.storage.formats.cards.card import Card
from mlxq.storage.formats.cards.merging import with_edits
from mlxq.storage.formats.recipe import RECIPE
from mlxq.storage.formats.source import REPORT
from mlxq.storage.hub.source_card import Inherited
from mlxq.tasks.task import Task

# The source's repo may hold these formats. The checkpoint does not.
_OTHER_FORMATS = {"onnx", "transformers.js", "openvino", "gguf", "pytorch", "tf", "jax"}
_BEYOND_TEXT = re.compile("image|vis(ion|ual)|video|audio|speech|modal|any-to|vlm", re.IGNORECASE)
_LAST_ARGUMENT = re.compile(r"max_tokens=\d+")
_MODEL_LINE = re.compile(r'^MODEL = ".*"$', re.MULTILINE)
_DRAFT_SECTION = (
    "## Speculative decoding\n\nIts draft head, for mlx-vlm's `--draft-model`, is a model of its "
    "own, with `-mtp` after this one's name."
)


def _with_model_name(card: str, name: str) -> str:
    """Make the card's usage snippet load `name`."""
    return _MODEL_LINE.sub(lambda _: f"MODEL = {json.dumps(name)}", card, count=1)


def _generation_settings(report: Report) -> dict[str, int]:
    """Return the arguments of `generate` that the memory was planned for."""
    settings: dict[str, int] = {}
    if kv_bits := report.settings.get("kv_bits"):
        settings |= {"kv_bits": kv_bits, "quantized_kv_start": 0}
    if step := report.settings.get("prefill_step_size"):
        settings["prefill_step_size"] = step
    return settings


def _snippet(usage: str, name: str, report: Report) -> str:
    settings = "".join(f", {key}={x}" for key, x in _generation_settings(report).items())
    return _with_model_name(_LAST_ARGUMENT.sub(rf"\g<0>{settings}", usage), name)


def _how_it_was_made(report: Report) -> list[str]:
    versions = report.versions_text
    if not report.arguments:
        return [f"Made with {versions}."]
    if report.depends_only_on_weights:
        words = f"With {versions}, this gives the same tensors on the same kind of machine."
    else:
        words = (
            f"This command made it, with {versions}. The tensors of another run are identical only "
            "with the same kind of machine, BLAS library and number of ranks, and if neither run "
            "is short of free memory."
        )
    if any(argument.startswith("YOUR_") for argument in report.arguments):
        words += " A name that starts with `YOUR_` stands for a file that is not public."
    if RECIPE in report.arguments:
        words += f" `{RECIPE}` is among this model's files."
    return [words, code_block("sh", report.arguments_text)]


def _memory(report: Report) -> str:
    if not report.memory:
        weights = (
            f"The weights take {size_text(report.output_bytes)}: {macs_for(report.output_bytes)}"
        )
        return f"{weights}. What the model's input needs comes on top."
    rows = [
        [f"{x['context']:,}", size_text(x["bytes"]), macs_for(x["bytes"])] for x in report.memory
    ]
    settings = ", ".join(f"{key}={x}" for key, x in _generation_settings(report).items())
    return table(["context in tokens", "memory", "runs on"], rows) + (
        "\n\nThis is a prediction for text, from the model's shapes: the weights, the KV cache and "
        "the reading of a prompt, within the share of memory that macOS gives the GPU by default."
        + (f" It holds with the settings of the snippet below: `{settings}`." if settings else "")
    )


def _context_limit(report: Report) -> list[str]:
    limit = report.context_limit
    if not limit:
        return []
    shown = replace(limit, setting=literal(limit.setting))
    return [f"**Context:** it is {shown.limit_text(report.library)}."]


def _draft(report: Report) -> list[str]:
    return [_DRAFT_SECTION] if "draft" in report.settings else []


def _front_matter(data: dict[str, Any], inherited: Inherited) -> str:
    return f"---\n{yaml.safe_dump(data, sort_keys=False)}{''.join(inherited.terms.values())}---"


def draft_card(source: str, inherited: Inherited) -> Card:
    """Write the card of a draft head's own folder."""
    licence = {k: value for k, value in inherited.metadata.items() if k.startswith("license")}
    paragraphs = [
        _front_matter(licence | {"library_name": "mlx", "tags": ["mlx", "mlxq"]}, inherited),
        f"# The draft head of {literal(source)}",
        "Converted for MLX with mlxq. It writes no text alone: give it to mlx-vlm as "
        "`--draft-model`, beside the model that has this name without `-mtp`.",
    ]
    return Card.signed("\n\n".join(paragraphs))


def _metadata(report: Report, inherited: dict[str, Any]) -> dict[str, Any]:
    tags = inherited.get("tags", [])
    tags = [*([tags] if isinstance(tags, str) else tags), "mlx", "mlxq"]
    tags = [tag for tag in dict.fromkeys(tags) if tag.lower() not in _OTHER_FORMATS]
    data: dict[str, Any] = {"pipeline_tag": report.task} if report.task != Task.name else {}
    data |= inherited | {"library_name": "mlx", "tags": tags}
    if report.settings.get("text_only"):
        data["tags"] = [tag for tag in tags if not _BEYOND_TEXT.search(tag)]
        if _BEYOND_TEXT.search(str(data.get("pipeline_tag"))):
            data["pipeline_tag"] = report.task
    return data


def _setting_line(key: str, value: object) -> str:
    return f"- {key}: {literal(value)}"


def model_card(
    report: Report, name: str, usage: str, inherited: Inherited, base_model: str | None
) -> Card:
    """Write a checkpoint's card. Its snippet loads `name`: a Hub id, or the folder's name."""
    metadata = _metadata(report, inherited.metadata)
    origin = literal(base_model or report.source)
    is_tuned = base_model is not None and base_model.lower() in inherited.tuned_from
    has_adapter = "adapter" in report.settings
    if base_model:
        metadata["base_model"] = base_model
    if base_model and (is_tuned or has_adapter):
        metadata["base_model_relation"] = "finetune"
    elif base_model and report.layers_quantized:
        metadata["base_model_relation"] = "quantized"
    if is_tuned:
        origin = f"{literal(report.source)}, a fine-tune of {origin}"
    if report.source_commit:
        origin += f" at commit {literal(report.source_commit)}"
    if has_adapter:
        origin += ", with a fine-tuned adapter merged in"
    schemes = Counter(layer.scheme for layer in report.layers)
    recipe = [_setting_line(key, value) for key, value in report.settings.items()]
    counts = ", ".join(f"{n} layers {scheme}" for scheme, n in schemes.most_common())
    paragraphs = [
        _front_matter(metadata, inherited),
        f"# {literal(report.source.rpartition('/')[2])} for MLX",
        f"{origin}, converted for MLX with mlxq: "
        f"{size_text(report.output_bytes)}, {report.bits_per_weight:.2f} bits per weight. "
        f"It runs on {report.macs_text}.",
        *_context_limit(report),
        "## Quality",
        quality_section(report),
        f"`{REPORT}` has the figures for each layer.",
        "## Memory",
        _memory(report),
        "## Recipe",
        "\n".join([*recipe, f"- schemes (bits/group): {counts}"]),
        *_how_it_was_made(report),
        *_draft(report),
        f"## Use\n\n```python\n{_snippet(usage, name, report)}\n```",
    ]
    return Card.signed("\n\n".join(paragraphs))


def _as_written_today(text: str, report: Report) -> str:
    """Mend a card of mlxq 0.1.0, which named local files and hid a merged adapter."""
    for key, value in with_placeholders(report.settings).items():
        text = text.replace(_setting_line(key, report.settings[key]), _setting_line(key, value))
    if "adapter" in report.settings:
        text = text.replace("base_model_relation: quantized", "base_model_relation: finetune")
    return text


def card_for_repo(card: Card, report: Report, repo_id: str, links: Links, has_draft: bool) -> Card:
    """Point mlxq's part of a card at a repo, and give it the figures that are fit to publish."""
    text = _as_written_today(card.generated_part().text, report)
    text = text if has_draft else text.replace(f"{_DRAFT_SECTION}\n\n", "")
    text = with_public_quality(_with_model_name(text, repo_id), report, links)
    return with_edits(Card.signed(text), card)
