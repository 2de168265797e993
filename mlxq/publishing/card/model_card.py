"""The model card of a converted checkpoint."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import yaml

from mlxq.model.memory.macs import macs_for
from mlxq.publishing.card.markdown import code_block, literal, table
from mlxq.publishing.card.quality import Links, quality_section
from mlxq.quality.report import Report, with_placeholders
from mlxq.runtime import size_text
from mlxq.storage.formats.cards.body import Block, Section
from mlxq.storage.formats.cards.card import Card
from mlxq.storage.formats.cards.merging import updated_section
from mlxq.storage.formats.cards.migration import fingerprint
from mlxq.storage.formats.recipe import RECIPE
from mlxq.storage.hub.source_card import Inherited
from mlxq.tasks.task import Task

# The source's repo may have these formats, but the checkpoint does not.
_OTHER_FORMATS = {"onnx", "transformers.js", "openvino", "gguf", "pytorch", "tf", "jax"}
_BEYOND_TEXT = re.compile("image|vis(ion|ual)|video|audio|speech|modal|any-to|vlm", re.IGNORECASE)
_LAST_ARGUMENT = re.compile(r"max_tokens=\d+")
_MODEL_LINE = re.compile(r'^MODEL = ".*"$', re.MULTILINE)
_DRAFT_SECTION = (
    "## Speculative decoding\n\nIts draft head, for mlx-vlm's `--draft-model`, is a separate model "
    "with the same name followed by `-mtp`."
)
_DRAFT_PARAGRAPHS = re.compile(r"\n\n## Speculative decoding\n\nIts draft head, for mlx-vlm.*")


def _with_model_name(card: str, name: str) -> str:
    """Make the card's usage snippet load `name`."""
    return _MODEL_LINE.sub(lambda _: f"MODEL = {json.dumps(name)}", card, count=1)


def _snippet(usage: str, name: str, report: Report) -> str:
    settings = "".join(f", {key}={x}" for key, x in report.generation_settings.items())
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


def _speed(report: Report) -> str:
    if not report.read_bytes:
        return ""
    return (
        f"\n\nEach generated token reads {size_text(report.read_bytes)} of the weights. On a Mac, "
        "that is what limits the speed."
    )


def _memory(report: Report) -> str:
    if not report.memory:
        weights = (
            f"The weights take {size_text(report.output_bytes)}: {macs_for(report.output_bytes)}"
        )
        return f"{weights}. The model's inputs need additional memory."
    rows = [
        [f"{x['context']:,}", size_text(x["bytes"]), macs_for(x["bytes"])] for x in report.memory
    ]
    settings = ", ".join(f"{key}={x}" for key, x in report.generation_settings.items())
    return table(["context in tokens", "memory", "runs on"], rows) + (
        "\n\nThis is a prediction for text input, computed from the model's shapes. It includes "
        "the weights, the KV cache and prompt processing, and assumes the share of memory that "
        "macOS gives the GPU by default."
        + (f" It assumes the settings of the snippet below: `{settings}`." if settings else "")
        + _speed(report)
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
    return yaml.safe_dump(data, sort_keys=False) + "".join(inherited.terms.values())


def draft_card(source: str, inherited: Inherited) -> Card:
    """Write the card of a draft head's own folder."""
    licence = {k: value for k, value in inherited.metadata.items() if k.startswith("license")}
    metadata = licence | {"library_name": "mlx", "tags": ["mlx", "mlxq"]}
    summary = (
        "Converted for MLX with mlxq. It cannot generate text on its own. Pass it to mlx-vlm as "
        "`--draft-model`, together with the model that has the same name without `-mtp`."
    )
    sections = {"title": f"# The draft head of {literal(source)}", "summary": summary}
    return Card.generated(_front_matter(metadata, inherited), sections)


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
    summary = (
        f"{origin}, converted for MLX with mlxq: "
        f"{size_text(report.output_bytes)}, {report.bits_per_weight:.2f} bits per weight. "
        f"It runs on {report.macs_text}."
    )
    settings = "\n".join([*recipe, f"- schemes (bits/group): {counts}"])
    sections = {
        "title": [f"# {literal(report.source.rpartition('/')[2])} for MLX"],
        "summary": [summary, *_context_limit(report)],
        "quality": [quality_section(report)],
        "memory": ["## Memory", _memory(report)],
        "recipe": ["## Recipe", settings, *_how_it_was_made(report), *_draft(report)],
        "use": ["## Use", f"```python\n{_snippet(usage, name, report)}\n```"],
    }
    texts = {section: "\n\n".join(paragraphs) for section, paragraphs in sections.items()}
    return Card.generated(_front_matter(metadata, inherited), texts)


def _with_true_relation(card: Card, report: Report) -> Card:
    """Correct a card of the oldest format, which called a merged adapter a plain quantization."""
    key = "base_model_relation"
    if not (card.is_unsigned and "adapter" in report.settings and card.value(key) == "quantized"):
        return card
    entry = f"{key}: finetune\n"
    generated = (*card.generated_entries, fingerprint(entry))
    return replace(card, entries=card.entries | {key: entry}, generated_entries=generated)


def card_for_repo(
    card: Card, where: object, report: Report, repo_id: str, links: Links, has_draft: bool
) -> Card:
    """Point a card's snippet at a repo, and give it the figures that are fit to publish.

    Args:
        where: The card's name, for an error message.
    """

    def for_repo(text: str) -> str:
        # Cards of the oldest format named local files in their settings.
        for key, value in with_placeholders(report.settings).items():
            text = text.replace(_setting_line(key, report.settings[key]), _setting_line(key, value))
        text = text if has_draft else _DRAFT_PARAGRAPHS.sub("", text)
        return _with_model_name(text, repo_id)

    def updated(block: Block) -> Block:
        if isinstance(block, str):
            return block
        if block.name != "quality":
            return block.transformed(for_repo)
        public = Section.generated(block.name, quality_section(report, links))
        return updated_section(block, public, where)

    return replace(_with_true_relation(card, report), blocks=list(map(updated, card.blocks)))
