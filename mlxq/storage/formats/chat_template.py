"""A model's chat templates, in whichever of its files they are stored."""

from collections.abc import Mapping

from mlxq.storage.formats.companions import PROCESSOR_CONFIGS, TOKENIZER_CONFIG, is_template
from mlxq.storage.formats.text import json_bytes, parse_json

TEMPLATE = "chat_template.jinja"
_DEFAULT = "default"
_NAMED = "additional_chat_templates/"
_KEY = "chat_template"
# Only processors read these files, so mlx-lm and apps built on it would find no template.
_OF_PROCESSORS = ("chat_template.json", *PROCESSOR_CONFIGS)


def _document(files: Mapping[str, bytes], name: str, source: object) -> dict:
    """Parse a JSON file, if it mentions a template."""
    if f'"{_KEY}"'.encode() not in files.get(name, b""):
        return {}
    document = parse_json(files[name].decode(errors="replace"), f"{name} of {source}")
    return document if isinstance(document, dict) else {}


def _embedded(files: Mapping[str, bytes], name: str, source: object) -> dict[str, bytes]:
    """Return the templates that a JSON file holds: one string, or a list of named ones."""
    stated = _document(files, name, source).get(_KEY)
    if isinstance(stated, list):
        stated = {x.get("name"): x.get("template") for x in stated if isinstance(x, dict)}
    named = stated if isinstance(stated, dict) else {_DEFAULT: stated}
    return {
        str(key): text.encode() for key, text in named.items() if text and isinstance(text, str)
    }


def templates_of(files: Mapping[str, bytes], source: object) -> dict[str, bytes]:
    """Return each template by its name. As in transformers, a `.jinja` file takes precedence."""
    templates: dict[str, bytes] = {}
    for name in (*reversed(_OF_PROCESSORS), TOKENIZER_CONFIG):
        templates |= _embedded(files, name, source)
    for name in filter(is_template, files):
        if name.startswith(_NAMED):
            templates[name.removeprefix(_NAMED).removesuffix(".jinja")] = files[name]
    return templates | {_DEFAULT: files[TEMPLATE]} if TEMPLATE in files else templates


def with_findable_template(files: dict[str, bytes], source: object) -> dict[str, bytes]:
    """Add `chat_template.jinja` if the tokenizer has no template, and another file does."""
    if TEMPLATE in files or _embedded(files, TOKENIZER_CONFIG, source):
        return files
    template = templates_of(files, source).get(_DEFAULT)
    return files | {TEMPLATE: template} if template else files


def with_templates(
    files: dict[str, bytes], templates: Mapping[str, bytes], source: object
) -> dict[str, bytes]:
    """Make these the only templates that a loader can find. Files that agree stay as they are."""
    result = dict(files)
    for name, content in files.items():
        if templates_of({name: content}, source).items() <= templates.items():
            continue
        if is_template(name):
            del result[name]
        else:
            result[name] = json_bytes(
                {key: x for key, x in _document(files, name, source).items() if key != _KEY}
            )
    if result != files or templates_of(result, source) != templates:
        stored = {
            TEMPLATE if k == _DEFAULT else f"{_NAMED}{k}.jinja": x for k, x in templates.items()
        }
        result |= {name: content for name, content in stored.items() if is_template(name)}
    return with_findable_template(result, source)
