"""The files that are copied with a model's weights: its tokenizer, settings, licence and code.

A file is copied only if its exact name is listed here, or if one of the listed files refers to it.
A model's folder often holds training data too, and a name that merely resembles one of these
proves nothing.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mlxq.runtime import SourceError
from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.text import parse_json, read_text

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
MODULES = "modules.json"

_VOCABULARIES = {
    *(TOKENIZER, "tokenizer.jsonl", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "rwkv_vocab_v20230424.txt"),
    *("tiktoken.model", "qwen.tiktoken", "hy.tiktoken"),
    *("cl100k_base.tiktoken", "o200k_base.tiktoken"),
    *(f"tokenizer.model.v{version}" for version in ("1", "2", "3", "7", "7m1")),
}
_TOKENIZER_SETTINGS = {TOKENIZER_CONFIG, "added_tokens.json", "special_tokens_map.json"}
_USAGE_SETTINGS = {
    *(*PROCESSOR_CONFIGS, "generation_config.json", "normalizer.json"),
    *(f"{kind}_config.json" for kind in ("video_preprocessor", "video_processor")),
    *(f"{kind}_config.json" for kind in ("audio_preprocessor", "image_processor")),
}
_SENTENCE_TRANSFORMERS = {
    *(MODULES, "config_sentence_transformers.json"),
    *(f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "xlm-roberta")),
}
_MODULE_CONFIG = re.compile(r"\d+_(Pooling|Dense|Normalize)/config\.json")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[\w-]+\.jinja")

# In lower case, with underscores between the words.
_LICENCE_STEMS = {
    *("license", "licence", "notice", "notices", "copying", "copyright"),
    *("model_license", "model_licence", "code_license", "weights_license"),
    *(f"license_{part}" for part in ("model", "code", "weights", "apache", "mit", "agreement")),
    *("use_policy", "usage_policy", "acceptable_use_policy"),
    *("third_party_notices", "third_party_licenses"),
}
_LICENCE_EXTENSION = re.compile(r"\.(md|txt|rst|pdf)$")
_NEVER_A_LICENCE = (".safetensors", ".gguf", ".json", ".py")


def is_licence(name: str) -> bool:
    return re.sub("[-. ]", "_", _LICENCE_EXTENSION.sub("", name.lower())) in _LICENCE_STEMS


def is_template(name: str) -> bool:
    return bool(_TEMPLATE.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    """Whether it is a vocabulary or a tokenizer's settings. A chat template is neither."""
    return name in _VOCABULARIES or name in _TOKENIZER_SETTINGS


def is_usage_file(name: str) -> bool:
    """Whether it sets how inputs are prepared or text is generated, other than by a vocabulary."""
    return name in _TOKENIZER_SETTINGS or name in _USAGE_SETTINGS or is_template(name)


def is_loader_file(name: str) -> bool:
    """Whether loaders read a file of this name wherever they find one."""
    is_listed = name in _VOCABULARIES or name in _SENTENCE_TRANSFORMERS or is_usage_file(name)
    return is_listed or bool(_MODULE_CONFIG.fullmatch(name))


def has_vocabulary(names: Iterable[str]) -> bool:
    """Whether these files hold a tokenizer, and not just its settings."""
    return not _VOCABULARIES.isdisjoint(names)


def licence_files(folder: Folder) -> set[str]:
    """List the files with a licence's name, and the one that the card's `license_link` names."""
    links = []
    if CARD in folder.names:
        with suppress(SourceError):  # An unreadable card is reported when its licence is read.
            links = Card.read(folder.path(CARD)).texts("license_link")
    # A link is relative, or is the URL of the file in the source's own repo.
    linked = {unquote(link).rpartition("/")[2] for link in links} - {CARD}
    linked = {name for name in linked if not name.endswith(_NEVER_A_LICENCE)}
    return {name for name in folder.names if is_licence(name) or name in linked}


def possible_licences(folder: Folder) -> list[str]:
    """List the files that are left behind though their names suggest a licence."""
    suggestive = {name for name in folder.names if re.search("licen[cs]e", name, re.IGNORECASE)}
    return sorted(name for name in suggestive - licence_files(folder) if "/" not in name)


def _code_files(folder: Folder, config: dict[str, Any]) -> set[str]:
    """Find the Python files that the configs point to, and those that they import. None is run."""
    others = (name for name in (TOKENIZER_CONFIG, *PROCESSOR_CONFIGS) if name in folder.names)
    pointers = str([each.get("auto_map") for each in (config, *map(folder.json, others))])
    wanted = [f"{module}.py" for module in re.findall(r"(\w+)\.\w+'", pointers)]
    wanted.append(config.get("model_file", ""))
    files = set()
    while wanted:
        name = wanted.pop()
        if name in folder.names and name not in files:
            files.add(name)
            imports = re.findall(r"from\s+\.(?:\s+import\s+)?(\w+)", read_text(folder.path(name)))
            wanted += [f"{module}.py" for module in imports]
    return files


def custom_vocabularies(folder: Folder, code_files: Iterable[str]) -> set[str]:
    """Find the files that the repo's own tokenizer class declares, as transformers asks it to."""
    code = "".join(read_text(folder.path(name)) for name in code_files)
    tables = re.findall(r"vocab_files_names\b[^=\n]*=\s*\{([^{}]*)\}", code, re.IGNORECASE)
    return set(re.findall(r""":\s*["']([\w.-]+)["']""", "".join(tables))).intersection(folder.names)


def module_folders(folder: Folder) -> dict[str, str]:
    """Return the class name of each sentence-transformers module, by the folder that it is in."""
    if MODULES not in folder.names:
        return {}
    modules = parse_json(read_text(folder.path(MODULES)), f"{MODULES} of {folder}")
    if not isinstance(modules, list) or not all(isinstance(x, dict) for x in modules):
        raise SourceError(f"{MODULES} of {folder} must hold a list of modules")
    kinds = {str(x.get("path", "")): str(x.get("type")).rpartition(".")[2] for x in modules}
    return {path: kind for path, kind in kinds.items() if re.fullmatch(r"\w[\w.-]*", path)}


def companion_files(folder: Folder, config: dict[str, Any]) -> list[str]:
    code = _code_files(folder, config)
    modules = {f"{path}/config.json" for path in module_folders(folder)}.intersection(folder.names)
    listed = set(filter(is_loader_file, folder.names)) | licence_files(folder)
    return sorted(listed | modules | code | custom_vocabularies(folder, code))


def read_companion(folder: Folder, name: str) -> bytes:
    """Read a file without its byte order mark, which the stock loaders reject or treat as text."""
    content = folder.path(name).read_bytes()
    return content.removeprefix(BOM_UTF8) if name.endswith((".json", ".jinja")) else content
