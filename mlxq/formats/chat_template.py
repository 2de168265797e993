"""A chat template where every loader looks for it, wherever its source had it."""

from mlxq.formats.text import parse_json

TEMPLATE = "chat_template.jinja"
_DEFAULT = "additional_chat_templates/default.jinja"
# Only a processor reads these, so mlx-lm and the apps on it would find no template.
_OF_PROCESSORS = ("chat_template.json", "processor_config.json", "preprocessor_config.json")


def _stated(files: dict[str, bytes], name: str, source: object) -> object:
    if b'"chat_template"' not in files.get(name, b""):
        return None
    document = parse_json(files[name].decode(errors="replace"), f"{name} of {source}")
    return document.get("chat_template") if isinstance(document, dict) else None


def with_findable_template(files: dict[str, bytes], source: object) -> dict[str, bytes]:
    """Add `chat_template.jinja` if the tokenizer has no template, and another file does."""
    if TEMPLATE in files or _stated(files, "tokenizer_config.json", source):
        return files
    for name in _OF_PROCESSORS:
        template = _stated(files, name, source)
        if template and isinstance(template, str):
            return files | {TEMPLATE: template.encode()}
    return files | {TEMPLATE: files[_DEFAULT]} if _DEFAULT in files else files
