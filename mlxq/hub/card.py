"""The model card of a converted checkpoint."""

import json
import re
from collections import Counter
from typing import Any

import yaml

from mlxq.formats.folder import Folder
from mlxq.formats.source import REPORT, Source
from mlxq.formats.text import read_text
from mlxq.quality.report import Report
from mlxq.runtime.errors import SourceError
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import size_text

CARD = "README.md"
_KEPT = ("license", "license_name", "license_link", "language", "tags", "pipeline_tag")
_MAX_FRONT_MATTER = 1_000_000
_MODEL_LINE = re.compile(r'^MODEL = ".*"$', re.MULTILINE)
_TEXT_BY_MLX_VLM = """\
from mlx_vlm import apply_chat_template, generate, load

MODEL = ""
model, processor = load(MODEL)
prompt = apply_chat_template(processor, model.config, "Why is the sky blue?")
print(generate(model, processor, prompt, max_tokens=32).text)"""
_USAGE = {
    "text-generation": """\
from mlx_lm import generate, load

MODEL = ""
model, tokenizer = load(MODEL)
prompt = "Why is the sky blue?"
if tokenizer.has_chat_template:
    messages = [{"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
print(generate(model, tokenizer, prompt, max_tokens=32))""",
    "image-text-to-text": """\
from mlx_vlm import apply_chat_template, generate, load

MODEL = ""
model, processor = load(MODEL)
images = []  # Paths or URLs.
prompt = apply_chat_template(processor, model.config, "Hello!", num_images=len(images))
print(generate(model, processor, prompt, images or None, max_tokens=32).text)""",
    "other": """\
from mlx_vlm.utils import get_model_path, load_model

MODEL = ""
model = load_model(get_model_path(MODEL))""",
    "feature-extraction": """\
import mlx.core as mx
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models.pooling import read_pooling_config
from mlx_vlm.utils import get_model_path
from transformers import AutoTokenizer

MODEL = ""
path = get_model_path(MODEL)
model, tokenizer = load_embedding_model(path), AutoTokenizer.from_pretrained(path)
model.pooling_config = read_pooling_config(path)
batch = tokenizer(["The sky is blue.", "Grass is green."], padding=True, return_tensors="np")
print(model(mx.array(batch["input_ids"]), mx.array(batch["attention_mask"])).text_embeds)""",
}


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(
        isinstance(item, str) and item not in ("null", "~") for item in items
    )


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
        kept = {
            key: data[key] for key in _KEPT if isinstance(data, dict) and _is_text(data.get(key))
        }
        # An alias repeats a value of any length for a few bytes.
        texts = (
            text
            for value in kept.values()
            for text in ([value] if isinstance(value, str) else value)
        )
        if sum(map(len, texts)) > _MAX_FRONT_MATTER:
            raise too_large
    except (SourceError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        progress.warn(
            f"The source's README.md is unreadable, so the new card has no licence: {cause}"
        )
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


def _usage(report: Report) -> str:
    by_mlx_vlm = (report.task, report.library) == ("text-generation", "mlx-vlm")
    return _TEXT_BY_MLX_VLM if by_mlx_vlm else _USAGE[report.task]


def _smoke_check(check: dict[str, Any]) -> list[str]:
    names = {
        "kl": "KL divergence {:.2g}",
        "top1": "the same most likely token {:.0%} of the time",
        "cosine": "cosine {:.4f}",
    }
    figures = ", ".join(v.format(check[k]) for k, v in names.items() if check.get(k) is not None)
    verdict = "**found this model badly damaged**" if check["damaged"] else "passed"
    lines = [
        f"- Smoke check against the source, on {check['tokens']} tokens: {verdict} ({figures}). It "
        "only catches a broken model, and its figures cannot be compared with those of a proper "
        "evaluation, such as `mlxq evaluate`'s."
    ]
    if not check.get("source_works", True):
        lines.append(
            "- **The source itself, as it was read, predicts text little better than chance.**"
        )
    if parts := check.get("unmeasured"):
        lines.append(
            "- Quantized, and not measured, since text alone does not reach it: "
            + ", ".join(map(_literal, parts))
        )
    return lines


def _quality(report: Report) -> list[str]:
    lines = _smoke_check(check) if (check := report.check) else []
    if tuning := report.distillation:
        before, after = tuning["kl_before"], tuning["kl_after"]
        lines.append(
            f"- Distillation took the KL on held-out text from {before:.3g} to {after:.3g}"
        )
    if report.mean_sqnr_db is not None:
        rows = "a sample of rows" if report.errors_from == "sample" else "all rows"
        lines.append(f"- Mean SQNR of the weights: {report.mean_sqnr_db:.1f} dB, from {rows}")
    if report.verified:
        lines.append(f"- Loaded strictly by stock {report.library} after the conversion")
    return lines if check else [*lines, "- Not compared with the source end to end"]


def model_card(report: Report, name: str, inherited: dict[str, Any], base_model: str | None) -> str:
    """`name` is what the usage snippet loads: the Hub id to be, or the folder's name."""
    tags = inherited.get("tags", [])
    tags = [*([tags] if isinstance(tags, str) else tags), "mlx", "mlxq"]
    data: dict[str, Any] = {} if report.task == "other" else {"pipeline_tag": report.task}
    data |= inherited | {"library_name": "mlx"}
    data["tags"] = list(dict.fromkeys(tags))
    if base_model:
        data["base_model"] = base_model
    if report.layers_quantized:
        data["base_model_relation"] = "quantized"
    commit = f" at commit {_literal(report.source_commit)}" if report.source_commit else ""
    schemes = Counter(layer.scheme for layer in report.layers)
    lines = [
        "---",
        yaml.safe_dump(data, sort_keys=False).rstrip(),
        "---",
        "",
        f"# {_literal(name.rpartition('/')[2])}",
        "",
        f"{_literal(base_model or report.source)}{commit}, converted for MLX with mlxq: "
        f"{size_text(report.output_bytes)}, {report.bits_per_weight:.2f} bits per weight.",
        "",
        "## Recipe",
        "",
        *(f"- {key}: {_literal(value)}" for key, value in report.settings.items()),
        "- schemes (bits/group): " + ", ".join(f"{n} layers {s}" for s, n in schemes.most_common()),
        "",
        "## Quality",
        "",
        *_quality(report),
        "",
        f"`{REPORT}` has the figures for each layer.",
        "",
        "## Use",
        "",
        "```python",
        with_model_name(_usage(report), name),
        "```",
    ]
    return "\n".join(lines) + "\n"
